"""Runs every cause on the evidence and puts the root cause first."""

from collections.abc import Sequence
from dataclasses import replace

from rankdoctor.diagnose.catalogue import catalogue
from rankdoctor.model.evidence import Evidence
from rankdoctor.model.report import MOST_LOCATIONS, Finding, Status

_SEVERITIES = ("error", "warning", "note")
_CONFIDENCES = ("certain", "likely", "possible")
_COLLECT_MORE = "NCCL_DEBUG=WARN TORCH_SHOW_CPP_STACKTRACES=1 rankdoctor run --report-dir report ..."


def diagnose(evidence: Evidence) -> tuple[Finding, ...]:
    findings = [finding for cause in catalogue().values() for finding in cause.detect(evidence)]
    findings = [_completed(finding, evidence) for finding in sorted(findings, key=_order)]
    echoes = sum(
        1 for state in evidence.ranks.values() if state.ending and state.ending.knock_on and state.ending.error
    )
    if findings and echoes:
        findings[0] = replace(findings[0], knock_on_errors=echoes)
    return tuple(findings)


def next_steps(status: Status, findings: Sequence[Finding]) -> tuple[str, ...]:
    """Commands that would settle what is still open; none when nothing is."""
    if status == "ok" or (findings and findings[0].confidence == "certain"):
        return ()
    steps = [step for found in findings[:3] if found.severity != "note" for step in catalogue()[found.cause].next_steps]
    return tuple(dict.fromkeys(steps)) or (_COLLECT_MORE,)


def _order(finding: Finding) -> tuple[int, int, int]:
    precedence = catalogue()[finding.cause].precedence
    return _SEVERITIES.index(finding.severity), _CONFIDENCES.index(finding.confidence), precedence


def _completed(finding: Finding, evidence: Evidence) -> Finding:
    hosts = finding.hosts or tuple(sorted({evidence.rank(rank).host for rank in finding.ranks} - {""}))
    return replace(finding, hosts=hosts, locations=finding.locations[:MOST_LOCATIONS])
