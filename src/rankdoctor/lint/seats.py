"""Compares the files that one job has for its nodes, such as `node0.sh` and `node1.sh`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from rankdoctor.lint.addresses import is_loopback
from rankdoctor.model.report import Finding, Location

_NUMBERED = re.compile(r"(?:node|machine|host|rank|worker|server)[-_]?\d+|(?<![a-z])(?:master|worker)(?![a-z])", re.I)


@dataclass(frozen=True)
class Seat:
    """One node's place in a job."""

    place: Location
    nodes: int | None
    rank: int | None
    master: str
    """Empty if unknown."""


def compare_seats(seats: Iterable[Seat]) -> Iterator[Finding]:
    jobs: dict[tuple[str, int], dict[str, Seat]] = defaultdict(dict)
    for seat in seats:
        name, changes = _NUMBERED.subn("*", seat.place.file)
        if changes and seat.nodes and seat.nodes > 1:
            jobs[name, seat.nodes].setdefault(seat.place.file, seat)
    for job in jobs.values():
        first, *rest = job.values()
        ranks = {first.rank: first}
        for seat in rest:
            if seat.rank is not None and (twin := ranks.setdefault(seat.rank, seat)) is not seat:
                summary = f"this node and the one of {twin.place.file} both have rank {seat.rank}"
                yield _finding("world-size-mismatch", summary, "Give each node its own rank, from 0.", seat, twin)
            # A loopback address has a finding of its own.
            if all(one.master and not is_loopback(one.master) for one in (first, seat)) and first.master != seat.master:
                summary = f"this node's master is {seat.master}, but that of {first.place.file} is {first.master}"
                yield _finding("master-unreachable", summary, "Give every node the address of node 0.", seat, first)


def _finding(cause: str, summary: str, fix: str, seat: Seat, other: Seat) -> Finding:
    return Finding(
        cause, "error", "likely", summary, fix, locations=(seat.place, replace(other.place, note="the other"))
    )
