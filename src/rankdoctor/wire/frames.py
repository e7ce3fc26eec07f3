"""Tells the user's frames from the libraries', and names the library that made a call on the user's behalf."""

import functools
import os
from collections.abc import Iterable
from typing import Any

RawFrame = tuple[str, int, str]
"""File, line and function."""

ENGINE = "_engine_run_backward"
"""The last Python function on the way into a backward pass."""

_MOST_FRAMES = 12
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OURS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "guard") + os.sep
_TORCH_PARTS = ("distributed", "nn", "utils", "autograd", "multiprocessing", "optim", "_dynamo", "_inductor", "_ops.py")
_UNINFORMATIVE = frozenset(
    {"wrapper", "wrapped", "inner", "__call__", "__init__", "_wrapped_call_impl", "backward", "decorate_context"}
)
_VIA_BY_PATH = (
    ("/torch/distributed/algorithms/join.py", "ddp-join"),
    ("/torch/distributed/fsdp/", "fsdp"),
    ("/torch/distributed/_composable/fsdp/", "fsdp"),
    ("/torch/distributed/tensor/", "dtensor"),
    ("/torch/distributed/_tensor/", "dtensor"),
)


@functools.lru_cache(maxsize=4096)
def owner(file: str) -> str:
    """`guard`, `python`, `torch`, `package` or `user`."""
    if file.startswith(_OURS):
        return "guard"
    if any(f"/torch/{part}" in file for part in _TORCH_PARTS) or "/torchinductor_" in file:
        return "torch"
    if "/site-packages/" in file or "/dist-packages/" in file:
        return "torch" if "-packages/torch/" in file else "package"
    if file.startswith(_STANDARD_LIBRARY) or (file.startswith("<") and file != "<stdin>"):
        return "python"
    return "user" if file.endswith((".py", ">")) or "/bin/" not in file else "python"


def summarise(stack: Iterable[RawFrame]) -> dict[str, Any]:
    """Reduce a stack, innermost first, to the user's `frames`, and the `via` and `api` of what lies beneath them."""
    frames = [frame for frame in stack if owner(frame[0]) != "guard"]
    for index, (file, _, function) in enumerate(frames):
        # A forked worker's stack runs on into the frames of its parent.
        if function in ("_worker_loop", "_bootstrap") and owner(file) in ("torch", "python"):
            del frames[index:]
            break
    # Training code that is itself an installed package has no other frames to show.
    wanted = "user" if any(owner(frame[0]) == "user" for frame in frames) else "package"
    mine = [frame for frame in frames if owner(frame[0]) == wanted]
    beneath = frames[: frames.index(mine[0])] if mine else frames
    via = _via(beneath)
    return {
        "frames": [(_absolute(file), line, function) for file, line, function in mine[:_MOST_FRAMES]],
        "via": via,
        "api": _api(beneath, via),
    }


def _absolute(file: str) -> str:
    return file if file.startswith("<") else os.path.abspath(file)


def _via(beneath: list[RawFrame]) -> str:
    for path, via in _VIA_BY_PATH:
        if any(path in file for file, _, _ in beneath):
            return via
    for file, _, function in beneath:
        if file.endswith("/torch/nn/parallel/distributed.py") and function == "__init__":
            return "ddp-init"
        if file.endswith("/torch/nn/parallel/distributed.py") and "buffers" in function:
            return "ddp-buffers"
        if file.endswith("/torch/distributed/distributed_c10d.py") and "object" in function:
            return "object"
        if file.endswith("/torch/utils/data/dataloader.py"):
            return "loader"
    return ""


def _api(beneath: list[RawFrame], via: str) -> str:
    if via == "object":
        return next(name for file, _, name in beneath if file.endswith("distributed_c10d.py") and "object" in name)
    for file, _, function in reversed(beneath):
        plain = file.endswith(("distributed_c10d.py", "_functional_collectives.py"))
        if plain:
            break
        if owner(file) != "python" and function not in _UNINFORMATIVE and not function.startswith(("_", "<")):
            return function
    return ""
