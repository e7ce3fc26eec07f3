"""Carries the watcher's messages to and from the job's store, in a process that has torch."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def alongside(arguments: Any) -> Iterator[None]:
    """Wraps torchrun's own run, whose parsed flags are `arguments`."""
    yield
