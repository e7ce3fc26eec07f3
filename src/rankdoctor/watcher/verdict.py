"""Combines the findings of a job's attempts, past and present, into its report."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rankdoctor.diagnose.findings import next_steps
from rankdoctor.model.report import Finding, Report, Status

_MOST_NOTES = 20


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
        # Most causes advise running under the guard, which this job already does.
        steps = tuple(step for step in next_steps(status, ordered) if not step.startswith("rankdoctor run"))
        if ordered and not steps and status != "ok" and ordered[0].confidence != "certain":
            steps = (f"rankdoctor causes {ordered[0].cause}",)
        return Report(status, (*ordered, *self._notes), steps, tuple(dict.fromkeys(gaps)), self._environment)
