"""Runs seeded random multi-group programs with real processes under `rankdoctor watch`, and counts the verdicts.

Every other program is legal; the rest have one fault on one rank. With TEST_BACKEND=nccl the ranks share one GPU.
Exits 1 if a legal program is disturbed, a fault is missed or another rank is named.
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from live.launching import Job, watched
from match.programs import FAULTS, generate

GOOD = ("untouched", "right", "unnamed", "warned")


def run(folder, seed, most_ranks):
    fault = FAULTS[seed // 2 % len(FAULTS)] if seed % 2 else None
    program = generate(seed, fault, most_ranks)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "program.json").write_text(json.dumps({"seed": seed, **asdict(program)}))
    job = Job(folder, watched("generated.program", program.size, *["--stall-timeout", "20"] * bool(fault)))
    try:
        code = job.wait()
    except subprocess.TimeoutExpired:
        code = None
    finally:
        job.end()
    findings = [finding for finding in job.report["findings"] if finding["severity"] != "note"]
    if fault is None:
        verdict = "untouched" if code == 0 and not findings and "result" in job.stdout else "disturbed"
    elif findings and findings[0]["ranks"] not in ([], [program.culprit]):
        verdict = "wrong"
    elif not code or not findings or findings[0]["cause"] in ("rank-stuck", "slow-rank"):
        verdict = "missed"
    elif findings[0]["severity"] == "warning":
        verdict = "warned"
    else:
        verdict = "right" if findings[0]["ranks"] else "unnamed"
    said = f"{findings[0]['cause']}: {findings[0]['summary']}" if findings else ""
    print(seed, fault or "legal", verdict, said, flush=True)
    return fault or "legal", verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps each program, its output and its report")
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--step", type=int, default=1, help="between seeds; odd ones have a fault")
    parser.add_argument("--most-ranks", type=int, default=5)
    parser.add_argument("--side-by-side", type=int, default=1)
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.count * arguments.step, arguments.step)
    with ThreadPoolExecutor(arguments.side_by_side) as pool:
        counts = Counter(pool.map(lambda seed: run(arguments.folder / str(seed), seed, arguments.most_ranks), seeds))
    for kind in ("legal", *FAULTS):
        print(f"{kind:10}", ", ".join(f"{count} {verdict}" for (of, verdict), count in counts.items() if of == kind))
    return int(any(verdict not in GOOD for _, verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
