"""What following a function yields: the calls that matter, each with the ranks that make it."""

from dataclasses import dataclass
from typing import Literal

from rankdoctor.lint.python.values import Value
from rankdoctor.lint.text import Text


@dataclass(frozen=True)
class Site:
    text: Text
    line: int
    scope: int
    """The line on which the enclosing function starts."""


@dataclass(frozen=True)
class Guard:
    """A statement that parts the ranks."""

    site: Site
    kind: Literal["test", "decorator", "first", "return", "break", "continue", "exit"]
    keeps_out: int
    sure: bool = True
    """False for a test such as `rank < n`, which may hold on every rank."""


@dataclass(frozen=True, eq=False)
class Event:
    op: str
    """A collective's; or `select` for choosing a GPU, or `maybe` for a call that we cannot see into."""
    name: str
    """As the user wrote it."""
    mask: int
    path: tuple[Site, ...]
    """The calls that lead to it, outermost first, and then itself."""
    guards: tuple[Guard, ...] = ()
    on_world: bool = True
    subject: str = ""
    """The text of what is sent."""
    root: tuple[object, ...] | None = None
    """For each rank."""
    reduction: str = ""
    only_if: str = ""
    condition: Site | None = None
    """A test of settings that it depends on, in its own function or one that leads there."""
    in_loop: bool = False
    repeats: bool = False
    """It is in a loop that only some ranks enter."""
    needs_device: bool = False
    nccl: bool = False


@dataclass(frozen=True)
class Trace:
    events: tuple[Event, ...] = ()
    result: Value = None
    fields: tuple[tuple[str, Value], ...] = ()
    """What a method stored on `self`."""
    exits: tuple[Guard, ...] = ()
    failed: int = 0
    """Where some ranks raise. The job then ends with their traceback, so these scenarios are left out."""
    closed: int = 0
    """Where the default group is gone at the end, or is not made of all ranks."""
    is_whole: bool = True
