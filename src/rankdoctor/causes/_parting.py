"""Works out from the source where ranks that disagree took different paths, and which cause that makes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from rankdoctor.causes._calls import culprits_first, first_call
from rankdoctor.model.calls import Divergence
from rankdoctor.model.evidence import Evidence
from rankdoctor.model.report import Location
from rankdoctor.model.source import Block, Stack
from rankdoctor.model.text import name_ranks

Kind = Literal["exception", "unused", "exited", "model", "shape", "uneven", "order"]

_LAYER_SIZED = 2_000_000
_JUMPS = ("continue", "break", "return")


@dataclass(frozen=True)
class Fork:
    """A statement on the way to one side's call that is not on the way to the other's."""

    file: str
    block: Block
    reached_by: tuple[int, ...]
    """The ranks that went on to the call beneath it."""
    missed_by: tuple[int, ...]

    @property
    def place(self) -> str:
        return f"{self.file}:{self.block.line}"

    @property
    def is_jump(self) -> bool:
        return self.block.kind in _JUMPS

    def location(self, culprits: Sequence[int]) -> Location:
        kind = self.block.kind
        if kind in ("if", "else"):
            who = tuple(culprits) or tuple(sorted(self.reached_by + self.missed_by))
            note = "the ranks part here" if self.block.by_rank else "the ranks may part here"
            return Location(self.file, self.block.line, who, self.block.code, note)
        if kind == "loop":
            both = tuple(sorted(self.reached_by + self.missed_by))
            return Location(
                self.file, self.block.line, both, self.block.code, f"runs longer on {name_ranks(self.reached_by)}"
            )
        note = "can swallow an error and skip the call" if kind == "try" else "can jump over the call"
        return Location(self.file, self.block.line, self.missed_by, self.block.code, note)


@dataclass(frozen=True)
class Path:
    """Some ranks and the user's frames that took them to where they are."""

    ranks: tuple[int, ...]
    stack: Stack


def paths(evidence: Evidence, divergence: Divergence) -> tuple[Path, Path]:
    """The smallest side and the largest, counting the ranks that left as a side."""
    found = [Path(tuple(sorted(side)), first_call(side).stack) for side in culprits_first(divergence)]
    if divergence.left:
        ending = evidence.rank(divergence.left[0]).ending
        found.append(Path(divergence.left, ending.stack if ending and ending.exact else ()))
    found.sort(key=lambda path: len(path.ranks))
    return found[0], found[-1]


def forks(one: Path, other: Path) -> list[Fork]:
    """The statements that can explain why two paths differ, the likeliest first."""
    found = [*_only_on(one, other), *_only_on(other, one)]
    order = ("if", "else", "continue", "break", "return", "try", "loop")
    return sorted(found, key=lambda fork: (not fork.block.by_rank, order.index(fork.block.kind) // 2))


def _only_on(path: Path, other: Path) -> list[Fork]:
    theirs = {(frame.file, block) for frame in other.stack for block in frame.blocks}
    return [
        Fork(frame.file, block, path.ranks, other.ranks)
        for frame in reversed(path.stack)
        for block in frame.blocks
        if (frame.file, block) not in theirs
    ]


def unfinished_loop(evidence: Evidence, divergence: Divergence) -> Fork | None:
    """The loop that one side is still in, if the other side has simply gone past its end."""
    one, other = paths(evidence, divergence)
    found = forks(one, other)
    if any(fork.block.by_rank and fork.block.kind != "loop" for fork in found):
        return None
    for inside, past in ((one, other), (other, one)):
        if not _repeats(divergence, inside.ranks[0]):
            continue
        tested = any(fork.block.kind in ("if", "else") and fork.reached_by == past.ranks for fork in found)
        if tested and past.ranks != divergence.left:
            continue
        loops = [fork for fork in found if fork.block.kind == "loop" and fork.reached_by == inside.ranks]
        in_another = any(fork.block.kind == "loop" and fork.reached_by == past.ranks for fork in found)
        if loops and not (in_another and _is_before(past.stack, inside.stack)):
            return loops[-1] if past.ranks == divergence.left else loops[0]
    return None


def unseen_handler(evidence: Evidence, divergence: Divergence, loop: Fork) -> Fork | None:
    """A handler around the loop, through which the few ranks that are past it may have left without that showing."""
    if len(loop.missed_by) > len(loop.reached_by) or all(evidence.rank(rank).sees_handlers for rank in loop.missed_by):
        return None
    inside, past = sorted(paths(evidence, divergence), key=lambda path: path.ranks != loop.reached_by)
    around = takewhile(lambda fork: fork != loop, _only_on(inside, past))
    return next(reversed([fork for fork in around if fork.block.kind == "try"]), None)


def _repeats(divergence: Divergence, rank: int) -> bool:
    """The rank's call is one that it has been making step after step."""
    call = divergence.calls.get(rank)
    if call is None or not call.stack:
        return False
    earlier = divergence.before.get(rank, ())
    return any(before.stack == call.stack for before in earlier) or (call.via == "ddp-buckets" and bool(earlier))


def _is_before(stack: Stack, other: Stack) -> bool:
    """In the innermost function that both pass through, `stack` is on an earlier line."""
    for mine, theirs in zip(reversed(stack), reversed(other), strict=False):
        if (mine.file, mine.line) != (theirs.file, theirs.line):
            return mine.file == theirs.file and mine.line < theirs.line
    return False


def kind_of(evidence: Evidence) -> Kind | None:
    """Which cause owns the divergence. Exactly one does, so that one fault gives one message."""
    divergence = evidence.divergence
    if divergence is None:
        return None
    states = [evidence.rank(rank) for rank in (*divergence.calls, *divergence.left)]
    calls = [first_call(side) for side in divergence.sides]
    if any(state.caught for state in states):
        return "exception"
    if any(state.short_backward for state in states):
        return "unused"
    if divergence.aspect == "missing":
        return _kind_of_missing(evidence, divergence)
    if divergence.aspect in ("size", "dtype") and all(call.via == "ddp-init" for call in calls):
        return "model"
    if divergence.aspect in ("size", "dtype") and _same_intent(evidence, divergence):
        return "shape"
    return "uneven" if unfinished_loop(evidence, divergence) else "order"


def _kind_of_missing(evidence: Evidence, divergence: Divergence) -> Kind:
    found = forks(*paths(evidence, divergence))
    own = [fork.block for fork in found if fork.reached_by == divergence.left and not fork.is_jump]
    called_exit = (ending := evidence.rank(divergence.left[0]).ending) and ending.kind == "exit"
    if any(block.by_rank or block.kind == "loop" or (called_exit and block.kind != "try") for block in own):
        return "exited"
    if unfinished_loop(evidence, divergence):
        return "uneven"
    if any(fork.block.by_rank and fork.block.kind == "continue" for fork in found):
        return "order"
    return "exited" if divergence.culprits == divergence.left else "order"


def _same_intent(evidence: Evidence, divergence: Divergence) -> bool:
    """The sides mean the same call and differ in the tensor, as against two unrelated calls that met."""
    one, other = paths(evidence, divergence)
    if evidence.saved and not (one.stack and other.stack):
        return _sizes_look_alike(divergence)
    if not one.stack or not other.stack or one.stack == other.stack:
        return True
    tests = [fork.place for fork in forks(one, other) if fork.block.kind in ("if", "else")]
    in_arms_of_one_test = len(tests) > len(set(tests))
    return in_arms_of_one_test and one.stack[0].function == other.stack[0].function


def _sizes_look_alike(divergence: Divergence) -> bool:
    """Without lines to go by: a short batch changes a size a little, while other buckets or layers are other calls."""
    calls = [first_call(side) for side in divergence.sides]
    if any(call.via == "ddp-gradients" for call in calls):
        return False
    sizes = sorted(call.size or 0 for call in calls)
    if sizes[0] >= 0.98 * sizes[-1]:
        return True
    if calls[0].op == "all_gather":
        return all(call.elements != 1 for call in calls) and sizes[-1] < _LAYER_SIZED
    return sizes[0] > 1 and sizes[-1] <= 4 * sizes[0] and sizes[-1] < _LAYER_SIZED
