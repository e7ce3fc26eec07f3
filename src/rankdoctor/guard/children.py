"""Notes how a launcher's children ended and who signalled them, since only a parent learns an exit status."""

import os
import sys
from typing import Any

from . import sites
from .recorder import recorder
from .wrapping import Function, hide_frame, replace

_MOST_NOTES = 10_000
_notes = 0


def install() -> None:
    replace(os, "waitpid", _wrap_waitpid)
    replace(os, "kill", _wrap_kill)
    replace(os, "killpg", _wrap_kill)


def _wrap_waitpid(original: Function) -> Function:
    # Bound now: subprocess calls waitpid from a finaliser, when this module's globals may be gone.
    safely, note, hide = recorder.safely, _note_status, hide_frame

    def waitpid(*args: Any) -> Any:
        try:
            result = original(*args)
        except BaseException as error:
            hide(error)
            raise
        if result[0] > 0 and result[1]:
            safely(note, *result)
        return result

    return waitpid


def _wrap_kill(original: Function) -> Function:
    def kill(*args: Any) -> Any:
        recorder.safely(_note_signal, args)
        try:
            return original(*args)
        except BaseException as error:
            hide_frame(error)
            raise

    return kill


def _note_status(pid: int, status: int) -> None:
    if (os.WIFEXITED(status) or os.WIFSIGNALED(status)) and _may_note():
        recorder.emit("reaped", pid=pid, code=os.waitstatus_to_exitcode(status))


def _note_signal(args: tuple[Any, ...]) -> None:
    if len(args) == 2 and all(isinstance(value, int) for value in args) and args[1] and _may_note():
        own = args[0] == os.getpid() and recorder.recording
        site = sites.site_of(sys._getframe()) if own else 0
        recorder.emit("signalled", pid=abs(args[0]), signal=int(args[1]), own=own, site=site)


def _may_note() -> bool:
    global _notes
    _notes += 1
    return _notes <= _MOST_NOTES
