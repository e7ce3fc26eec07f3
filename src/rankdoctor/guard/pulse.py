"""A thread that shows the process is alive, and says where it is: twice a second, and whenever it goes quiet.

It is started with `_thread`, so that scripts which list or join their threads do not see it.
"""

import _thread
import faulthandler
import gc
import os
import signal
import sys
import time
from collections.abc import Callable
from types import FrameType

from ..wire import names, page
from ..wire.frames import ENGINE, owner, summarise
from . import sites
from .recorder import recorder

RANK_PERIOD_S = 0.1
WORKER_PERIOD_S = 1.0

_QUIET_BEFORE_SAMPLE_S = 0.2
_SAMPLE_EVERY_S = 0.5
_QUIET_BEFORE_COUNTS_NS = 2 * 10**9
_BYSTANDERS = (
    "/multiprocessing/queues.py",
    "/multiprocessing/resource_sharer.py",
    "/torch/utils/data/_utils/pin_memory.py",
    "/torch/_inductor/",
    "/logging/handlers.py",
    "/tqdm/_monitor.py",
    "/rich/live.py",
    "/tensorboard/",
    "/tensorboardX/",
    "/wandb/",
    "/sentry_sdk/",
)
"""Threads that start in these files never make a collective call."""

on_beat: list[Callable[[], int]] = []
"""Each returns a number that changes while the rank makes calls."""

nccl_pending: list[Callable[[], bool]] = []
"""Says whether NCCL has yet to finish its first call."""

_running: "_Pulse | None" = None


class _Pulse:
    def __init__(self, period_s: float) -> None:
        self.pid = os.getpid()
        self.beating = _thread.allocate_lock()
        self.stopped = False
        self._period_s = period_s
        self._activity = 0
        self._sample_due = self._busy_sample_due = 0.0
        self._position: object = None
        self._moved_ns = self._active_ns = 0
        self.stacks = os.open(names.stacks_path(recorder.folder, recorder.process), os.O_WRONLY | os.O_CREAT, 0o600)
        self.catches_crashes = not faulthandler.is_enabled()
        if self.catches_crashes:
            faulthandler.enable(self.stacks)
        if _dump_signal_is_free():
            faulthandler.register(page.DUMP_SIGNAL, self.stacks)

    def run(self) -> None:
        # The script's signals must keep going to its own threads. Ours is sent to this thread alone, so that it
        # interrupts none of the script's system calls.
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {page.DUMP_SIGNAL})
        while True:
            with self.beating:
                if self.stopped:
                    return
                try:
                    self._beat()
                except Exception as error:
                    self.stopped = True
                    recorder.give_up(error)
            time.sleep(self._period_s)

    def _beat(self) -> None:
        words, now = recorder.words, time.monotonic()
        words[page.BEAT] = time.monotonic_ns()
        words[page.DUMP_THREAD] = _thread.get_native_id() if _dump_signal_is_free() else 0
        activity = words[page.MARK_AT] + sum(action() for action in on_beat)
        if activity != self._activity:
            self._activity, self._sample_due = activity, now + _QUIET_BEFORE_SAMPLE_S
            self._active_ns = time.monotonic_ns()
        if now >= min(self._sample_due, self._busy_sample_due):
            # The clock's last digits vary the pause, which could otherwise keep time with the script's steps.
            self._sample_due, self._busy_sample_due = now + _SAMPLE_EVERY_S, now + 0.3 + now * 1e5 % 0.3
            self._sample()

    def _sample(self) -> None:
        frames = _current_frames()
        del frames[_thread.get_ident()]
        home = frames.pop(recorder.home_thread, None)
        stack = list(sites.walk(home))
        position = (stack, home.f_lasti if home else 0)
        others = [name for name in map(_name_if_involved, frames.values()) if name]
        others += ["RPC"] * _serves_rpc()
        del home, frames  # a frame that we hold keeps its tensors alive
        now = time.monotonic_ns()
        if position != self._position:
            self._position, self._moved_ns = position, now
            recorder.words[page.MOVES] += 1
        sample = {
            **summarise(stack),
            "innermost": stack[0][2] if stack else "",
            "in_call": bool(stack) and (owner(stack[0][0]) == "guard" or stack[0][2] == ENGINE),
            "at": now,
            "moved_at": self._moved_ns,
            "nccl_pending": now - self._active_ns > _QUIET_BEFORE_COUNTS_NS and any(ask() for ask in nccl_pending),
            "threads": others[:8],
            "handles_sigterm": callable(signal.getsignal(signal.SIGTERM)),
        }
        assert recorder.page is not None
        page.write_sample(recorder.page, recorder.words, sample)


def _serves_rpc() -> bool:
    """Its threads have no Python frames until a request comes."""
    rpc = sys.modules.get("torch._C._distributed_rpc")
    return rpc is not None and hasattr(rpc, "_is_current_rpc_agent_set") and bool(rpc._is_current_rpc_agent_set())


def _dump_signal_is_free() -> bool:
    return signal.getsignal(page.DUMP_SIGNAL) == signal.SIG_DFL


def _current_frames() -> dict[int, FrameType]:
    # Before Python 3.12, a garbage collection that starts inside this call can deadlock (CPython gh-106883).
    pause = sys.version_info < (3, 12) and gc.isenabled()
    if pause:
        gc.disable()
    try:
        return sys._current_frames()
    finally:
        if pause:
            gc.enable()


def _name_if_involved(frame: FrameType) -> str:
    stack = [entry for entry in sites.walk(frame) if not entry[0].endswith("/threading.py")]
    file, _, function = stack[-1] if stack else ("", 0, "a timer")
    is_idle_pool = bool(stack) and stack[0][0].endswith("/concurrent/futures/thread.py")
    return "" if is_idle_pool or any(part in file for part in _BYSTANDERS) else function


def start(period_s: float) -> None:
    global _running
    _running = _Pulse(period_s)
    _thread.start_new_thread(_running.run, ())


def _stop() -> None:
    global _running
    pulse, _running = _running, None
    if pulse is None:
        return
    if pulse.pid != os.getpid():
        # A forked child has no such thread, and must not write its crashes into the rank's file.
        faulthandler.unregister(page.DUMP_SIGNAL)
        if pulse.catches_crashes:
            faulthandler.disable()
    elif not pulse.stopped:
        pulse.stopped = True
        # A thread that is inside torch when the interpreter shuts down aborts the process.
        if pulse.beating.acquire(timeout=1):
            pulse.beating.release()


def pause() -> "_thread.LockType":
    """A lock that keeps the thread from looking at a group while that group is being let go of."""
    return _running.beating if _running else _thread.allocate_lock()


recorder.on_reset.insert(0, _stop)
