"""Names a call stack with one number, the same on every rank, and tells the watcher once what it stands for."""

import sys
import zlib
from collections.abc import Iterator
from types import CodeType, FrameType

from ..wire.frames import RawFrame, summarise
from .recorder import recorder

_MOST_PATHS = 20_000

site_of_path: dict[tuple[int, ...], int] = {}
_frames_of_site: dict[int, list[RawFrame]] = {}
_kept_alive: dict[int, CodeType] = {}
"""Paths hold the addresses of code objects, which must not be reused."""


def site_of(start: FrameType | None, outer: int = 0) -> int:
    """The site of a frame. `outer` supplies the callers for autograd's threads, whose stacks lack the user's frames."""
    steps = [outer]
    frame = start
    while frame is not None:
        steps.append(id(frame.f_code) + frame.f_lasti)
        frame = frame.f_back
    path = tuple(steps)
    return site_of_path.get(path) or define_site(path, start, outer)


def here() -> int:
    return site_of(sys._getframe(1))


def walk(frame: FrameType | None) -> Iterator[RawFrame]:
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name
        frame = frame.f_back


def define_site(path: tuple[int, ...], start: FrameType | None, outer: int) -> int:
    if len(site_of_path) >= _MOST_PATHS:
        return 0
    summary = summarise([*walk(start), *_frames_of_site.get(outer, ())])
    text = repr(summary).encode(errors="replace")
    site = zlib.crc32(text) << 32 | zlib.adler32(text)
    if site not in _frames_of_site:
        _frames_of_site[site] = summary["frames"]
        recorder.emit("site", site=site, **summary)
    while start is not None:
        _kept_alive[id(start.f_code)] = start.f_code
        start = start.f_back
    site_of_path[path] = site
    return site
