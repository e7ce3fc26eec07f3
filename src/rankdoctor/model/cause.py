"""A cause: its id, its detector and its manual page."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rankdoctor.model.evidence import Evidence
from rankdoctor.model.report import Finding


@dataclass(frozen=True)
class Cause:
    id: str
    title: str
    detect: Callable[[Evidence], Iterator[Finding]]
    """A pure function: no printing, clock, files or environment."""
    what: str
    confirm: str
    workaround: str
    """The quick way round, with its cost."""
    cure: str
    next_steps: tuple[str, ...]
    """Commands that would settle a finding that is not certain."""
    precedence: int = 50
    """Among equally sure findings, the lower number is nearer the origin."""
