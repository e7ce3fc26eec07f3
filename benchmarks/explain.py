"""Times `rankdoctor explain` on a short log, a 500 MB log and 1,024 dumps, each beside a baseline.

usage: python benchmarks/explain.py [--ranks N] [--megabytes M] [--repeats K]
Needs ripgrep, and 1 GB free in the temporary folder. Exits 1 if a rank is wrong or a target is missed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from rankdoctor.diagnose.catalogue import known_messages
from rankdoctor.readers.logs.collect import with_structure

GENERATORS = Path(__file__).parents[1] / "tests/explain"
EXPLAIN = (sys.executable, "-m", "rankdoctor", "explain")
UNPICKLE = """
import gc, pathlib, pickle, sys
gc.disable()
for path in pathlib.Path(sys.argv[1]).iterdir():
    pickle.loads(path.read_bytes())
"""
MOST_MIB, MOST_SHORT_S, MOST_LOG_RATIO, MOST_DUMP_RATIO = 500, 0.4, 3.0, 1.5


@dataclass(frozen=True)
class Run:
    output: bytes
    cpu_s: float
    wall_s: float
    peak_mib: float


def measure(repeats: int, *command: object) -> Run:
    """The fastest of several runs. CPU time includes child processes; memory is that of the largest."""
    runs = []
    for _ in range(repeats):
        started = time.perf_counter()
        child = subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE)
        output = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
        runs.append(Run(output, usage.ru_utime + usage.ru_stime, time.perf_counter() - started, usage.ru_maxrss / 1024))
    return min(runs, key=lambda run: run.wall_s)


def generate(script: str, out: Path, options: str) -> None:
    subprocess.run([sys.executable, GENERATORS / script, out, *options.split()], check=True, stdout=subprocess.DEVNULL)


def compare(name: str, ours: Run, baseline: Run, culprit: int, limit: float) -> bool:
    right = json.loads(ours.output)["findings"][0]["ranks"] == [culprit]
    ratio = ours.cpu_s / baseline.cpu_s
    print(
        f"{name}: {ours.cpu_s:.2f} s CPU, {ratio:.2f} times the baseline's {baseline.cpu_s:.2f} s (limit {limit}); "
        f"{ours.wall_s:.2f} s elapsed; {ours.peak_mib:.0f} MiB; {'right' if right else 'WRONG'} rank"
    )
    return right and ratio <= limit and ours.peak_mib <= MOST_MIB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1024, help="a multiple of 4, at least 8")
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if not shutil.which("rg"):
        parser.error("ripgrep (rg) must be on PATH")
    culprit, repeats = options.ranks // 3, options.repeats
    layout = f"--ranks {options.ranks} --culprit {culprit}"
    with tempfile.TemporaryDirectory() as scratch:
        short, log, dumps, pieces = (Path(scratch, name) for name in ("short.log", "job.log", "dumps", "pieces"))
        generate("make_log.py", short, "--ranks 8 --megabytes 0.05 --fault oom")
        quick = measure(5 * repeats, *EXPLAIN, short)
        lines = short.read_bytes().count(b"\n")
        print(f"{lines} lines: {quick.wall_s:.2f} s elapsed (limit {MOST_SHORT_S})")
        met = [quick.wall_s <= MOST_SHORT_S]

        generate("make_log.py", log, f"{layout} --megabytes {options.megabytes} --fault oom")
        pieces.write_text("\n".join(message.text.replace("|", "\n") for message in with_structure(known_messages())))
        ours, baseline = measure(repeats, *EXPLAIN, "--json", log), measure(repeats, "rg", "-acFf", pieces, log)
        met.append(compare(f"{options.megabytes} MB log", ours, baseline, culprit, MOST_LOG_RATIO))
        log.unlink()

        generate("make_dumps.py", dumps, f"{layout} --entries 2000 --fault missing --groups 3d")
        ours, baseline = (
            measure(repeats, *EXPLAIN, "--json", dumps),
            measure(repeats, sys.executable, "-c", UNPICKLE, dumps),
        )
        met.append(compare(f"{options.ranks:,} dumps", ours, baseline, culprit, MOST_DUMP_RATIO))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
