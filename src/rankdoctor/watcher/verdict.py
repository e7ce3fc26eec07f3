"""Combines the findings of a job's attempts, past and present, into its report."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rankdoctor.diagnose.findings import diagnose, next_steps
from rankdoctor.model.evidence import Evidence
from rankdoctor.model.report import Finding, Report, Status
from rankdoctor.model.text import shorten

_MOST_NOTES = 20


def findings_of(evidence: Evidence) -> tuple[Finding, ...]:
    anything = (
        evidence.divergence
        or evidence.crossings
        or evidence.conflict
        or evidence.cycle
        or evidence.abandoned
        or evidence.stall
        or evidence.terminated_by
        or any(evidence.failures())
    )
    return diagnose(evidence) if anything else ()


def unexplained_errors(evidence: Evidence) -> list[str]:
    """For a job that failed with no finding: the errors that were seen, all of which point elsewhere."""
    errors = [
        (rank, state.ending.error) for rank, state in evidence.ranks.items() if state.ending and state.ending.error
    ]
    return [f"rank {rank} lost a peer that was not seen: {shorten(error.headline, 200)}" for rank, error in errors[:1]]


class Verdict:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._notes: deque[Finding] = deque(maxlen=_MOST_NOTES)

    def remember(self, finding: Finding, outcome: str) -> Finding:
        """Keep a finding that no longer holds, as a note."""
        note = replace(finding, severity="note", summary=f"{outcome}: {finding.summary}")
        self._notes.appendleft(note)
        return note

    def report(self, findings: Sequence[Finding], gaps: Sequence[str], stalled: bool, exit_code: int | None) -> Report:
        """`exit_code` is None while the job runs."""
        ordered = sorted(findings, key=lambda finding: finding.severity != "error")
        status: Status
        if any(finding.severity == "error" for finding in findings) or exit_code:
            status = "failed"
        elif exit_code == 0:
            status = "ok"
        else:
            status = "stalled" if stalled else "running"
        steps = next_steps(status, ordered)
        return Report(status, (*ordered, *self._notes), steps, tuple(dict.fromkeys(gaps)), self._environment)
