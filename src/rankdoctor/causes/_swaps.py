"""Finds same-shaped collectives that ranks make in a different order. Only their call sites give them away."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from rankdoctor.causes._calls import call_name, group_name, locate, merged
from rankdoctor.causes._parting import Path, forks
from rankdoctor.match.collectives import outvoted
from rankdoctor.model.calls import Crossing
from rankdoctor.model.report import Finding, Quote
from rankdoctor.model.text import name_ranks

_LONGEST_SHUFFLE = 16
_DEEPEST_FRAME = 3


def swapped_calls(crossings: Sequence[Crossing]) -> Iterator[Finding]:
    """Warn when two ranks ran the same statements, as written, in a different order."""
    ordered = sorted(crossings, key=lambda crossing: (crossing.group.name, crossing.position))
    for start, first in enumerate(ordered):
        run = [
            crossing
            for crossing in ordered[start : start + _LONGEST_SHUFFLE]
            if crossing.group == first.group and crossing.position - first.position < _LONGEST_SHUFFLE
        ]
        for length in range(2, len(run) + 1):
            for depth in range(_DEEPEST_FRAME):
                if (sides := _shuffled(run[:length], depth)) and not _take_turns(run[:length]):
                    yield _finding(run[:length], sides, depth)
                    return


def _shuffled(run: Sequence[Crossing], depth: int) -> list[list[int]]:
    """The sets of ranks with the same order, if they all ran the same statements and not all in one order."""
    orders: dict[tuple[str, ...], list[int]] = {}
    for rank in run[0].calls:
        stacks = [crossing.calls[rank].stack if rank in crossing.calls else () for crossing in run]
        if any(len(stack) <= depth or not stack[depth].code for stack in stacks):
            return []
        orders.setdefault(tuple(stack[depth].code for stack in stacks), []).append(rank)
    same_statements = all(sorted(one) == sorted(other) for one, other in combinations(orders, 2))
    starts_here = len({order[0] for order in orders}) > 1
    return sorted(orders.values(), key=len) if same_statements and starts_here else []


def _take_turns(run: Sequence[Crossing]) -> bool:
    """The ranks trade roles on purpose, as when each in turn sends and the others receive."""
    calls = [crossing.calls[min(run[0].calls)] for crossing in run]
    if len({(call.op, call.root, call.size) for call in calls}) > 1:
        return True
    arms = {(frame.file, block.line, block.kind) for call in calls for frame in call.stack for block in frame.blocks}
    return any(kind == "if" and (file, line, "else") in arms for file, line, kind in arms)


def _finding(run: Sequence[Crossing], sides: list[list[int]], depth: int) -> Finding:
    few, many, first, last = sides[0], sides[-1], run[0], run[-1]
    culprits = outvoted(sides)
    parted = forks(Path(tuple(few), first.calls[few[0]].stack), Path(tuple(many), first.calls[many[0]].stack))
    branch = [fork.location(culprits) for fork in parted if fork.block.kind in ("if", "else")][:1]
    shown = [
        place
        for side in (few, many)
        for crossing, note in ((first, "first"), (last, "then"))
        for place in locate(side, crossing.calls[side[0]].stack[depth:], note)
    ]
    name = call_name(first.calls[few[0]])
    where = f"collectives {first.position} to {last.position} on {group_name(first.group)}"
    return Finding(
        cause="collective-mismatch",
        severity="warning",
        confidence="likely",
        summary=f"{name_ranks(few)} and {name_ranks(many)} made the same {name} calls in a different order",
        fix="Make these calls in one order on every rank, before any branch on the rank. "
        "They have the same size, so nothing hangs, but each result mixes unrelated values.",
        ranks=culprits,
        locations=merged([*shown[:2], *branch, *shown[2:]]),
        evidence=(Quote(name_ranks([*few, *many]), None, f"{where} come from swapped lines"),),
    )
