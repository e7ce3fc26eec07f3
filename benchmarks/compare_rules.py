"""The rules by which compare.py judges what each tool printed. docs/comparison.md states them in words."""

import ast
import json
import re
from dataclasses import dataclass
from pathlib import Path

JOB = Path(__file__).with_name("compare_job.py")
RANKS = 3
CULPRITS = {
    "extra_barrier": 2,
    "skipped_call": 1,
    "other_size": 2,
    "other_reduction": 1,
    "one_step_more": 2,
    "exception": 1,
    "early_exit": 2,
    "stuck": 1,
}

_ERROR = re.compile(r"Traceback \(most|Watchdog caught|terminate called|failed \(exitcode")
_PLACE = re.compile(re.escape(JOB.name) + r'(?:", line |:)(\d+)')


@dataclass(frozen=True)
class Score:
    rank: str = "no"
    """`yes`, `no`, or `wrong` if it singled out only other ranks."""
    line: bool = False
    seconds: float | None = None
    """From the fault to the tool's first word of it."""


def lines_at_fault(fault, source):
    function = next(node for node in ast.parse(source).body if getattr(node, "name", "") == fault)
    lines = source.splitlines()
    return {at for at in range(function.lineno, function.end_lineno + 1) if lines[at - 1].endswith("# at fault")}


def _numbers(text):
    return {int(number) for number in re.findall(r"\d+", text)}


def _score(run, readings, lines, seconds):
    """A tool gets credit if any one reading sets the rank at fault apart, by listing it or by listing the rest."""
    culprit = {run["culprit"]}
    named = any(ranks in (culprit, set(range(RANKS)) - culprit) for ranks in readings)
    rank = "yes" if named else "wrong" if any(len(ranks) == 1 for ranks in readings) else "no"
    return Score(rank, not lines.isdisjoint(run["lines"]), seconds)


def _first(run, pattern):
    return next(
        (at - run["struck"] for at, line in run["output"] if at >= run["struck"] and pattern.search(line)), None
    )


def of_torchrun(run):
    """With or without DETAIL."""
    text = "".join(line for _, line in run["output"])
    pairs = re.findall(r"Rank (\d+) is running collective.*? but Rank (\d+) is running", text)
    readings = [
        _numbers(" ".join(re.findall(r"Root Cause.*?rank +: (\d+)", text, re.DOTALL))),
        _numbers(" ".join(re.findall(r"Ranks? ([\d, ]+) failed to pass monitoredBarrier", text))),
        _numbers(" ".join(re.findall(r"\[rank(\d+)\]:.*Watchdog caught collective operation timeout", text))),
        set.intersection(*(_numbers(" ".join(pair)) for pair in pairs)) if pairs else set(),
    ]
    return _score(run, readings, _numbers(" ".join(_PLACE.findall(text))), _first(run, _ERROR))


def of_torchfrtrace(run):
    analysis = run.get("analysis")
    if not analysis or not re.search(
        r"Not all ranks joining|has errors|mismatch in the|cannot decide", analysis["text"]
    ):
        return Score()
    text = analysis["text"]
    listed = re.findall(r"missing ranks: (.*)|error msg: (.*)|missed FR dumps from ranks \((.*?)\)", text)
    readings = [
        _numbers(missing + absent + " ".join(re.findall(r"Culprit rank (\d+)", errors)))
        for missing, errors, absent in listed
    ]
    seconds = analysis["dumped"] - run["struck"] + analysis["seconds"]
    return _score(run, readings, _numbers(" ".join(_PLACE.findall(text))), seconds)


def of_rankdoctor(run):
    """Only its first finding counts, and none of torch's own output."""
    finding = next((one for one in run["report"]["findings"] if one["severity"] != "note"), None)
    if finding is None:
        return Score()
    ranks = set(finding["ranks"])
    rank = "yes" if ranks == {run["culprit"]} else "wrong" if ranks else "no"
    lines = {place["line"] for place in finding["locations"] if place["file"].endswith(JOB.name)}
    return Score(rank, not lines.isdisjoint(run["lines"]), _first(run, re.compile("^rankdoctor: ")))


TOOLS = {
    "torchrun": ("plain", of_torchrun),
    "DETAIL": ("detail", of_torchrun),
    "torchfrtrace": ("plain", of_torchfrtrace),
    "rankdoctor": ("guarded", of_rankdoctor),
}
"""Each tool's kind of run, and its rule."""


def score(folder, fault, tool):
    """None if the job was not run, or failed before it got to its fault."""
    kind, rule = TOOLS[tool]
    path = folder / f"{fault}.{kind}" / "run.json"
    run = json.loads(path.read_text()) if path.exists() else None
    return rule(run) if run and run["struck"] else None
