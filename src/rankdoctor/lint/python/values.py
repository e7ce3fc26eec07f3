"""What is known about an expression. `None` means nothing is, and the value is taken to be alike on all ranks."""

from __future__ import annotations

import ast
import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from rankdoctor.lint.python import masks

if TYPE_CHECKING:
    from rankdoctor.lint.python.modules import Module


@dataclass(frozen=True)
class Each:
    """A plain value for each rank."""

    values: tuple[Any, ...]
    guessed: bool = False
    """Only a name says so: a parameter called `rank` may hold the local rank."""
    is_size: bool = False
    """A count of ranks, which in the real job is any number above one."""

    @property
    def varies(self) -> bool:
        return self.values.count(self.values[0]) != masks.WORLD


@dataclass(frozen=True)
class Truth:
    """Only where it is true, and perhaps where it is None."""

    true: int
    none: int | None = None


@dataclass(frozen=True)
class FromRank:
    """Computed from the rank and from something unknown."""


@dataclass(frozen=True)
class Alike:
    """Unknown, but the same on all ranks whatever its name says, as after a broadcast."""


ALIKE = Alike()

Kind = Literal[
    "ddp", "fsdp", "fsdp2", "engine", "output", "module", "accelerator", "fabric", "strategy", "trainer", "metric",
    "zero", "world", "solo", "unsynced", "joined", "first", "local_first", "plain",
]  # fmt: skip


@dataclass(frozen=True)
class Thing:
    """An object of a library. `plain` is one that is known to call no collective, whatever its name.

    `zero` is a ZeroRedundancyOptimizer over all ranks, and `solo` a group with one member.
    """

    kind: Kind
    buffers: bool | None = None
    """Whether a model has buffers for DDP to broadcast."""
    unwrapped: bool = False
    """Taken out of its wrapper."""
    sharded: bool = False
    """An Accelerator or Trainer that was given FSDP or DeepSpeed."""


@dataclass(frozen=True)
class Imported:
    dotted: str
    folder: str = ""
    """Where a relative import starts."""


@dataclass(frozen=True)
class Several:
    items: tuple[Value, ...]


@dataclass(frozen=True)
class Class:
    module: Module
    node: ast.ClassDef


@dataclass(frozen=True)
class Instance:
    of: Class
    fields: tuple[tuple[str, Value], ...] = ()


@dataclass(frozen=True)
class Function:
    module: Module
    node: ast.FunctionDef | ast.AsyncFunctionDef
    owner: Class | None = None
    bound_to: Instance | None = None
    closure: Mapping[str, Value] = field(default_factory=dict, compare=False)


Value: TypeAlias = Each | Truth | FromRank | Alike | Thing | Imported | Several | Class | Instance | Function | None


_TRUE, _FALSE, _NONE = Truth(masks.ALL, 0), Truth(0, 0), Truth(0, masks.ALL)


@functools.lru_cache(maxsize=4096, typed=True)
def constant(value: Hashable) -> Each:
    return Each((value,) * masks.WORLD)


def constant_in(value: Value, default: Any = ...) -> Any:
    return value.values[0] if isinstance(value, Each) and not value.varies else default


def varies(value: Value) -> bool:
    if isinstance(value, Each):
        return value.varies
    if isinstance(value, Truth):
        return masks.parts_ranks(value.true) or masks.parts_ranks(value.none or 0)
    return isinstance(value, FromRank)


def lasts(value: Value) -> bool:
    """Whether it can be relied on from another function, which may run at any time. A flag or a count cannot."""
    return varies(value) or (value is not None and not isinstance(value, Each | Truth | Alike | Several))


def kind_of(value: Value) -> str:
    return value.kind if isinstance(value, Thing) else ""


def known_truth(value: Value) -> Truth | None:
    if isinstance(value, Each):
        if not value.varies:
            return _TRUE if value.values[0] else _NONE if value.values[0] is None else _FALSE
        true = masks.on_ranks(rank for rank in masks.RANKS if value.values[rank])
        return Truth(true, masks.on_ranks(rank for rank in masks.RANKS if value.values[rank] is None))
    if isinstance(value, Thing | Instance | Function | Class):
        return _TRUE
    return value if isinstance(value, Truth) else None


def merged(where: int, one: Value, other: Value, text: str) -> Value:
    """`one` where the mask holds and `other` elsewhere. `text` tells this value from other unknown ones."""
    if one is other or one == other:
        return one
    by_rank = masks.parts_ranks(where)
    if isinstance(one, Several) and isinstance(other, Several) and len(one.items) == len(other.items):
        pairs = enumerate(zip(one.items, other.items, strict=True))
        return Several(tuple(merged(where, a, b, f"{text}[{index}]") for index, (a, b) in pairs))
    if "world" in (kind_of(one), kind_of(other)) or (by_rank and (one is ALIKE or other is ALIKE)):
        return None
    for value, wrapped in ((one, other), (other, one)):
        if isinstance(value, Thing) and value.unwrapped and isinstance(wrapped, Thing):
            return value  # as in `model.module if hasattr(model, "module") else model`
    # Of a distributed and a single-process way to get a value, the first is the one to follow.
    for value in (one, other):
        if isinstance(value, Thing | Instance) and not (by_rank and any(isinstance(v, Each) for v in (one, other))):
            is_bare = kind_of(one) == "module" or isinstance(one, Instance)
            return other if is_bare and isinstance(other, Thing) else value
        if not by_rank and lasts(value) and not isinstance(value, Truth):
            return value
    if not any(isinstance(value, Each | Truth) for value in (one, other)):
        return None
    if any(isinstance(value, Each) and value.is_size for value in (one, other)) and not by_rank:
        return one if isinstance(one, Each) and one.is_size else other
    first, second = (known_truth(value) or Truth(masks.unknown(text), 0 if by_rank else None) for value in (one, other))
    true = where & first.true | ~where & second.true
    if first.none is None or second.none is None:
        return Truth(true) if masks.parts_ranks(true) else None
    return Truth(true, where & first.none | ~where & second.none)
