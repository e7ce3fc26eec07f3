"""Expands shell words as far as the script itself allows. What only the running job knows stays as a hole."""

import re
from dataclasses import dataclass, field

from tree_sitter import Node

RESERVED = re.compile("[\ue000-\ue002]")
"""Private-use characters, with which holes and breaks are marked inside a word."""
_HOLE = re.compile("\ue000(\\d+)\ue001")
_ESCAPE_IN_QUOTES = re.compile(r'\\([$`"\\])|\\\n')
_ESCAPE = re.compile(r"\\\n|\\(.)")
_ARITHMETIC = re.compile(r"\$\(\(\s*\$?\{?(\w+)\}?\s*([*+-])\s*\$?\{?(\w+)\}?\s*\)\)")
_LONGEST_VALUE = 20_000
_BREAK = "\ue002"
"""Where a word falls apart."""


@dataclass(frozen=True)
class Hole:
    source: str
    """The name of a variable from outside, or the text of an expansion."""
    line: int
    on_task: bool
    """Expanded by a shell that srun started, not by the batch script's."""
    inputs: tuple["Hole", ...] = ()
    unexported_at: int = 0
    """The line on which an outer shell sets this variable, without passing it on."""

    def mentions(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.source)) or any(hole.mentions(pattern) for hole in self.inputs)


@dataclass
class Scope:
    variables: dict[str, str] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    """Where each variable was last set."""
    exported: set[str] = field(default_factory=set)
    holes: list[Hole] = field(default_factory=list)
    unexported: dict[str, int] = field(default_factory=dict)
    """The variables that an outer shell has and this one lacks, with the lines that set them."""
    on_task: bool = False
    line: int = 0
    """Set inside a quoted script, whose own line numbers mean nothing to the user."""

    def line_of(self, node: Node) -> int:
        return self.line or node.start_point[0] + 1

    def hole(self, source: str, line: int, inputs: tuple[Hole, ...] = (), unexported_at: int = 0) -> str:
        self.holes.append(Hole(source, line, self.on_task, inputs, unexported_at))
        return f"\ue000{len(self.holes) - 1}\ue001"

    def holes_in(self, text: str) -> tuple[Hole, ...]:
        return tuple(self.holes[int(index)] for index in _HOLE.findall(text))


def is_known(text: str) -> bool:
    return "\ue000" not in text


def is_hole(text: str) -> bool:
    return bool(_HOLE.fullmatch(text))


def number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,9}", text) else None


def source_of(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def words_of(nodes: list[Node], scope: Scope) -> list[str]:
    text, end = "", -1
    for node in nodes:
        text += ("" if node.start_byte == end else _BREAK) + _expanded(node, scope, quoted=False)
        end = node.end_byte
    return [word for word in text.split(_BREAK) if word]


def value_of(node: Node, scope: Scope) -> str:
    """The right side of an assignment, which is never split, unless it is an array."""
    if node.type == "array":
        return _BREAK.join(words_of([child for child in node.named_children if child.type != "comment"], scope))
    return _expanded(node, scope, quoted=True)[:_LONGEST_VALUE]


def joined(one: str, other: str, as_array: bool) -> str:
    return f"{one}{_BREAK * as_array}{other}"[:_LONGEST_VALUE]


def _expanded(node: Node, scope: Scope, quoted: bool) -> str:
    text = source_of(node)
    if node.type == "raw_string":
        return text[1:-1]
    if node.type in ("string", "heredoc_body"):
        return _in_quotes(node, scope)
    if node.type in ("concatenation", "command_name"):
        return "".join(_expanded(child, scope, quoted) for child in node.children)
    if node.type.endswith(("expansion", "substitution")):
        value = _substituted(node, text.strip(), scope)
        return value if quoted else re.sub(r"\s+", _BREAK, value)
    return _ESCAPE.sub(lambda match: match[1] or "", text)


def _in_quotes(node: Node, scope: Scope) -> str:
    raw, parts = node.text or b"", []
    start, end = (1, len(raw) - 1) if node.type == "string" else (0, len(raw))
    for child in node.named_children:
        if child.type.endswith(("expansion", "substitution")):
            # The parser counts the blanks before an expansion as part of it.
            text = child.text or b""
            first = child.start_byte - node.start_byte + max(0, len(text) - len(text.lstrip(b" \t\n\\")))
            parts += [_unescaped(raw[start:first]), _substituted(child, source_of(child).lstrip(" \t\n\\"), scope)]
            start = child.end_byte - node.start_byte
    return "".join([*parts, _unescaped(raw[start:end])])


def _unescaped(raw: bytes) -> str:
    return _ESCAPE_IN_QUOTES.sub(lambda match: match[1] or "", raw.decode(errors="replace"))


def _substituted(node: Node, text: str, scope: Scope) -> str:
    line = scope.line_of(node)
    if match := re.fullmatch(r"\$(\w+)|\$\{(\w+)(?:\[[@*]\])?\}|\$\{(SLURM_\w+):?-[^}]*\}|\$\{(\w+):?\?[^}]*\}", text):
        name = match[match.lastindex or 1]
        if name in scope.variables:
            return scope.variables[name]
        return scope.hole(name, line, unexported_at=scope.unexported.get(name, 0))
    if (match := re.fullmatch(r"\$\{(\w+):?[-=].*\}", text)) and scope.variables.get(match[1]):
        return scope.variables[match[1]]
    if match := _ARITHMETIC.fullmatch(text):
        left, right = (number(scope.variables.get(side, side)) for side in (match[1], match[3]))
        if left is not None and right is not None:
            return str({"*": left * right, "+": left + right, "-": left - right}[match[2]])
    used = "".join(scope.variables.get(name, "") for name in re.findall(r"\$\{?(\w+)", text))
    return scope.hole(text, line, tuple(dict.fromkeys(scope.holes_in(used)))[:2])
