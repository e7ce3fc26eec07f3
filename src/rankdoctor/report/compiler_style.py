"""Findings as `file:line: severity: message`, which editors and CI systems turn into links."""

from collections.abc import Iterator

from rankdoctor.model.report import Report
from rankdoctor.model.text import printable


def compiler_lines(report: Report) -> Iterator[str]:
    for finding in report.findings:
        first, *rest = finding.locations
        hedge = "" if finding.confidence == "certain" else f", {finding.confidence}"
        yield printable(f"{first.file}:{first.line}: {finding.severity}: {finding.summary} [{finding.cause}{hedge}]")
        yield printable(f"    {first.code}")
        for place in rest:
            yield printable(f"  {place.file}:{place.line}: {place.code}{f'  <- {place.note}' if place.note else ''}")
        yield printable(f"  help: {finding.fix}")
    yield from map(printable, report.gaps)
