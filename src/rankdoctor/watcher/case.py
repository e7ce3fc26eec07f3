"""One attempt on this machine, from its first rank to its outcome."""

from collections.abc import Callable
from dataclasses import replace

from rankdoctor.model.evidence import Evidence
from rankdoctor.watcher.attempt import Attempt
from rankdoctor.watcher.judge import Judge, Limits
from rankdoctor.watcher.outcome import Outcome, as_ended_by_launcher, outcome_of
from rankdoctor.watcher.process import Process

AddOutput = Callable[[Evidence, dict[int, Process]], Evidence]


class Case:
    def __init__(self, attempt: Attempt, limits: Limits) -> None:
        self.attempt = attempt
        self.judge = Judge(attempt, limits)
        self.outcome = Outcome()
        """As last shown to the user."""
        self.stopped = False
        self.at_signal: Evidence | None = None

    @property
    def processes(self) -> dict[int, Process]:
        return {rank: member.process for rank, member in self.attempt.members.items()}

    def tick(self, clock_s: float, add_output: AddOutput) -> Outcome | None:
        """None if the judge did not look."""
        if not self.judge.tick(clock_s):
            return None
        ruling = self.judge.ruling
        evidence = add_output(ruling.evidence, self.processes) if any(ruling.evidence.failures()) else ruling.evidence
        return outcome_of(evidence, ruling.stop, tuple(ruling.waiting))

    def conclude(self, clock_s: float, exit_code: int | None, add_output: AddOutput) -> Outcome:
        """`exit_code` is the command's, or None if it goes on to another attempt."""
        if self.at_signal is not None:
            return outcome_of(self.at_signal) if exit_code != 0 or self.judge.closed else Outcome()
        if exit_code == 0 and self.attempt.alive and not self.stopped:
            self.judge.look(clock_s)  # the command has left its ranks running in the background
        else:
            self.judge.conclude(clock_s)
        evidence = self.judge.ruling.evidence
        if exit_code == 0 and not self.stopped:
            ranks = {
                rank: one for rank, one in evidence.ranks.items() if not one.ending or one.ending.kind != "vanished"
            }
            cycle = None if evidence.cycle and evidence.cycle.doubt else evidence.cycle
            return outcome_of(replace(evidence, ranks=ranks, stall=None, cycle=cycle))
        return outcome_of(add_output(as_ended_by_launcher(evidence) if exit_code else evidence, self.processes))
