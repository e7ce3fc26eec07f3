"""What the terminal, the page and the forum summary all say of a report."""

import shlex
from collections.abc import Mapping, Sequence

from rankdoctor.model.report import Finding, Quote, Report
from rankdoctor.model.text import printable

UNDECIDED = "not enough evidence to name a cause"


def is_undecided(report: Report) -> bool:
    """Its findings are only candidates."""
    return report.status == "undecided" and bool(report.findings) and report.findings[0].confidence == "possible"


def headline(report: Report) -> str:
    if not report.findings:
        return {"ok": "nothing wrong was found", "running": "nothing wrong so far"}.get(report.status, UNDECIDED)
    return f"{UNDECIDED}: {report.findings[0].summary}" if is_undecided(report) else report.findings[0].summary


def label(finding: Finding) -> str:
    """`error[cuda-oom] (likely)`."""
    return f"{finding.severity}[{finding.cause}]{'' if finding.confidence == 'certain' else f' ({finding.confidence})'}"


def paste_lines(settings: Mapping[str, str], unset: Sequence[str]) -> list[str]:
    exports = [f"export {shlex.quote(f'{name}={value}')}" for name, value in settings.items()]
    return [printable(line) for line in (*exports, *(f"unset {shlex.quote(name)}" for name in unset))]


def source_of(quote: Quote) -> str:
    return quote.source if quote.line is None else f"{quote.source}:{quote.line}"
