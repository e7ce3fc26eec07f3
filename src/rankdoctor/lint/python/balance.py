"""Compares the collectives that the ranks would call, scenario by scenario."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

from rankdoctor.lint.python import masks
from rankdoctor.lint.python.trace import Event, Guard, Trace

_MOST_CLASSES = 64
_MOST_PAIRS = 1_000_000
_TRIED_IN_A_CLASS = 4


@dataclass(frozen=True)
class Imbalance:
    kind: Literal["alone", "order", "root", "reduction"]
    event: Event
    other: Event | None
    """What the other ranks call in its place."""
    guard: Guard | None
    callers: frozenset[int]
    """The ranks that reach `event`."""
    always: bool = True
    """No outcome of the unknown tests makes it right."""
    needs_nodes: bool = False
    """The ranks of one node agree."""
    same_ranks: bool = True
    """`callers` does not depend on what is unknown."""


@dataclass(frozen=True)
class Balance:
    imbalances: list[Imbalance]
    answered: set[Event]
    """Called on some ranks only, and met by a call elsewhere on the others."""


def balance(trace: Trace) -> Balance:
    events = [event for event in trace.events if event.op != "select"]
    parted = [event for event in events if event.guards and masks.parts_ranks(event.mask)]
    found: dict[Event, Imbalance] = {}
    answered: set[Event] = set()
    if parted and trace.is_whole:
        on_world = [event for event in events if event.on_world]
        for scenario in islice(_scenarios(parted, trace.failed), max(4, _MOST_PAIRS // len(parted) ** 2)):
            calls = [[one for one in on_world if masks.holds(one.mask, rank, scenario)] for rank in masks.RANKS]
            here = [*_in_scenario(calls, scenario), *_lone_in_subgroup(parted, scenario)]
            for one in here:
                earlier = found.setdefault(one.event, one)
                found[one.event] = replace(earlier, same_ranks=earlier.same_ranks and earlier.callers == one.callers)
                if earlier.guard != one.guard and not earlier.callers & one.callers:
                    answered.add(one.event)  # each side skips it on a test of its own, and the two may well agree
            if not here:
                answered.update(one for one in parted if 0 < len(_callers(one, scenario)) < masks.WORLD)
    for event in events:
        if event.on_world and event.root and len(set(event.root)) > 1 and not masks.parts_ranks(event.mask):
            needs_nodes = len(set(event.root[: masks.PER_NODE])) == 1
            found[event] = Imbalance("root", event, None, None, frozenset(masks.RANKS), needs_nodes=needs_nodes)
    # Whether calls are swapped may well depend on the scenario, as when one of them is made every tenth step.
    imbalances = [replace(one, always=one.kind == "order" or one.event not in answered) for one in found.values()]
    return Balance(imbalances, answered - set(found))


def _scenarios(parted: Sequence[Event], failed: int) -> Iterator[int]:
    """A few from each class of scenarios in which the same ranks make the same calls."""
    classes = [masks.scenarios_of(~masks.on_any_rank(failed), 0)]
    for cut in dict.fromkeys(masks.scenarios_of(event.mask, rank) for event in parted for rank in masks.RANKS):
        if len(classes) < _MOST_CLASSES:
            classes = [half for whole in classes for half in (whole & cut, whole & ~cut) if half]
    for members in classes:
        for _ in range(_TRIED_IN_A_CLASS):
            if members:
                yield members.bit_length() - 1
                members ^= 1 << members.bit_length() - 1


def _callers(event: Event, scenario: int) -> frozenset[int]:
    return frozenset(rank for rank in masks.RANKS if masks.holds(event.mask, rank, scenario))


def _in_scenario(calls: list[list[Event]], scenario: int) -> Iterator[Imbalance]:
    for rank in masks.RANKS[1:]:
        if calls[rank] in calls[:rank]:
            continue
        found = [
            Imbalance(kind, event, other, _guard(event, other, rank, scenario), _callers(event, scenario))
            for kind, event, other in _differences(calls[0], calls[rank])
        ]
        # `if rank == 0: ... elif rank == 1: ...` is a script for two ranks, and the imagined others do not exist.
        if found and rank > 1 and all(calls[lower] != calls[lower + 1] for lower in range(rank - 1)):
            return
        yield from (replace(one, needs_nodes=rank == masks.PER_NODE) for one in found if one.guard)
        if found:
            return


def _guard(event: Event, other: Event | None, rank: int, scenario: int) -> Guard | None:
    """The first statement that keeps one of the two compared ranks from a call that the other makes."""
    guards = [*event.guards, *(other.guards if other else ())]
    parting = (g for g in guards if masks.holds(g.keeps_out, 0, scenario) != masks.holds(g.keeps_out, rank, scenario))
    return next(parting, None)


def _differences(
    ours: list[Event], theirs: list[Event]
) -> Iterator[tuple[Literal["alone", "order", "root", "reduction"], Event, Event | None]]:
    shared = set(ours) & set(theirs)
    only_ours, only_theirs = ([event for event in side if event not in shared] for side in (ours, theirs))
    lone_ours, lone_theirs = _unanswered(only_ours, only_theirs)
    # A loop makes up any number of calls, and a call that we cannot see into may be any call.
    for lone, others, rest in ((lone_ours, lone_theirs, only_theirs), (lone_theirs, lone_ours, only_ours)):
        if not any(event.op == "maybe" for event in rest):
            ops = {event.op for event in rest}
            looped = {event.op for event in (*only_ours, *only_theirs) if event.repeats and event.op in ops}
            for event in (event for event in lone if event.op not in looped):
                yield "alone", event, next((other for other in others if _are_arms(event, other)), None)
    if lone_ours or lone_theirs or any(event.op == "maybe" for event in (*only_ours, *only_theirs)):
        return
    pairs = list(zip(*([event for event in side if event.op != "maybe"] for side in (ours, theirs)), strict=True))
    is_shuffle = sorted((one.op, one.subject) for one, _ in pairs) == sorted((one.op, one.subject) for _, one in pairs)
    for one, other in pairs:
        if one.op != other.op or (is_shuffle and one.subject != other.subject and one.op != "barrier"):
            yield "order", one, other
            return
        if one.reduction and other.reduction and one.reduction != other.reduction:
            yield "reduction", one, other
        elif one is not other and one.root and other.root and one.root[0] != other.root[0]:
            yield "root", one, other


def _are_arms(one: Event, other: Event) -> bool:
    return bool({guard.site for guard in one.guards} & {guard.site for guard in other.guards})


def _unanswered(ours: list[Event], theirs: list[Event]) -> tuple[list[Event], list[Event]]:
    """Pair like with like, the two arms of one test first and then the nearest, and return what is left."""

    def distance(pair: tuple[Event, Event]) -> tuple[bool, bool, bool, int]:
        one, other = pair
        gap = one.path[0].line - other.path[0].line
        # In rank-0-first, the other ranks have their barrier on an earlier line.
        return not _are_arms(one, other), one.subject != other.subject, gap < 0, abs(gap)

    left = {event for event in (*ours, *theirs) if event.op != "maybe"}
    for pair in sorted(((one, other) for one in ours for other in theirs if one.op == other.op), key=distance):
        if left.issuperset(pair):
            left.difference_update(pair)
    return [event for event in ours if event in left], [event for event in theirs if event in left]


def _lone_in_subgroup(parted: Sequence[Event], scenario: int) -> Iterator[Imbalance]:
    """We do not know a subgroup's members, but one that holds rank 0 alone would have no use."""
    for event in parted:
        if not event.on_world and not event.mask & ~masks.FIRST and masks.holds(event.mask, 0, scenario):
            if any(other.op in (event.op, "maybe") and other.mask & ~masks.FIRST for other in parted):
                continue
            event_guard = _guard(event, None, 1, scenario)
            if event_guard:
                yield Imbalance("alone", event, None, event_guard, frozenset({0}))
