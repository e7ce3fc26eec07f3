"""Puts a wrapper in the place of a function so that nothing else can tell."""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def replace(owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
    """Wrap `owner.name` if this release of torch or Python has it."""
    original = getattr(owner, name, None)
    if original is None:
        return
    wrapper = functools.update_wrapper(wrap(original), original)
    if not isinstance(owner, type):
        # pickle finds a function again by these two names.
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    setattr(owner, name, wrapper)


def hide_frame(error: BaseException) -> None:
    """Called in a wrapper's handler before a bare `raise`: keeps the wrapper out of the traceback (Python 3.11+)."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next
