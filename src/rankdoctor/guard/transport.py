"""What the watcher needs to judge the transport, and what `--heal` changes inside a rank."""

import json
import os
import sys
from typing import Any

from ..wire import names
from . import membership
from .recorder import recorder

_NOTED = ("NCCL_", "GLOO_", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES")
"""A check after the job needs these. They stay in the private scratch folder."""

_has_completed = False


def announce(backend: object) -> None:
    """Called in `init_process_group`, so that settings made by the script count, and a cure can replace them."""
    for name, value in json.loads(os.environ.get(names.CURE_ENV, "{}")).items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value
    asked = str(backend or "").lower()
    variables = {name: value for name, value in os.environ.items() if name.startswith(_NOTED)}
    recorder.emit("transport", backend=next((one for one in ("nccl", "gloo") if one in asked), asked), env=variables)


def select_gpu(torch: Any) -> None:
    """Takes effect when the script first uses CUDA, so that a choice of its own still comes after ours."""

    def select() -> None:
        local_rank = os.environ.get("LOCAL_RANK", "")
        if local_rank.isdecimal() or membership.is_rank():
            index = int(local_rank) if local_rank.isdecimal() else membership.current()[1]
            torch.cuda.set_device(index % torch.cuda.device_count())

    torch.cuda._lazy_call(select)


def awaits_first_completion() -> bool:
    """NCCL has been given calls and has finished none. Only torch's watchdog knows, as the CPU runs ahead.

    Reading its counts touches no GPU. Once a call has completed, they are never read again.
    """
    global _has_completed
    c10d = sys.modules.get("torch._C._distributed_c10d")
    dump = None if _has_completed else getattr(c10d, "_dump_nccl_trace_json", None)
    try:
        counts = json.loads(dump(includeCollectives=False))["pg_status"].values() if dump else ()
        _has_completed = _has_completed or any(int(one["last_completed_collective"]) >= 0 for one in counts)
        return not _has_completed and any(int(one["last_enqueued_collective"]) >= 0 for one in counts)
    except (RuntimeError, ValueError, LookupError, TypeError, AttributeError):
        _has_completed = True
        return False
