"""Truth for every imagined rank in every scenario, as the bits of one integer.

The job is imagined as two nodes of four ranks. A test that cannot be evaluated, such as `step % 10 == 0`, is taken to
come out alike on all ranks, and is true in a fixed pseudo-random half of the scenarios. `and`, `or` and `not` are then
bit operations, and differently written tests with the same meaning give the same mask.
"""

import functools
import hashlib
from collections.abc import Iterable

WORLD = 8
PER_NODE = 4
RANKS = range(WORLD)
SCENARIOS = 1024

EVERY_SCENARIO = (1 << SCENARIOS) - 1
ALL = (1 << SCENARIOS * WORLD) - 1
_BUT_LAST = ALL >> SCENARIOS
_OF_RANK = [EVERY_SCENARIO << rank * SCENARIOS for rank in RANKS]


def on_ranks(ranks: Iterable[int]) -> int:
    return sum(_OF_RANK[rank] for rank in ranks)


FIRST = on_ranks([0])
FIRST_OF_NODE = on_ranks(RANKS[::PER_NODE])


@functools.lru_cache(maxsize=4096)
def unknown(text: str) -> int:
    """The mask of a test that is known only by its text."""
    return int.from_bytes(hashlib.shake_128(text.encode(errors="replace")).digest(SCENARIOS // 8) * WORLD, "little")


def some_rank(text: str) -> int:
    """The mask of a test that holds on one rank, without our knowing which."""
    choice = unknown(text)
    return choice & _OF_RANK[0] | ~choice & _OF_RANK[1]


def parts_ranks(mask: int) -> bool:
    return mask != ALL and mask >> SCENARIOS != mask & _BUT_LAST


def scenarios_of(mask: int, rank: int) -> int:
    return mask >> rank * SCENARIOS & EVERY_SCENARIO


def holds(mask: int, rank: int, scenario: int) -> bool:
    return mask == ALL or bool(mask >> rank * SCENARIOS + scenario & 1)


def on_any_rank(mask: int) -> int:
    """Widen a mask to every rank, in the scenarios where it holds for one."""
    scenarios = functools.reduce(int.__or__, (scenarios_of(mask, rank) for rank in RANKS))
    return sum(scenarios << rank * SCENARIOS for rank in RANKS)
