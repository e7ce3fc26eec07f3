"""This process's link to the watcher, and the net under everything the guard does."""

import mmap
import os
import time
from _thread import get_ident
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from ..wire import journal, mapped, names, page
from ..wire.frames import owner

_T = TypeVar("_T")


def is_interruption(error: BaseException) -> bool:
    """Raised by a signal handler, which is known by its arguments: a signal's number and a frame."""
    entry = error.__traceback__
    while entry is not None:
        values = list(entry.tb_frame.f_locals.values()) if owner(entry.tb_frame.f_code.co_filename) != "guard" else []
        values += [item for value in values if type(value) is tuple for item in value[:3]]
        if any(type(value) is FrameType for value in values) and any(isinstance(value, int) for value in values):
            return True
        entry = entry.tb_next
    return not isinstance(error, Exception)


class Recorder:
    def __init__(self) -> None:
        self.folder = ""
        self.watcher = ""
        """Its process id."""
        self.on_reset: list[Callable[[], None]] = []
        """Called when this process stops recording, and in a forked child, which must not write to our files."""
        self._reset()

    def _reset(self) -> None:
        self.process = f"{os.getpid()}-{time.monotonic_ns()}"
        self.on = True
        self.page: mmap.mmap | None = None
        self.words = memoryview(bytearray(64)).cast("L")
        self.home_thread = get_ident()
        """The thread that set up torch.distributed."""
        self.step_bits = 0
        """How many DDP training forwards have begun, times 2**32, as a record's stamp holds it."""
        self.backward_site = 0

    @property
    def recording(self) -> bool:
        return self.on and self.page is not None

    def open(self, role: str, **fields: Any) -> None:
        """Start recording, as a `rank` or as a rank's DataLoader `worker`."""
        self._need_watcher()
        self.page = mapped.create(names.page_path(self.folder, self.process), page.BYTES)
        self.words = memoryview(self.page).cast("L")
        self.emit(role, pid=os.getpid(), **fields)

    def emit(self, kind: str, **fields: Any) -> None:
        self._need_watcher()
        event = {"kind": kind, "process": self.process, "at": time.monotonic_ns(), **fields}
        journal.append(names.journal_path(self.folder), event)

    def _need_watcher(self) -> None:
        """Only the watcher removes what we write, so without it the folder would grow for as long as the job runs."""
        if not os.path.exists(f"/proc/{self.watcher}"):
            raise ProcessLookupError("the watcher has ended")

    def mark(self, site: int, at_ns: int) -> None:
        self.words[page.MARK_SITE] = site
        self.words[page.MARK_AT] = at_ns

    def safely(self, action: Callable[..., _T], *args: Any, **kwargs: Any) -> _T | None:
        """Run our own code so that its failure costs the diagnosis, never the job."""
        if not self.on:
            return None
        try:
            return action(*args, **kwargs)
        except Exception as error:
            self.give_up(error)
            return None

    def give_up(self, error: BaseException) -> None:
        """Switch off for good, since a record may be half written. The watcher tells the user.

        An exception that one of the script's signal handlers raised in the middle of our code is raised again.
        """
        if self.on:
            self.words[page.OFF] = 1
            self.stop()
            try:
                self.emit("off", reason=f"{type(error).__name__}: {error}"[:300])
            except Exception:
                pass
        if is_interruption(error):
            raise error

    def stop(self) -> None:
        self.on = False
        for action in self.on_reset:
            try:
                action()
            except Exception:
                pass

    def forget(self) -> None:
        self._reset()
        self.stop()
        self.on = True


recorder = Recorder()
