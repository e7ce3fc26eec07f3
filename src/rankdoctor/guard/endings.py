"""Notes how a rank ends: an uncaught exception, an exit, or the end of its script."""

import atexit
import os
import sys
from collections.abc import Callable
from typing import Any

from ..wire import hold, names
from ..wire.frames import owner
from . import errors, sites
from .recorder import recorder
from .wrapping import Function, hide_frame, replace

_LONGEST_HOLD_S = 3.0

before_end: list[Callable[[], None]] = []
_installed = False


def prepare() -> None:
    """Registered before the script can register anything, so that it runs after the script's own exit handlers."""
    atexit.register(recorder.safely, _note_end)


def install() -> None:
    global _installed
    errors.watch_handlers()
    if _installed:  # inherited through fork
        return
    _installed = True
    replace(sys, "excepthook", _wrap_excepthook)
    replace(sys, "exit", _wrap_exit)
    replace(os, "_exit", _wrap_hard_exit)
    if quitter := getattr(sys.modules.get("_sitebuiltins"), "Quitter", None):
        replace(quitter, "__call__", lambda original: _wrap_exit(original, code_at=1))


def hook_multiprocessing(module: Any) -> None:
    """multiprocessing prints a child's exception itself, without `sys.excepthook`."""

    def wrap(original: Function) -> Function:
        def run(self: Any) -> Any:
            try:
                return original(self)
            except BaseException as error:
                recorder.safely(note_fatal, error)
                hide_frame(error)
                raise

        return run

    replace(module.BaseProcess, "run", wrap)


def note_fatal(error: BaseException) -> None:
    if not recorder.recording:
        return
    if isinstance(error, SystemExit):
        recorder.emit("exit", **describe_exit(error), final=True)
    else:
        recorder.emit("raised", **errors.describe(error))


def describe_exit(error: SystemExit) -> dict[str, Any]:
    return {"code": _exit_code(error.code), "frames": errors.describe(error)["frames"]}


def _wrap_excepthook(original: Function) -> Function:
    def excepthook(*args: Any) -> Any:
        # A script may call the hook itself, to print an exception that it survives.
        if sys._getframe().f_back is None or args[1] is getattr(sys, "last_value", None):
            recorder.safely(note_fatal, args[1])
        return original(*args)

    return excepthook


def _wrap_exit(original: Function, code_at: int = 0) -> Function:
    def exit(*args: Any, **kwargs: Any) -> Any:
        recorder.safely(_note_exit, args[code_at] if len(args) > code_at else kwargs.get("code"))
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise

    return exit


def _wrap_hard_exit(original: Function) -> Function:
    def _exit(status: Any) -> Any:
        if isinstance(status, int):
            recorder.safely(_note_exit, status)
            recorder.safely(_note_end)
        return original(status)

    return _exit


def _exit_code(value: object) -> int:
    return int(value) if isinstance(value, int) else int(value is not None)


def _note_exit(value: object) -> None:
    """Only a hint until the process ends: SystemExit can be caught."""
    if not recorder.recording:
        return
    caller = next((frame for frame in sites.walk(sys._getframe()) if owner(frame[0]) != "guard"), ("<unknown>", 0, ""))
    code, handling = _exit_code(value), sys.exc_info()[1]
    error = errors.describe(handling) if code and isinstance(handling, Exception) else None
    if error or owner(caller[0]) != "python":
        recorder.emit("exit", code=code, site=sites.here(), error=error)


def _note_end() -> None:
    # Set by the interpreter even when the script has replaced sys.excepthook without calling ours.
    uncaught = getattr(sys, "last_value", None)
    if not recorder.recording:
        if isinstance(uncaught, Exception) and names.OWNER_ENV not in os.environ:
            recorder.emit("launcher-raised", **errors.describe(uncaught))
            hold.wait(names.failure_hold_path(recorder.folder), _LONGEST_HOLD_S)
        return
    for action in before_end:
        action()
    error = errors.describe(uncaught) if isinstance(uncaught, BaseException) else None
    recorder.emit("end", error=error, step=recorder.step_bits >> 32)
    recorder.stop()
    if isinstance(uncaught, Exception):
        hold.wait(names.failure_hold_path(recorder.folder), _LONGEST_HOLD_S)
