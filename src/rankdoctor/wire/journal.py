"""The journal holds the rare events of every process of a job, one JSON object a line."""

import contextlib
import json
import mmap
import os
from collections.abc import Iterator
from typing import Any

Event = dict[str, Any]

FREED_AT_ONCE = 16 << 20
"""Bytes. What has been read is given back to the file system in pieces of this size."""


def append(path: str, event: Event) -> None:
    """Opened for each event: a descriptor kept open could be closed by the script and reused for one of its files."""
    line = f"\n{json.dumps(event)}\n".encode()
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
    try:
        if os.write(descriptor, line) != len(line):
            raise OSError("the disk is full")
    finally:
        os.close(descriptor)


class Tail:
    """Creates a journal and follows it."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._partial = b""
        self._freed = 0

    def read(self) -> Iterator[Event]:
        """The events appended since the last call. A torn line is skipped."""
        while chunk := os.read(self._descriptor, 1 << 16):
            *lines, self._partial = (self._partial + chunk).split(b"\n")
            for line in filter(None, lines):
                try:
                    event = json.loads(line)
                except ValueError:
                    continue
                if isinstance(event, dict):
                    yield event
        while os.lseek(self._descriptor, 0, os.SEEK_CUR) - self._freed >= FREED_AT_ONCE:
            # A hole leaves every offset as it was, so the writers need not know. Not every file system makes them.
            with contextlib.suppress(OSError), mmap.mmap(self._descriptor, FREED_AT_ONCE, offset=self._freed) as piece:
                piece.madvise(mmap.MADV_REMOVE)
            self._freed += FREED_AT_ONCE

    def close(self) -> None:
        os.close(self._descriptor)
