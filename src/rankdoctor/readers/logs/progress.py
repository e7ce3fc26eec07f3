"""Recognises signs of life: logged steps and progress bars."""

import re
from collections.abc import Iterator

from rankdoctor.model.logs import WENT_ON, Bar
from rankdoctor.model.report import Quote

_STEP = re.compile(
    rb"(?:[Ss]tep|[Ii]ter(?:ation)?|[Bb]atch|[Uu]pdate|\bit)s?['\"]?[ =:#\[]{1,8}(\d+)"
    rb"|(\d+)/\d+ \[[\d:]+<[^\]]*loss|[Ee]poch['\"]?[ =:#\[]{1,4}(\d[\d.]*)"
)
_MEASURE = re.compile(rb"loss|Loss|nll| lr|accuracy|ppl|/s\b|s/it|elapsed|reward")
_LINE = re.compile(rb"[^\r\n]+")
_TROUBLE = re.compile(rb"rror|WARN|out of memory|File \"")
_BAR = re.compile(
    r"(?P<label>[^|\]]*?) *\d+%\|[^|]*\| *(?P<done>\d+)/(?P<total>\d+) \[(?P<clock>[\d:]{4,9})(?:<[^\]]*\]?)?"
)
_LONGEST_LINE = 400


def _steps(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The offset and the counters of each line that has a counter, a measurement and no error."""
    for found in _LINE.finditer(data):
        line = found[0][-_LONGEST_LINE:]
        if _MEASURE.search(line) and not _TROUBLE.search(line) and (counters := _STEP.findall(line)):
            yield found.start(), b" ".join(map(b"".join, counters))


def first_step(data: bytes) -> int | None:
    """The offset of the first line that logs a step."""
    return next((offset for offset, _ in _steps(data)), None)


def steps_in(data: bytes) -> int:
    """How many different steps are logged, counted up to `WENT_ON`."""
    steps: set[bytes] = set()
    for _, step in _steps(data):
        steps.add(step)
        if len(steps) == WENT_ON:
            break
    return len(steps)


def bars_in(data: bytes, name: str, first_line: int, rank: int | None) -> Iterator[Bar]:
    """Every drawing of a tqdm bar."""
    if b"%|" not in data:
        return
    for number, line in enumerate(data.decode(errors="replace").split("\n"), first_line):
        for drawing in line.split("\r") if "%|" in line else ():
            for found in _BAR.finditer(drawing[:_LONGEST_LINE]):
                seconds = sum(int(part or 0) * 60**power for power, part in enumerate(found["clock"].split(":")[::-1]))
                quote = Quote(name, number, found[0].strip())
                yield Bar(found["label"].strip(" :"), int(found["done"]), int(found["total"]), seconds, quote, rank)
