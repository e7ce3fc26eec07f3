"""Puts a wrapper in the place of a function so that nothing else can tell."""

import functools
import os
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType
from typing import Any, cast

Function = Callable[..., Any]

renamed_code: list[CodeType] = []


def replace(owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
    """Wrap `owner.name` if this release of torch or Python has it."""
    original = getattr(owner, name, None)
    if original is None:
        return
    wrapper: Any = functools.update_wrapper(wrap(original), original)
    if not isinstance(owner, type):
        if owner in (sys, os) and isinstance(original, BuiltinFunctionType):
            wrapper = functools.update_wrapper(_Builtin(wrapper), original)
        # pickle finds a function again by these two names.
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    setattr(owner, name, wrapper)


class _Builtin:
    """Like a built-in function, and unlike one in Python, it does not become a method when a class holds it."""

    __slots__ = ("__call__", "__dict__", "__weakref__")

    def __init__(self, call: Function) -> None:
        self.__call__ = call

    def __reduce__(self) -> str:
        return str(vars(self)["__qualname__"])

    def __repr__(self) -> str:
        return repr(vars(self)["__wrapped__"])


def named(name: str, function: Any) -> Function:
    """Give a wrapper's frames the name of the method that it wraps.

    That is how pybind11 tells that a virtual method is being called from its own override, which it would call again.
    """
    function.__code__ = function.__code__.replace(co_name=name)
    renamed_code.append(function.__code__)
    return cast(Function, function)


def hide_frame(error: BaseException) -> None:
    """Called in a wrapper's handler before a bare `raise`: keeps the wrapper out of the traceback (Python 3.11+)."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next
