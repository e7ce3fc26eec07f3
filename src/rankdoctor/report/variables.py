"""Keeps the values of environment variables out of reports, but for those that configure a distributed job.

A report quotes logs, exceptions and source, any of which can hold a whole environment. Every renderer passes the
report through here, so that the rule holds for each cause without its help.
"""

import re
from typing import TypeVar

from rankdoctor.model.variables import SECRET_NAME, is_allowed
from rankdoctor.report.texts import rewritten

HIDDEN = "<hidden>"

_NAME = r"(?P<name>[A-Z_][A-Z0-9_]{2,}|(?:https?|ftp|all|no)_proxy)"
_QUOTED = r"""\\?"(?:[^"\\]|\\.)*"?|\\?'[^']*'?"""
_SHELL_VALUE = rf"""(?P<value>(?:{_QUOTED}|[^\s"'`])(?:[^\s"'`]*[^\s"'`.,;)\]])?)"""
_ASSIGNMENTS = (
    # One argument of a command, or one entry of a list, whose value may have spaces.
    rf"""(?<=[\[( ])(?P<quote>['"]){_NAME}=(?P<value>(?:(?!(?P=quote)).)+)""",
    rf"(?<![\w$<-]){_NAME}=(?!=){_SHELL_VALUE}",
    rf"\b(?:export|declare -x|--env|--export) (?P<name>[A-Za-z_]\w*)={_SHELL_VALUE}",
    rf"""['"]{_NAME}\\?['"]: ?(?P<value>{_QUOTED})""",
    rf"""\b(?:environ(?:\[|\.setdefault\()|putenv\()['"](?P<name>\w+)['"](?:\] ?=|,) ?(?P<value>{_QUOTED})""",
    r"\b(?P<name>[A-Z]\w*) set by environment to (?P<value>\S*[^\s.])",
    rf"\b(?=[A-Z0-9_]*(?:{SECRET_NAME}))(?P<name>[A-Z0-9]+_[A-Z0-9_]+)(?:: +| += +)"
    rf"(?P<value>{_QUOTED}|[\w+/=-]{{8,}}(?!\S))",
    r"\b(?P<name>environ)\(\{(?P<value>.+)",
)
_LINE_OF_ENV = rf"^{_NAME}=(?P<value>.+)"
"""`env` prints a value without quotes, whatever it holds."""
_MAY_ASSIGN = re.compile(r"=|environ|putenv|[A-Z0-9_y]\\?['\"]?:")
_NO_VALUE = re.compile(r"""["']?(?:\$\{?\w+\}?|\$\(.*|<[^>]*>?)["']?""")
"""A reference to another variable, a command, or a blank to fill in."""
_T = TypeVar("_T")


def without_variables(value: _T) -> _T:
    """A report, or a part of one, with `NAME=value` and its other spellings turned into `NAME=<hidden>`."""
    return rewritten(value, _without_values)


def _without_values(field: str, text: str) -> str:
    def hide(found: re.Match[str]) -> str:
        before = found.string[max(0, found.start() - 2) : found.start()]
        is_keyword_argument = field == "code" and before.endswith(("(", ", ")) and found[0].startswith(found["name"])
        if is_allowed(found["name"]) or _NO_VALUE.fullmatch(found["value"]) or is_keyword_argument:
            # What seemed to be its value may run on into the next variable, as in `RANK=0,TOKEN=x`.
            return found.string[found.start() : found.start("value")] + _each_of(found["value"])
        return found.string[found.start() : found.start("value")] + HIDDEN

    if not _MAY_ASSIGN.search(text):
        return text
    for pattern in (*_ASSIGNMENTS, _LINE_OF_ENV) if field == "text" else _ASSIGNMENTS:
        text = re.sub(pattern, hide, text)
    return text


def _each_of(run: str) -> str:
    def hide(found: re.Match[str]) -> str:
        return found[0] if is_allowed(found["name"]) else f"{found['name']}={HIDDEN}"

    return re.sub(rf"(?<=[,;&\s]){_NAME}=[^,;&\s<][^,;&\s]*", hide, run)
