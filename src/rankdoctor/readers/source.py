"""Reads the user's source files, to quote a line and to find the statements that decide whether it runs."""

import ast
import contextlib
import os
import re
import tokenize
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property

from rankdoctor.model.source import Block, Frame

_LARGEST_FILE_BYTES = 4 << 20
_RANK_NAME = re.compile(
    r"(^|_)(rank|procid|process_index)($|_)|^is_(local_|world_|global_)?(main|master|primary|leader|chief|process|zero)"
    r"|^(main|master)_process$",
    re.IGNORECASE,
)
_TRANSPARENT_CALLS = frozenset({"int", "bool", "len", "list", "range", "get", "getenv"})
_SETTINGS = frozenset({"__name__", "args", "cfg", "config", "ddp", "dist", "distributed", "world_size"})
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class SourceFile:
    """Read at once, because a file may be edited while its job runs; parsed only when asked."""

    def __init__(self, path: str) -> None:
        relative = os.path.relpath(path)
        self.name = path if relative.startswith("..") or path.startswith("<") else relative
        self._lines: list[str] = []
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_FILE_BYTES:
                with tokenize.open(path) as file:
                    self._lines = file.readlines()

    def frame(self, line: int, function: str) -> Frame:
        return Frame(self.name, line, function, self._code(line), tuple(self._blocks(line)))

    def has(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.search, self._lines))

    def _code(self, line: int) -> str:
        return self._lines[line - 1].strip() if 0 < line <= len(self._lines) else ""

    @cached_property
    def _tree(self) -> ast.Module:
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            return parse_quietly("".join(self._lines))
        return ast.Module([], [])

    @cached_property
    def _rank_variables(self) -> set[str]:
        """Names computed from the rank by plain arithmetic, such as `first = rank == 0`."""
        found: set[str] = set()
        assignments = [node for node in ast.walk(self._tree) if isinstance(node, ast.Assign)]
        for assignment in sorted(assignments, key=lambda node: node.lineno):
            for target, value in _pairs(assignment):
                if _reads_rank(value, found) and not _calls_something(value):
                    found.add(name_of(target))
        return found - {""}

    def _blocks(self, line: int) -> list[Block]:
        blocks: list[Block] = []
        body: Sequence[ast.stmt] = self._tree.body
        while holder := next((node for node in body if _spans([node], line)), None):
            blocks += self._jumps(
                [node for node in body if node.lineno < holder.lineno], ("continue", "break", "return")
            )
            body = next((arm for arm in arms_of(holder) if _spans(arm, line)), [])
            if isinstance(holder, _SCOPES) and body:
                blocks = []
            elif body or isinstance(holder, _LOOPS):
                blocks += self._entered(holder, body)
        return list(dict.fromkeys(blocks))

    def _entered(self, node: ast.stmt, arm: Sequence[ast.stmt]) -> Iterator[Block]:
        code = self._code(node.lineno)
        if isinstance(node, ast.If) and not _is_same_on_every_rank(node.test, self._rank_variables):
            by_rank = _reads_rank(node.test, self._rank_variables)
            yield Block("if" if arm is node.body else "else", node.lineno, code, by_rank)
        elif isinstance(node, _LOOPS) and (arm is node.body or not arm):
            yield Block("loop", node.lineno, code, last_line=node.end_lineno or 0)
            yield from self._jumps(node.body, ("break", "return"))
        elif isinstance(node, ast.With) and "suppress(" in code:
            yield Block("try", node.lineno, code, last_line=node.lineno)
        elif isinstance(node, ast.Try) and arm is node.body:
            for handler in node.handlers:
                if not isinstance(handler.body[-1], ast.Raise) and name_of(handler.type or node) != "KeyboardInterrupt":
                    yield Block("try", handler.lineno, self._code(handler.lineno), last_line=handler.end_lineno or 0)

    def _jumps(self, body: Sequence[ast.stmt], kinds: Sequence[str], test: ast.If | None = None) -> Iterator[Block]:
        """The jumps in `body` that can leave it, each with the test that leads to it."""
        for node in body:
            kind = type(node).__name__.lower()
            if kind in kinds:
                code = self._code(node.lineno)
                if test is not None and test.lineno != node.lineno:
                    code = f"{self._code(test.lineno)} {code}"
                by_rank = test is not None and _reads_rank(test.test, self._rank_variables)
                yield Block(kind, node.lineno, code, by_rank)  # type: ignore[arg-type]
            elif not isinstance(node, _SCOPES):
                keeps = test is not None and _reads_rank(test.test, self._rank_variables)
                inner = node if isinstance(node, ast.If) and not keeps else test
                for arm in arms_of(node):
                    yield from self._jumps(arm, ("return",) if isinstance(node, _LOOPS) else kinds, inner)


def parse_quietly(source: str) -> ast.Module:
    """The user's own warnings, such as for an invalid escape, are not ours to print."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def _spans(body: Sequence[ast.stmt], line: int) -> bool:
    return bool(body) and body[0].lineno <= line <= (body[-1].end_lineno or 0)


def arms_of(node: ast.stmt) -> list[list[ast.stmt]]:
    parts = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    return [*(getattr(node, name, []) for name in ("body", "orelse", "finalbody")), *(part.body for part in parts)]


def _pairs(assignment: ast.Assign) -> Iterator[tuple[ast.expr, ast.expr]]:
    for target in assignment.targets:
        if isinstance(target, ast.Tuple) and isinstance(assignment.value, ast.Tuple):
            yield from zip(target.elts, assignment.value.elts, strict=False)
        else:
            yield target, assignment.value


def name_of(node: ast.AST) -> str:
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) and node.value.isidentifier() else ""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _reads_rank(expression: ast.expr, variables: set[str]) -> bool:
    return any(name in variables or _RANK_NAME.search(name) for name in map(name_of, ast.walk(expression)))


def _is_same_on_every_rank(test: ast.expr, variables: set[str]) -> bool:
    """A test of settings alone, such as `args.distributed` or `dist.is_initialized()`, cannot part the ranks."""
    names = [node.id for node in ast.walk(test) if isinstance(node, ast.Name)]
    return _SETTINGS.issuperset(names) and bool(names) and not _reads_rank(test, variables)


def _calls_something(expression: ast.expr) -> bool:
    names = [name_of(node.func) for node in ast.walk(expression) if isinstance(node, ast.Call)]
    return any(name not in _TRANSPARENT_CALLS and not _RANK_NAME.search(name) for name in names)
