"""Names a tensor's GPU so that two names are equal exactly when NCCL would refuse the two ranks."""

import os
import sys
from typing import Any


def identify(tensor: Any) -> str:
    """Empty when there is no telling. CUDA has started already, since the tensor exists."""
    if not tensor.is_cuda or os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "0") != "0":
        return ""
    properties = sys.modules["torch"].cuda.get_device_properties(tensor.device)
    uuid = str(getattr(properties, "uuid", ""))  # torch 2.5 and later
    # The slices of one GPU can report its UUID.
    if not uuid.strip("0-") or "MIG" in properties.name or "MIG" in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
        return ""
    host = os.environ.get("NCCL_HOSTID") or os.uname().nodename
    return f"GPU-{uuid} on {host}"
