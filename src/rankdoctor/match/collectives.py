"""Compares what the members of a group did at the same position in its sequence of collectives."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

from rankdoctor.model.calls import UNKNOWN_OP, Aspect, Call, Divergence, Group

_FIELDS: tuple[tuple[Aspect, str], ...] = (
    ("root", "root"),
    ("reduction", "reduction"),
    ("dtype", "dtype"),
    ("size", "size"),
)
_compared = attrgetter("op", "via", *(name for _, name in _FIELDS))
_FLAG_TYPES = {"bool", "uint8", "int8"}
"""Copying between these keeps the values that scripts put in them."""


def difference(one: Call, other: Call) -> Aspect | None:
    """The first respect in which two calls cannot be parts of the same collective."""
    if UNKNOWN_OP in (one.op, other.op) or _compared(one) == _compared(other):
        return None
    if one.op != other.op:
        return "operation"
    # DDP's gradient buckets pair up only with each other, or with the stand-ins that `join()` issues for them.
    if (one.via == "ddp-gradients") != (other.via == "ddp-gradients") and "ddp-join" not in (one.via, other.via):
        hidden, visible = (one, other) if one.via == "ddp-gradients" else (other, one)
        if hidden.size is None and visible.elements != hidden.elements:
            return "operation"
    for aspect, name in _FIELDS:
        mine, theirs = getattr(one, name), getattr(other, name)
        copies_flags = one.reduction is None and {mine, theirs} <= _FLAG_TYPES
        moves_nothing = aspect == "dtype" and one.size == other.size == 0
        if mine is not None and theirs is not None and mine != theirs and not (copies_flags or moves_nothing):
            return aspect
    return None


def outvoted(sides: Sequence[Collection[int]]) -> tuple[int, ...]:
    """The ranks outside the largest side, or none when no side is strictly the largest."""
    ordered = sorted((side for side in sides if side), key=len, reverse=True)
    if len(ordered) < 2 or len(ordered[0]) == len(ordered[1]):
        return ()
    return tuple(sorted(rank for side in ordered[1:] for rank in side))


def compare(group: Group, position: int, calls: Mapping[int, Call], left: Collection[int] = ()) -> Divergence | None:
    """Judge one position. `left` are the members known never to make this call; other absent ones may be late."""
    if not left and len(set(map(_compared, calls.values()))) <= 1:
        return None
    known = {rank: call for rank, call in calls.items() if call.op != UNKNOWN_OP} or dict(calls)
    if known and next(iter(known.values())).op in ("gather", "scatter"):
        known = _without_sizes_if_uneven(known)
    sides: list[dict[int, Call]] = []
    for rank, call in sorted(known.items(), key=lambda item: (item[1].size is None, item[0])):
        side = next((side for side in sides if difference(next(iter(side.values())), call) is None), None)
        if side is None:
            sides.append({rank: call})
        else:
            side[rank] = call
    if not sides or (len(sides) == 1 and not left):
        return None
    sides.sort(key=lambda side: (-len(side), min(side)))
    firsts = [next(iter(side.values())) for side in sides]
    aspect = difference(firsts[0], firsts[1]) if len(sides) > 1 else None
    seen = {*known, *left}
    unseen = tuple(rank for rank in group.members if rank not in seen)
    return Divergence(
        group, position, aspect or "missing", tuple(sides), tuple(sorted(left)), unseen, outvoted([*sides, left])
    )


def _without_sizes_if_uneven(calls: Mapping[int, Call]) -> dict[int, Call]:
    """Only the root knows whether a gather or scatter is uneven, so sizes count once it has said that it is not."""
    root = calls.get(next(iter(calls.values())).root or 0)
    if root is not None and root.size is not None:
        return dict(calls)
    return {rank: replace(call, size=None) for rank, call in calls.items()}
