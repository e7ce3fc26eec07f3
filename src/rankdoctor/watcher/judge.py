"""Decides when to look closely at one attempt, what stands against it, and whether that is reason to stop it."""

import signal
import time
from dataclasses import dataclass, replace

from rankdoctor.match.scene import is_needed, weigh
from rankdoctor.match.waits import QUIET_S, current_waits
from rankdoctor.model.evidence import Evidence
from rankdoctor.model.snapshot import Scene
from rankdoctor.watcher.attempt import Attempt

_SHALLOW, _DEEP = 2, 1024
_HISTORY = 48
_CPU_SHARE = 0.005
"""Close looks at a job that shows no sign of a fault take at most this share of a core."""
_LOOK_EVERY_S = (0.2, 1.0)
_SETTLE_S = 2.0
_SETTLE_TIE_S = 5.0
_LAUNCHER_S = 3.0
"""Time for a launcher to end the job itself after a rank has failed."""


@dataclass(frozen=True)
class Limits:
    stall_notice_s: float
    stall_timeout_s: float | None


@dataclass(frozen=True)
class Ruling:
    evidence: Evidence
    stop: bool = False
    waiting: frozenset[int] = frozenset()
    """With `stop`: the ranks that are in a call."""


def is_proof(evidence: Evidence) -> bool:
    cycle, divergence = evidence.cycle, evidence.divergence
    return bool(
        evidence.conflict or evidence.abandoned or (divergence and divergence.proven) or (cycle and not cycle.doubt)
    )


class Judge:
    def __init__(self, attempt: Attempt, limits: Limits) -> None:
        self.attempt = attempt
        self.ruling = Ruling(Evidence())
        self.closed = False
        """The verdict stands; whatever the ranks do next follows from it."""
        self._limits = limits
        self._look_due_s = 0.0
        self._deep_due_s = 0.0
        self._deep_progress = -1
        self._news = 0
        self._proof_since_s: float | None = None
        self._failed_since_s: float | None = None

    @property
    def is_settling(self) -> bool:
        return self._proof_since_s is not None

    def tick(self, clock_s: float) -> bool:
        """Returns whether it looked."""
        if self.closed:
            return False
        members = self.attempt.members.values()
        news = sum(
            len(member.process.events)
            + len(member.destroyed)
            + member.process.dead_ns
            + (member.process.exit_code or 0)
            for member in members
        )
        urgent = news != self._news or self._proof_since_s is not None or self._is_suspect()
        quiet = any(clock_s - member.progress_s >= QUIET_S for member in members) and len(members) > 1
        open_case = self.ruling.evidence.stall or self.ruling.evidence.cycle or self._has_new_crossings()
        if not urgent and (clock_s < self._look_due_s or not (quiet or open_case or news)):
            return False
        self._news = news
        began = time.process_time()
        self.look(clock_s)
        pause = (time.process_time() - began) / _CPU_SHARE
        self._look_due_s = clock_s + min(max(pause, _LOOK_EVERY_S[0]), _LOOK_EVERY_S[1])
        return True

    def look(self, clock_s: float, final: bool = False) -> None:
        """`final`: the attempt is over, so there is nothing to wait for."""
        if self.closed:
            return
        scene, evidence = self._weigh(clock_s, final)
        earlier = self.ruling.evidence
        failures = {rank for rank, ending in evidence.failures() if ending.kind != "vanished"}
        failures |= {rank for rank, _ in evidence.failures() if final or is_needed(scene, {rank})}
        if is_proof(evidence):
            self._proof_since_s = clock_s if self._proof_since_s is None else self._proof_since_s
            if final or clock_s - self._proof_since_s >= _time_to_settle(scene, evidence):
                self.ruling, self.closed = Ruling(evidence, True, frozenset(current_waits(scene))), True
            return
        self._proof_since_s = None
        if (earlier.stall or earlier.cycle) and _waiters_gave_up(earlier, evidence):
            self.ruling, self.closed = Ruling(_fatal(earlier, evidence)), True
        elif failures:
            self._failed_since_s = clock_s if self._failed_since_s is None else self._failed_since_s
            overdue = clock_s - self._failed_since_s >= _LAUNCHER_S and is_needed(scene, failures)
            self.ruling, self.closed = Ruling(evidence, overdue, frozenset(current_waits(scene))), overdue
        elif self._has_timed_out(scene, evidence):
            self.ruling, self.closed = Ruling(_fatal(evidence, evidence), True, frozenset(current_waits(scene))), True
        elif not any(evidence.failures()):
            self.ruling, self.closed = Ruling(evidence), bool(evidence.stall and evidence.stall.fatal)

    def conclude(self, clock_s: float) -> None:
        """The attempt is over. A verdict that stands gains only the errors that followed from it."""
        if not self.closed:
            self.look(clock_s, final=True)
            evidence = self.ruling.evidence
            if evidence.stall or evidence.cycle:
                self.ruling = replace(self.ruling, evidence=_fatal(evidence, evidence))
        else:
            evidence = self.ruling.evidence
            ranks = dict(evidence.ranks)
            for rank, snapshot in self.attempt.scene(clock_s, {}, 0, final=True).ranks.items():
                if snapshot.ending and snapshot.ending.error and rank in ranks and not ranks[rank].ending:
                    ranks[rank] = replace(ranks[rank], ending=replace(snapshot.ending, knock_on=True))
            self.ruling = replace(self.ruling, evidence=replace(evidence, ranks=ranks))
        self.closed = True

    def interrupt(self, clock_s: float, number: int) -> Evidence:
        """The evidence at the moment when the job is told to end."""
        earlier = self.ruling.evidence
        if self.closed or any(ending.code != number for _, ending in earlier.failures()):
            return earlier
        # A scheduler or a terminal signals the ranks together with us, so some may be gone already.
        _, now = self._weigh(clock_s, final=False)
        if is_proof(now) and not (now.abandoned or (now.divergence and now.divergence.left)):
            return now
        standing = replace(earlier, stall=now.stall or earlier.stall, gaps=now.gaps)
        return replace(_fatal(standing, now), terminated_by=number)

    def _weigh(self, clock_s: float, final: bool) -> tuple[Scene, Evidence]:
        attempt, focus = self.attempt, self.attempt.focus()
        deep = self._wants_deep_look(clock_s)
        began = time.process_time()
        notice_s = min(self._limits.stall_notice_s, self._limits.stall_timeout_s or self._limits.stall_notice_s)
        scene = attempt.scene(clock_s, focus, _DEEP if deep else _SHALLOW, final)
        evidence = weigh(scene, notice_s, attempt.crossings())
        if deep and not is_proof(evidence):
            self._deep_due_s = clock_s + min((time.process_time() - began) / _CPU_SHARE, 60)
            self._deep_progress = self._progress()
        if evidence.divergence:
            # Look again, with the calls that led up to it.
            last = evidence.divergence.position
            focus = {channel: {*positions, *range(last - _HISTORY, last + 1)} for channel, positions in focus.items()}
            scene = attempt.scene(clock_s, focus, _SHALLOW, final)
            evidence = weigh(scene, notice_s, attempt.crossings())
        return scene, replace(evidence, gaps=attempt.gaps())

    def _wants_deep_look(self, clock_s: float) -> bool:
        """NCCL ranks can be a thousand calls past a cycle. Replaying that many is worth it once for each standstill."""
        on_nccl = [channel for channel in self.attempt.channels.values() if channel.id.backend == "nccl"]
        tangled = len(on_nccl) > 1 or any(member.transfers for one in on_nccl for member in one.members.values())
        quiet = sum(clock_s - member.progress_s >= 2 * QUIET_S for member in self.attempt.members.values())
        return tangled and quiet > 1 and clock_s >= self._deep_due_s and self._progress() != self._deep_progress

    def _progress(self) -> int:
        return sum(member.progress for member in self.attempt.members.values())

    def _is_suspect(self) -> bool:
        channels = self.attempt.channels.values()
        return not self.attempt.ambiguous and any(channel.suspects and not channel.is_shared() for channel in channels)

    def _has_new_crossings(self) -> bool:
        noted = any(channel.crossings for channel in self.attempt.channels.values())
        return noted and self.attempt.crossings() != self.ruling.evidence.crossings

    def _has_timed_out(self, scene: Scene, evidence: Evidence) -> bool:
        limit = self._limits.stall_timeout_s
        waits = evidence.stall.waits if evidence.stall else evidence.cycle.waits if evidence.cycle else ()
        if evidence.divergence:
            return limit is not None and any(scene.ranks[rank].quiet_s >= limit for rank in evidence.divergence.calls)
        return limit is not None and any(scene.ranks[wait.rank].quiet_s >= limit for wait in waits)


def _time_to_settle(scene: Scene, evidence: Evidence) -> float:
    """A proof is read twice, and waits a moment for the ranks that would show who is out of step."""
    awaited: set[int] = set()
    tie = False
    if evidence.divergence and evidence.divergence.calls[min(evidence.divergence.calls)].op not in ("send", "recv"):
        awaited, tie = set(evidence.divergence.unseen), not evidence.divergence.culprits
    elif evidence.conflict:
        awaited, tie = scene.ranks.keys() - evidence.conflict.members.keys(), not evidence.conflict.culprits
    if any(rank in scene.ranks and not scene.ranks[rank].ending for rank in awaited):
        return _SETTLE_TIE_S if tie else _SETTLE_S
    # A rank that destroys its groups in a `finally` block is about to raise for good.
    return 1.0 if any(state.caught and state.ending for state in evidence.ranks.values()) else 0.05


def _waiters_gave_up(earlier: Evidence, now: Evidence) -> bool:
    """A rank that was waiting has failed, as it does at torch's timeout, and none of the late ones had."""
    waits = earlier.stall.waits if earlier.stall else earlier.cycle.waits if earlier.cycle else ()
    waiters = {wait.rank for wait in waits}
    origins = list(now.failures())
    if any(rank not in waiters or ending.code == signal.SIGKILL for rank, ending in origins):
        return False
    return any((ending := now.rank(rank).ending) and ending.failed for rank in waiters)


def _fatal(waiting: Evidence, now: Evidence) -> Evidence:
    ranks = {
        rank: replace(state, ending=replace(state.ending, knock_on=True)) if state.ending else state
        for rank, state in now.ranks.items()
    }
    return replace(waiting, ranks=ranks, stall=waiting.stall and replace(waiting.stall, fatal=True))
