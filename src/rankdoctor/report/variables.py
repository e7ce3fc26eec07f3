"""Keeps the values of environment variables out of reports, but for those that configure a distributed job.

A report quotes logs, exceptions and source, any of which can hold a whole environment. Every renderer passes the
report through here, so that the rule holds for each cause without its help.
"""

import re
from collections.abc import Callable
from typing import TypeVar

from rankdoctor.model.variables import NO_SECRET, SECRET_ENDING, SECRET_NAME, is_allowed, is_secret
from rankdoctor.report.texts import PYTHON, rewritten, without_literals

HIDDEN = "<hidden>"

_CAPITALS = r"[A-Z_][A-Z0-9_]{2,}"
_VARIABLE = rf"{_CAPITALS}|(?:https?|ftp|all|no)_proxy"
_NAME = rf"(?P<name>{_VARIABLE})"
_SECRET = rf"(?P<secret>\w{{0,60}}?{SECRET_ENDING})"
"""A name in any case, which counts only if `is_secret` agrees."""
_LONG_SECRET = rf"(?=[A-Za-z0-9]+_)(?!{NO_SECRET}\b)(?P<secret>\w{{0,60}}?(?:{SECRET_ENDING}|_KEY))"
"""With an underscore, so that it is no word of a sentence."""
_EITHER = rf"(?:{_NAME}|{_SECRET})"
_QUOTED = r"""b?(?:\\?"(?:[^"\\]|\\.)*"?|\\'[^']*'?|'(?:[^'\\]|\\.)*'?)"""
_SHELL_WORD = rf"""(?:{_QUOTED}|[^\s"'`])(?:[^\s"'`]*[^\s"'`.,;)\]])?"""
_ASSIGNMENTS = (
    rf"(?<![\w$<-]){_NAME}=(?!=)(?P<value>{_SHELL_WORD})",
    rf"\b(?=[A-Z0-9_]*(?:{SECRET_NAME}))(?P<name>[A-Z0-9]+_[A-Z0-9_]+)(?:: +| += +)"
    rf"(?P<value>{_QUOTED}|[\w+/=-]{{8,200}}(?!\S))",
)
"""Outside the strings of a line of Python, these set a constant or pass an argument."""
_ANYWHERE = (
    # One argument of a command, or one entry of a list, whose value may have spaces.
    rf"""(?<=[\[( ])(?P<quote>['"]){_EITHER}=(?P<value>(?:(?!(?P=quote)).)+)""",
    rf"\b(?:export|declare -x|--env|--export) (?P<name>[A-Za-z_]\w*)=(?P<value>{_SHELL_WORD})",
    rf"""['"]{_EITHER}\\?['"]: ?(?P<value>{_QUOTED})""",
    rf"""\b(?:environ(?:\[|\.(?:setdefault|get|pop)\()|(?:put|get)env\()['"](?P<name>\w+)['"]"""
    rf"(?:\] ?=|,(?: ?default=)?|\) or) ?[rf]?(?P<value>{_QUOTED})",
    r"\b(?P<name>[A-Z]\w*) set by environment to (?P<value>\S*[^\s.])",
    r"\b(?P<name>environ)\(\{(?P<value>.+)",
)
_SECRET_ASSIGNMENT = rf"(?<![\w$<-]){_SECRET}=(?!=)(?P<value>[(\[][^)\]]*[)\]]?|{_SHELL_WORD})"
_PAIR = rf"""(?<![\w\])])[(\[]b?['"]{_EITHER}\\?['"], ?(?P<value>{_QUOTED})(?=[)\]]|$)"""
_LINE_OF_ENV = rf"^{_NAME}=(?P<value>.+)"
"""`env` prints a value without quotes, whatever it holds."""
_JOINED_LINES = (
    rf"(?<!\S)(?:{_NAME}|(?<!, ){_LONG_SECRET})="
    rf"""(?P<value>(?![=\s'"$<]|(?:None|True|False)\b|[\d.]+,? [a-z(])"""
    rf"(?:(?! (?:{_VARIABLE}|\w{{0,60}}?{SECRET_ENDING})=).)+)"
)
"""Where the lines of a message have become one, only the next name shows where a value ends. A number ends itself."""
_COMMAND = re.compile(r"""^\++ |\bline \d+: +\d+ |\bCommand ['"]""")
"""In a command, a space ends a value."""
_UP_TO_A_LABEL = rf"(?P<value>(?!{HIDDEN})(?:(?![,;]? (?:{_CAPITALS}|\w{{1,60}}?{SECRET_ENDING}): ).)+)"
_LABEL = rf"(?<![\w.-])(?!\w*(?:ERROR|STATUS|FAIL|FATAL|WARN)|INFO:|DEBUG:){_NAME}: "
_LABELLED_SECRET = rf"(?<![\w.-]){_LONG_SECRET}: {_UP_TO_A_LABEL}"
_MAY_ASSIGN = re.compile(r"""=|environ|(?:put|get)env|['"][:,]|_[A-Za-z0-9]*:""")
_NO_VALUE = re.compile(r"""["']?(?:\$\{?\w+\}?|\$\(.*|<[^>]*>?)["']?|None|True|False""")
"""A reference to another variable, a command, a blank to fill in, or a switch of Python's."""
_T = TypeVar("_T")


def without_variables(value: _T) -> _T:
    """A report, or a part of one, with `NAME=value` and its other spellings turned into `NAME=<hidden>`."""
    return rewritten(value, _without_values)


def _without_values(field: str, text: str) -> str:
    if not _MAY_ASSIGN.search(text):
        return text
    for pattern in _ANYWHERE:
        text = _hidden(pattern, text)
    if field == PYTHON:
        return _in_python(text)
    if field == "code":
        for pattern in (*_ASSIGNMENTS, _SECRET_ASSIGNMENT):
            text = _hidden(pattern, text, unless=_is_keyword_argument)
        return text
    return _in_message(_hidden(_LINE_OF_ENV, text) if field == "text" else text)


def _in_python(code: str) -> str:
    def is_source(found: re.Match[str]) -> bool:
        is_secret_string = is_secret(found["name"]) and found["value"].startswith(("'", '"'))
        return bare[found.start()] != " " and not is_secret_string

    for pattern in _ASSIGNMENTS:
        bare = without_literals(code)
        code = _hidden(pattern, code, unless=is_source)
    return _hidden(_PAIR, code, unless=lambda found: not is_secret(found["name"] or found["secret"]))


def _in_message(text: str) -> str:
    # One `NAME: words` is more often an error code and its meaning than a variable.
    labels = re.findall(_LABEL, text)
    if len(labels) > 1 and any("_" in label and not is_allowed(label) for label in labels):
        text = _hidden(_LABEL + _UP_TO_A_LABEL, text)
    if not _COMMAND.search(text):
        text = _hidden(_JOINED_LINES, text)
    for pattern in (_LABELLED_SECRET, _PAIR, *_ASSIGNMENTS, _SECRET_ASSIGNMENT):
        text = _hidden(pattern, text)
    return text


def _is_keyword_argument(found: re.Match[str]) -> bool:
    return found.string.endswith(("(", ", "), 0, found.start())


def _hidden(pattern: str, text: str, unless: Callable[[re.Match[str]], bool] = lambda _: False) -> str:
    def hide(found: re.Match[str]) -> str:
        secret = found.groupdict().get("secret")
        is_public = not is_secret(secret) if secret else is_allowed(found["name"])
        stays = is_public or _NO_VALUE.fullmatch(found["value"]) or unless(found)
        return text[found.start() : found.start("value")] + (_each_of(found["value"]) if stays else HIDDEN)

    return re.sub(pattern, hide, text)


def _each_of(run: str) -> str:
    """What seemed to be one value may run on into the next variable, as in `RANK=0,TOKEN=x`."""

    def hide(found: re.Match[str]) -> str:
        return found[0] if is_allowed(found["name"]) else f"{found['name']}={HIDDEN}"

    return re.sub(rf"(?<=[,;&\s]){_NAME}=[^,;&\s<][^,;&\s]*", hide, run)
