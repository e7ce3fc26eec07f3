"""The allow-list: the environment variables whose values a report may hold. docs/report.md repeats it."""

import re

SECRET_NAME = r"TOKEN|SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|JWT|AUTH|(?<![A-Z])(?:API|ACCESS)?KEY|_PASS\b"

_ALLOWED = re.compile(
    r"(?:NCCL|GLOO|TORCH|TORCHELASTIC|PYTORCH|PET|CUDA|NVIDIA|UCX|FI|OMP|MKL|ACCELERATE)_\w+"
    r"|(?:LOCAL_|NODE_|GROUP_|GLOBAL_|MACHINE_)?RANK|(?:LOCAL_)?WORLD_SIZE|MASTER_(?:ADDR|PORT)"
    r"|NNODES|NUM_NODES|(?:NPROC|GPUS)_PER_NODE|USE_LIBUV|LD_LIBRARY_PATH|LD_PRELOAD"
    r"|SLURM_(?:PROCID|LOCALID|NODEID|NNODES|NTASKS\w*|GPUS\w*|JOB_ID|JOB_NUM_NODES|STEP_ID)"
)


def is_allowed(name: str) -> bool:
    return bool(_ALLOWED.fullmatch(name)) and not re.search(SECRET_NAME, name)
