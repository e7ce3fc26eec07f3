"""Folds what `check` measured into tables that fit a screen, whatever the size of the cluster."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from rankdoctor.model.inspection import Inspection, Link, Route

_WIDEST_MATRIX = 16
_MOST_SINGLE_ROUTES = 16
_MOST_NAMES = 3


@dataclass(frozen=True)
class Square:
    """Some links, of which the slowest is shown."""

    count: int
    transport: str
    gigabytes_per_s: float | None
    slow: bool
    share: float
    """Of the fastest link's speed."""


@dataclass(frozen=True)
class Matrix:
    unit: str
    """What a row stands for: `rank` or `host`."""
    labels: list[str]
    squares: dict[tuple[str, str], Square]


def some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    hidden = len(distinct) - _MOST_NAMES
    return f"{', '.join(distinct[:_MOST_NAMES])} and {hidden:,} more" if hidden > 1 else ", ".join(distinct)


def host_of(inspection: Inspection, rank: int) -> str:
    return inspection.rank_hosts[rank] if 0 <= rank < len(inspection.rank_hosts) else ""


def matrix_of(inspection: Inspection) -> Matrix:
    unit, labels = _labels(inspection)
    folded = defaultdict(list)
    for link in inspection.links:
        folded[labels[link.source], labels[link.target]].append(link)
    fastest = max(map(_speed, inspection.links))
    squares = {pair: _square(links, fastest) for pair, links in folded.items()}
    return Matrix(unit, list(dict.fromkeys(labels.values())), squares)


def _labels(inspection: Inspection) -> tuple[str, dict[int, str]]:
    """Ranks if they fit, else hosts, else the hosts of the slow links and one row for all the others."""
    ranks = sorted({rank for link in inspection.links for rank in (link.source, link.target)})
    if len(ranks) <= _WIDEST_MATRIX:
        return "rank", {rank: str(rank) for rank in ranks}
    hosts = {rank: host_of(inspection, rank) or f"rank {rank}" for rank in ranks}
    count = len(set(hosts.values()))
    if count <= _WIDEST_MATRIX:
        return "host", hosts
    odd = dict.fromkeys(hosts[rank] for link in slow_links(inspection) for rank in (link.source, link.target))
    kept = set(list(odd)[: _WIDEST_MATRIX - 1])
    rest = f"{count - len(kept):,} {'other ' * bool(kept)}hosts"
    return "host", {rank: host if host in kept else rest for rank, host in hosts.items()}


def slow_links(inspection: Inspection) -> list[Link]:
    return sorted((link for link in inspection.links if link.slow), key=_speed)


def _speed(link: Link) -> float:
    speed = link.gigabytes_per_s
    return speed if speed and math.isfinite(speed) and speed > 0 else 0.0


def _square(links: list[Link], fastest: float) -> Square:
    slowest = min(links, key=lambda link: (not link.slow, link.gigabytes_per_s is None, _speed(link)))
    share = _speed(slowest) / fastest if fastest else 0.0
    return Square(len(links), slowest.transport, slowest.gigabytes_per_s, slowest.slow, share)


def transports(inspection: Inspection) -> list[tuple[str, int, float | None, float | None]]:
    """Each transport, with its number of links and their lowest and highest speed."""
    folded = defaultdict(list)
    for link in inspection.links:
        folded[link.transport].append(link.gigabytes_per_s)
    measured = {name: [speed for speed in speeds if speed is not None] for name, speeds in folded.items()}
    return [
        (name, len(folded[name]), min(speeds, default=None), max(speeds, default=None))
        for name, speeds in measured.items()
    ]


def route_groups(inspection: Inspection) -> list[list[Route]]:
    """Each route by itself if they are few, else those with one interface and result together. Failures first."""
    folded = defaultdict(list)
    few = len(inspection.routes) <= _MOST_SINGLE_ROUTES
    for index, route in enumerate(inspection.routes):
        folded[route.interface, route.result, index * few].append(route)
    return sorted(folded.values(), key=lambda routes: routes[0].result == "reached")


def figure(value: float | None) -> str:
    return "not measured" if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def size(size_bytes: int) -> str:
    power = max(0, min((size_bytes.bit_length() - 1) // 10, 3))
    return f"{size_bytes >> 10 * power:,} {('B', 'KiB', 'MiB', 'GiB')[power]}"
