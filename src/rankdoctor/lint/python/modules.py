"""A parsed file, and the way from an import to another file of the same project."""

from __future__ import annotations

import ast
import os
import re
import tokenize
from collections.abc import Iterator, Sequence
from functools import cached_property

from rankdoctor.lint.python.names import CLUES
from rankdoctor.lint.python.values import Class, Function, Imported, Value
from rankdoctor.lint.text import Text, Unreadable
from rankdoctor.readers.source import arms_of, parse_quietly

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_INSTALLED = ("site-packages", "dist-packages")
_MOST_FOLDERS_UP = 2
_STORE = re.compile(r"self\.(\w+)(?=(?:, *[\w.]+)*(?::[^=\n]+)? *=(?!=))")


class Module:
    def __init__(self, path: str, name: str) -> None:
        self.path = path
        try:
            with tokenize.open(path) as file:
                self.text = Text(name, file.read())
            self.tree = parse_quietly(self.text.content)
        except SyntaxError as error:
            raise Unreadable(f"is not valid Python: {error.msg}", error.lineno) from error
        except ValueError as error:
            raise Unreadable(f"is not Python source in UTF-8: {error}") from error
        except (RecursionError, MemoryError) as error:
            raise Unreadable("is nested too deeply for Python's parser") from error
        self.traces: dict[object, object] = {}
        """The program's memory for this file, which is freed with it."""
        self._storing: dict[ast.ClassDef, dict[str, list[ast.FunctionDef | ast.AsyncFunctionDef]]] = {}
        self.variables: dict[str, Value] | None = None
        """The globals, once the top level is being followed."""

    @cached_property
    def definitions(self) -> dict[str, Value]:
        """What the top level defines or imports; None for what it assigns. Of alternatives, the first counts."""
        found: dict[str, Value] = {}
        for node in statements_in(self.tree.body):
            if isinstance(node, FUNCTIONS):
                if not any("overload" in ast.dump(decorator) for decorator in node.decorator_list):
                    found.setdefault(node.name, Function(self, node))
            elif isinstance(node, ast.ClassDef):
                found.setdefault(node.name, Class(self, node))
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for name, value in self.imports(node):
                    found.setdefault(name, value)
            else:
                for target in _targets(node):
                    if isinstance(target, ast.Name):
                        found.setdefault(target.id, None)
        return found

    def imports(self, node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Imported]]:
        """A star import is listed under `*` and its line."""
        for alias in node.names:
            if isinstance(node, ast.Import):
                top = alias.name.partition(".")[0]
                yield alias.asname or top, Imported(alias.name if alias.asname else top)
                continue
            folder = os.path.normpath(os.path.join(self.path, *[".."] * node.level)) if node.level else ""
            if alias.name == "*":
                yield f"*{node.lineno}", Imported(node.module or "", folder)
            else:
                yield alias.asname or alias.name, Imported(f"{node.module or ''}.{alias.name}".lstrip("."), folder)

    def storing(self, owner: ast.ClassDef) -> dict[str, list[ast.FunctionDef | ast.AsyncFunctionDef]]:
        """For each attribute of `self`, the methods with clues that assign it."""
        if owner not in self._storing:
            found = self._storing[owner] = {}
            for node in owner.body if self.has_clues() else ():
                if isinstance(node, FUNCTIONS) and self.has_clues(node):
                    for name in set(_STORE.findall(self.source_of(node))):
                        found.setdefault(name, []).append(node)
        return self._storing[owner]

    def has_clues(self, node: ast.stmt | None = None) -> bool:
        return _has_clues(self.source_of(node)) if node else self._has_clues

    @cached_property
    def _has_clues(self) -> bool:
        return _has_clues(self.text.content)

    def source_of(self, node: ast.stmt) -> str:
        first = min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])
        return "\n".join(self.text.lines[first - 1 : node.end_lineno])

    @cached_property
    def roots(self) -> tuple[str, ...]:
        """Where an absolute import may start: beside the script, above its package, and the working directory."""
        folder = top = os.path.dirname(self.path)
        while os.path.isfile(os.path.join(top, "__init__.py")) and top != os.path.dirname(top):
            top = os.path.dirname(top)
        if os.path.basename(top) in _INSTALLED:
            return (top,)
        above = [os.path.normpath(os.path.join(top, *[".."] * up)) for up in range(_MOST_FOLDERS_UP + 1)]
        return tuple(dict.fromkeys([folder, *above, os.getcwd(), os.path.abspath("src")]))


def _targets(node: ast.stmt) -> Iterator[ast.expr]:
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            parts = target.elts if isinstance(target, ast.Tuple) else [target]
            yield from (part for part in parts if isinstance(part, ast.Name | ast.Attribute))


def _has_clues(source: str) -> bool:
    lowered = source.lower()
    return any(clue in lowered for clue in CLUES)


def statements_in(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Those of one scope, however deep in its branches and loops."""
    for node in body:
        yield node
        if isinstance(node, ast.If | ast.Try | ast.With | ast.For | ast.While):
            for arm in arms_of(node):
                yield from statements_in(arm)


def stored_in(node: ast.stmt) -> set[str]:
    """The names and attributes that a compound statement assigns."""
    targets = [target for inner in statements_in([node]) for target in _targets(inner)]
    return {target.id if isinstance(target, ast.Name) else ast.unparse(target) for target in targets}
