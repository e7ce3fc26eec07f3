"""Sends NCCL's warnings, which it otherwise keeps to itself, to a file that the watcher reads after a failure."""

import os
import sys

from ..wire import names
from .recorder import recorder

_USERS_CHOICE = ("NCCL_DEBUG", "NCCL_DEBUG_FILE", "NCCL_CONF_FILE")
_CONFIG_FILES = ("/etc/nccl.conf", "~/.nccl.conf")
_QUIET_FROM = (2, 22)
"""Earlier releases print their version on standard output once warnings are on."""


def capture() -> None:
    """Called in `init_process_group`, by when the script has made its own choice, which always stands."""
    if any(name in os.environ for name in _USERS_CHOICE):
        return
    if any(os.path.exists(os.path.expanduser(path)) for path in _CONFIG_FILES):
        return
    torch = sys.modules["torch"]
    if hasattr(torch._C, "_nccl_version") and tuple(torch.cuda.nccl.version()[:2]) >= _QUIET_FROM:
        # Not through os.environ, so that the script still finds these variables unset.
        os.putenv("NCCL_DEBUG", "WARN")
        os.putenv("NCCL_DEBUG_FILE", names.nccl_log_path(recorder.folder, "%p"))


def yield_to_script() -> None:
    """Called before a group's first NCCL call: a script may ask for NCCL's log as late as that."""
    if "NCCL_DEBUG" in os.environ and "NCCL_DEBUG_FILE" not in os.environ:
        os.unsetenv("NCCL_DEBUG_FILE")


def disinherit() -> None:
    """In a new process, drop what its parent's guard set."""
    if os.environ.get("NCCL_DEBUG_FILE", "").startswith(recorder.folder):
        del os.environ["NCCL_DEBUG_FILE"]
        if os.environ.get("NCCL_DEBUG") == "WARN":
            del os.environ["NCCL_DEBUG"]
