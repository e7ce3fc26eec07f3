"""Recognises signs of life: logged steps and progress bars."""

import re
from collections.abc import Iterator

from rankdoctor.model.logs import WENT_ON, Bar
from rankdoctor.model.report import Quote

AHEAD_BYTES = 1 << 19
"""Enough for a few steps of a thousand ranks that each log every step."""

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


def _step_in(line: bytes) -> bytes:
    """The counters of a line that has a counter, a measurement and no error."""
    line = line[-_LONGEST_LINE:]
    if not _MEASURE.search(line) or _TROUBLE.search(line):
        return b""
    return b" ".join(map(b"".join, _STEP.findall(line)))


def first_step(data: bytes) -> int | None:
    """The offset of the first line that logs a step."""
    return next((line.start() for line in _LINE.finditer(data) if _step_in(line[0])), None)


class StepsAhead:
    """Counts the different steps logged soon after each of a rising series of offsets, reading each line once."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._read_to = 0
        self._last_seen: dict[bytes, int] = {}

    def after(self, offset: int) -> int:
        """Up to `WENT_ON`."""
        self._last_seen = {step: at for step, at in self._last_seen.items() if at >= offset}
        self._read_to = max(self._read_to, offset)
        while len(self._last_seen) < WENT_ON and self._read_to < offset + AHEAD_BYTES:
            line = _LINE.search(self._data, self._read_to)
            self._read_to = line.end() if line else offset + AHEAD_BYTES
            if line and (step := _step_in(line[0])):
                self._last_seen[step] = line.start()
        return len(self._last_seen)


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
