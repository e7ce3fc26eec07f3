"""Repeats one of PyTorch's tests with the guard and without it, to tell an unsteady test from a fault of ours.

It fails if the guarded runs fail more often than chance would explain, or if rankdoctor speaks in one that passes.
"""

import argparse
import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from compare import run_pair
from suites import Suite

_SIGNIFICANT = 0.05


def chance_of_as_many(plain, guarded, runs):
    """Fisher's exact test, one-sided: that the guarded side gets this many of the failures, if it makes no odds."""
    failures = plain + guarded
    ways = sum(math.comb(runs, ours) * math.comb(runs, failures - ours) for ours in range(guarded, failures + 1))
    return ways / math.comb(2 * runs, failures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the logs")
    parser.add_argument("file", type=Path, help="in test/distributed of PyTorch's source")
    parser.add_argument("test", help="as Class.test_name")
    parser.add_argument("--times", type=int, default=300, help="for each pair")
    parser.add_argument("--pairs", type=int, default=1, help="of a plain and a guarded run, side by side")
    parser.add_argument("--deadline", type=float, default=86400, help="seconds for all")
    arguments = parser.parse_args()
    suite = Suite("repeated", arguments.file.resolve(), only=(arguments.test,), times=arguments.times)
    folder, deadline = arguments.folder.resolve(), time.monotonic() + arguments.deadline
    with ThreadPoolExecutor(arguments.pairs) as pool:
        found = pool.map(lambda number: run_pair(suite, folder / str(number), deadline), range(arguments.pairs))
        pairs = [pair for listed in found for pair in listed.values()]
    if not any(plain.outcome == "passed" for plain, _ in pairs) or not any(guarded.ranks for _, guarded in pairs):
        sys.exit(f"{arguments.test} never passed, or the guard saw none of its ranks; the logs are in {folder}")
    if unfinished := arguments.times * arguments.pairs - len(pairs):
        print(f"{unfinished} runs are left out, since one side had not finished them by the deadline")
    plain, guarded = (sum(pair[side].outcome != "passed" for pair in pairs) for side in (0, 1))
    alarms = sum(one.outcome == "passed" and bool(one.alarms) for _, one in pairs)
    chance = chance_of_as_many(plain, guarded, len(pairs))
    print(f"of {len(pairs)} runs each, {plain} failed without the guard and {guarded} with it (p = {chance:.2f})")
    print(f"rankdoctor spoke in {alarms} that passed")
    return chance < _SIGNIFICANT or alarms > 0


if __name__ == "__main__":
    sys.exit(main())
