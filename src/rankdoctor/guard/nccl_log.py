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
        os.environ.update(NCCL_DEBUG="WARN", NCCL_DEBUG_FILE=names.nccl_log_path(recorder.folder, "%p"))
