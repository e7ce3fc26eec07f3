"""Adds up who kept whom waiting over a whole run, and decides whether one rank stands out."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from rankdoctor.model.calls import Call, Group
from rankdoctor.model.source import Stack
from rankdoctor.model.waits import Straggler

SHORTEST_WAIT_NS = 5 * 10**6
"""Below this, the order in which a backend lets its ranks go decides who comes last."""

_LEAST_SHARE = 0.2
_LEAST_NS = 10**9
_LEAD_OVER_NEXT = 3
_ONE_OFFS = 3
"""The longest waits are left out: a download, a compilation or a last checkpoint is not a rank's pace."""
_FEWEST_TIMES = 4
_MOST_PLACES = 256
_SAME_CAUSE = 0.7
"""A line stands for its caller when it has this much of the caller's samples."""


@dataclass
class Lateness:
    """The times at which one rank was the only one that a group lacked."""

    total_ns: int = 0
    times: int = 0
    longest: list[int] = field(default_factory=list)
    by_call: Counter[Call] = field(default_factory=Counter)

    @property
    def usual_ns(self) -> int:
        return self.total_ns - sum(self.longest)

    def add(self, wait_ns: int, call: Call) -> None:
        self.total_ns, self.times = self.total_ns + wait_ns, self.times + 1
        self.longest = sorted([*self.longest, wait_ns])[-_ONE_OFFS:]
        if call in self.by_call or len(self.by_call) < _MOST_PLACES:
            self.by_call[call] += wait_ns


@dataclass
class GroupPace:
    late: dict[int, Lateness] = field(default_factory=dict)
    ahead_ns: Counter[int] = field(default_factory=Counter)
    """How long each rank had been in a call that some member had not made."""


@dataclass
class _Line:
    stack: Stack
    samples: int = 0
    without_gpu: int = 0
    spells: int = 0
    spell: int | None = None


class Profile:
    """How often each of a rank's lines, or something that it called, was seen to be running."""

    def __init__(self) -> None:
        self.samples = 0
        self.lines: dict[str, _Line] = {}
        self.unscheduled_ns = 0
        """How long the rank was ready to run and had no processor."""

    def add(self, stack: Stack, spell: int, without_gpu: bool) -> None:
        """`spell` changes with each collective. `without_gpu`: whatever holds the rank here, it is not its GPU."""
        self.samples += 1
        for place, depth in {frame.place: depth for depth, frame in enumerate(stack)}.items():
            if place in self.lines or len(self.lines) < _MOST_PLACES:
                line = self.lines.setdefault(place, _Line(stack[depth:]))
                line.samples, line.without_gpu = line.samples + 1, line.without_gpu + without_gpu
                line.spells, line.spell = line.spells + (spell != line.spell), spell

    def share(self, place: str, without_gpu: bool) -> float:
        line = self.lines.get(place)
        return (line.without_gpu if without_gpu else line.samples) / self.samples if line else 0.0


def find_straggler(
    groups: Mapping[Group, GroupPace], profiles: Mapping[int, Profile], run_ns: int, runs_ahead: bool
) -> Straggler | None:
    """`runs_ahead`: the job uses NCCL, where a rank also comes last when it is the only one to wait for its GPU.

    There, lateness counts only as far as the rank was seen to be held by something else.
    """
    found = []
    for group, pace in groups.items():
        for rank, late in pace.late.items():
            runner_up_ns = max((one.usual_ns for other, one in pace.late.items() if other != rank), default=0)
            passed_on_ns = sum(one.ahead_ns[rank] for other, one in groups.items() if other != group)
            own_ns = late.usual_ns - runner_up_ns - passed_on_ns - profiles[rank].unscheduled_ns
            usual_run_ns = run_ns - sum(late.longest)
            recurs = late.times >= _ONE_OFFS + _FEWEST_TIMES and late.usual_ns >= _LEAD_OVER_NEXT * runner_up_ns
            if not recurs or own_ns < max(_LEAST_NS, _LEAST_SHARE * usual_run_ns):
                continue
            others = [profiles[member] for member in group.members if member != rank]
            share = late.usual_ns / usual_run_ns
            stack, seen_share = _telling_line(profiles[rank], others, runs_ahead)
            if runs_ahead:
                share = min(share, seen_share)
            if share >= _LEAST_SHARE:
                call = late.by_call.most_common(1)[0][0]
                stack = stack if seen_share >= share / 3 else ()
                found.append(Straggler(rank, group, call, share, late.times, run_ns / 1e9, stack, runs_ahead))
    return max(found, key=lambda straggler: straggler.share, default=None)


def _telling_line(profile: Profile, others: Collection[Profile], without_gpu: bool) -> tuple[Stack, float]:
    """The line on which a rank spends more time than any of the others, again and again, and how much more."""
    excess = {
        place: profile.share(place, without_gpu) - max(other.share(place, without_gpu) for other in others)
        for place, line in profile.lines.items()
        if line.spells >= _FEWEST_TIMES
    }
    most = max(excess.values(), default=0.0)
    stacks: Sequence[Stack] = [profile.lines[place].stack for place in excess if excess[place] >= _SAME_CAUSE * most]
    return (max(stacks, key=len), most) if most > 0 else ((), 0.0)
