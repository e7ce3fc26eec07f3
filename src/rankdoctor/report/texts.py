"""Visits every piece of free text in a report, whatever fields reports have or will gain."""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, Literal, TypeVar, get_origin

PYTHON = "python"
"""Stands for the name of a `code` field whose file is Python. Other `code` is from a batch script or a config."""
LITERAL = re.compile(r"""(?P<quote>'{3}|"{3}|['"])(?P<inside>(?:\\.?|(?!(?P=quote))[^\\])*)(?:(?P=quote)|\Z)|#.*""")
"""A string, which may be cut off, or a comment in a line of Python."""

_T = TypeVar("_T")


def rewritten(value: _T, change: Callable[[str, str], str]) -> _T:
    """`change` gets the name of a field and one text in it. Keys, cause ids and fixed choices stay as they are."""

    def visit(field: str, item: Any, file: str) -> Any:
        if isinstance(item, str):
            return change(PYTHON if field == "code" and file.endswith((".py", "<string>", "<stdin>")) else field, item)
        if isinstance(item, tuple) and item and not isinstance(item[0], int):
            return tuple([visit(field, one, file) for one in item])
        if isinstance(item, Mapping):
            return {key: visit(field, one, file) for key, one in item.items()}
        if is_dataclass(item) and not isinstance(item, type):
            free = [one.name for one in fields(item) if one.name != "cause" and get_origin(one.type) is not Literal]
            file = item.file if hasattr(item, "file") else file
            return replace(item, **{name: visit(name, getattr(item, name), file) for name in free})
        return item

    result: _T = visit("", value, "")
    return result


def texts_in(value: object) -> list[tuple[str, str]]:
    """Each distinct text with the name of its field, in order."""
    found: dict[tuple[str, str], str] = {}
    rewritten(value, lambda field, text: found.setdefault((field, text), text))
    return list(found)


def without_literals(code: str) -> str:
    """A line of Python with spaces in place of its strings and its comment."""
    return LITERAL.sub(lambda found: " " * len(found[0]), code)
