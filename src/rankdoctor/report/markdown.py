"""The report as a post for a forum. Whatever comes from the job stands in a fenced block, where it stays text."""

import re
import textwrap
from collections.abc import Iterable, Iterator

from rankdoctor.model.explanation import Explanation
from rankdoctor.model.picture import Picture
from rankdoctor.model.report import Finding, Report
from rankdoctor.model.text import count_of, name_ranks, printable
from rankdoctor.report.page import ranks
from rankdoctor.report.wording import headline, is_undecided, label, paste_lines, source_of

_WIDTH = 100
_MOST_LINES = 24
_FOOTNOTE = "*Host names, addresses, folders, user names and secrets were replaced by rankdoctor.*"


def to_markdown(report: Report) -> str:
    """Of a report that has been redacted."""
    sections = [_block(title, list(lines)) for title, lines in _sections(report)]
    return "\n\n".join([f"### rankdoctor: {report.status}", *filter(None, sections), _FOOTNOTE]) + "\n"


def _sections(report: Report) -> Iterator[tuple[str, Iterable[str]]]:
    undecided = is_undecided(report)
    named = [f"{label(first)}: " for first in report.findings[:1] if not undecided]
    yield "Verdict", _wrapped("".join(named) + headline(report))
    for first in report.findings[:1]:
        yield "Where", _places(first)
        yield "Evidence", [f"{source_of(quote)}: {quote.text}" for quote in first.evidence]
        if not undecided:
            yield "Suggested fix", _cure(first)
    if undecided:
        yield "Possible causes", [f"{one.cause}: {one.fix}" for one in report.findings]
    else:
        yield "Also found", [f"{label(one)}: {one.summary}" for one in report.findings[1:]]
    differences = report.differences if isinstance(report, Explanation) else ()
    yield "Failing run versus working run", [f"{one.what}: {one.failing} versus {one.working}" for one in differences]
    yield "The ranks", _ranks(report.picture) if report.picture else ()
    items = sorted(report.inspection.items if report.inspection else (), key=lambda item: item.result != "failed")
    yield "Checked", [f"{item.name}: {item.result}; {item.detail}" for item in items]
    yield "Not seen", report.gaps
    yield "To run next", report.next_steps


def _cure(finding: Finding) -> Iterator[str]:
    yield from _wrapped(finding.fix)
    yield from paste_lines(finding.settings, finding.unset)


def _places(finding: Finding) -> Iterator[str]:
    for place in finding.locations:
        parts = (name_ranks(place.ranks) if place.ranks else "", f"{place.file}:{place.line}", place.code)
        yield "  ".join(filter(None, parts)) + (f"  <- {place.note}" if place.note else "")
    if finding.hosts:
        more = len(finding.hosts) - 4
        yield f"on {', '.join(finding.hosts[:4])}" + (f" and {count_of(more, 'other host')}" if more > 0 else "")


def _ranks(picture: Picture) -> Iterator[str]:
    for group in picture.stacks:
        where = "".join(f" ({frame.file}:{frame.line})" for frame in group.frames[:1])
        yield f"{ranks.name(group.ranks)}: {group.state}{where}"


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(printable(text), _WIDTH, break_long_words=False, break_on_hyphens=False)


def _block(title: str, lines: list[str]) -> str:
    if not lines:
        return ""
    hidden = [f"and {len(lines) - _MOST_LINES:,} more lines"] * (len(lines) > _MOST_LINES)
    text = "\n".join(map(printable, [*lines[:_MOST_LINES], *hidden]))
    # Some forums end a block at any line that starts with three backticks, however long its fence was.
    text = re.sub(r"(?m)^(?= *(?:```|~~~))", "| ", text)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"**{title}**\n\n{fence}text\n{text}\n{fence}"
