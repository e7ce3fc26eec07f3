"""Decides whether this process is a rank, and of which job."""

import os
import sys

from ..wire import names
from . import ancestry, endings, errors, pulse
from .recorder import recorder

Claim = tuple[str, int, int]
"""The job's name, this rank, and the world size (0 until it is known)."""

_claims: list[Claim] = []
"""The first claim and the latest."""
recorder.on_reset.append(_claims.clear)


def claim_from_environment() -> None:
    """A launcher's variables make this a rank from its first line, long before `init_process_group`."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    # A rank's own children, and those of multiprocessing, only inherit these variables.
    inherited = _owner() not in (0, os.getpid()) or "--multiprocessing-fork" in sys.orig_argv
    if rank.isdecimal() and size.isdecimal() and not inherited:
        _claim((_launcher_job(), int(rank), int(size)))


def claim_spawned(index: int) -> None:
    """`mp.spawn` numbers its children as their ranks usually will be."""
    if not _claims and names.OWNER_ENV not in os.environ:
        _claim((f"spawn/{os.getppid()}", index, 0))


def claim_at_init(rank: int, size: int, address: str) -> None:
    """Confirm the earlier claim, or join the job that meets at `address`."""
    if _claims and _claims[0][1] == rank and _claims[0][2] in (0, size):
        _claims[0] = (_claims[0][0], rank, size)
        job = _claims[0][0]
    elif (os.environ.get("RANK"), os.environ.get("WORLD_SIZE")) == (str(rank), str(size)):
        job = _launcher_job()
    else:
        job = f"store/{address}"
    _claim((job, rank, size))


def is_rank() -> bool:
    return bool(_claims)


def current() -> Claim:
    return _claims[-1]


def _owner() -> int:
    text = os.environ.get(names.OWNER_ENV, "")
    return int(text) if text.isdecimal() else 0


def _launcher_job() -> str:
    variables = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
    return "/".join(["env", *(os.environ.get(name, "") for name in variables)])


def _claim(claim: Claim) -> None:
    if recorder.page is None:
        local_size = os.environ.get("LOCAL_WORLD_SIZE", "")
        python = {"python": sys.executable, "sees_handlers": errors.SEES_EVERY_HANDLER}
        origin = {"parent": _owner(), "wrappers": ancestry.wrappers(recorder.watcher)}
        recorder.open("rank", command=sys.orig_argv[1:9], local_size=local_size, **origin, **python)
        os.environ[names.OWNER_ENV] = str(os.getpid())
        endings.install()
        pulse.start(pulse.RANK_PERIOD_S)
    _claims[:] = [*_claims[:1], claim]
    recorder.emit("claim", job=claim[0], rank=claim[1], size=claim[2])
