"""Observes a SLURM job on all its nodes at once, in an extra step that shares the job's resources."""

import base64
import contextlib
import os
import re
import subprocess
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from rankdoctor.attach.observation import Observation
from rankdoctor.model.errors import BadInput
from rankdoctor.model.text import count_of, shorten

_MARK = "rankdoctor-attach"
_LINE_BYTES = 512
"""srun keeps the lines of its tasks apart only if they are short."""
_SQUEUE_TIMEOUT_S = 30
_START_TIMEOUT_S = 60
_MOST_NODE_BYTES = 64 << 20
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")


def to_lines(observations: Sequence[Observation]) -> Iterator[str]:
    packed = base64.b64encode(zlib.compress(msgspec.json.encode(observations))).decode()
    return (f"{_MARK} {packed[start : start + _LINE_BYTES]}" for start in range(0, len(packed), _LINE_BYTES))


def from_lines(output: str) -> dict[int, list[Observation]]:
    """By task. What prologs print is passed over, and so is a task whose answer is cut short."""
    parts = defaultdict(list)
    for task, part in re.findall(rf"^ *(\d{{1,9}}): {_MARK} (\S+)\s*?$", output, re.MULTILINE):
        parts[int(task)].append(part)
    answers = {}
    for task, packed in parts.items():
        with contextlib.suppress(ValueError, zlib.error):
            content = zlib.decompressobj().decompress(base64.b64decode("".join(packed)), _MOST_NODE_BYTES)
            answers[task] = msgspec.json.decode(content, type=list[Observation])
    return answers


def observe_allocation(name: str, seconds: float) -> tuple[list[list[Observation]], list[str]]:
    """The distributed jobs in an allocation or one of its steps, each as its nodes saw it, and the gaps."""
    if not (parts := re.fullmatch(r"([0-9]{1,10}(?:[_+][0-9]{1,10})?)(?:\.([0-9]{1,10}))?", name)):
        raise BadInput(f"--slurm-job takes an id such as 1234, 1234_5 or 1234.0, not {shorten(name, 40)!r}")
    number, nodes = _running_job(parts[1])
    step = [f"--jobid={number}", "--overlap", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    step += ["--cpus-per-task=1", "--cpu-bind=none", "--mpi=none", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL"]
    node = [sys.executable, "-m", "rankdoctor.attach.node", number, str(seconds), parts[2] or ""]
    command = ["srun", *step, "--job-name=rankdoctor", "--input=none", "--label", *node]
    output, errors = _run(command, _START_TIMEOUT_S + seconds)
    answers = from_lines(output)
    said = shorten(errors.strip().rpartition("\n")[2] if answers else " ".join(errors.strip().splitlines()[:2]), 200)
    if not answers:
        raise BadInput(f"no node of job {number} answered; {sys.executable} must exist on them. {said}")
    silent = nodes - len(answers)
    return _by_job(answers), [f"no answer from {count_of(silent, 'node')} of {nodes}: {said}"] if silent > 0 else []


def _by_job(answers: dict[int, list[Observation]]) -> list[list[Observation]]:
    """Parts that meet on one port are one job, unless one of them already holds all its ranks."""
    jobs: dict[object, list[Observation]] = defaultdict(list)
    for task, observations in sorted(answers.items()):
        for index, one in enumerate(observations):
            is_whole = one.members[0].variables.get("WORLD_SIZE") == len(one.members)
            jobs[(task, index) if is_whole else one.job].append(one)
    return list(jobs.values())


def _running_job(name: str) -> tuple[str, int]:
    """Its plain id, which for a task of an array is not the one that squeue shows, and its number of nodes."""
    output, errors = _run(["squeue", "--noheader", f"--jobs={name}", "--format=%A %T %D %U"], _SQUEUE_TIMEOUT_S)
    rows = re.findall(r"^(\d+) (\w+) (\d+) (\d+)$", output, re.MULTILINE)
    if not rows and errors.strip() and "Invalid job id" not in errors:
        raise BadInput(f"squeue could not look for job {name}: {shorten(errors.strip().splitlines()[-1], 200)}")
    if not rows:
        raise BadInput(f"SLURM has no job {name} in its queue")
    if len(rows) > 1:
        raise BadInput(f"job {name} has {len(rows)} parts; name one, as in {name}_0")
    number, state, nodes, user = rows[0]
    if state != "RUNNING":
        raise BadInput(f"job {name} is {state.lower()}, not running")
    if int(user) != os.getuid():
        raise BadInput(f"job {name} belongs to user {user}; run this as that user")
    return number, int(nodes)


def _run(command: Sequence[str], timeout_s: float) -> tuple[str, str]:
    """Variables of an allocation that we happen to be in would act as flags."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT or not name.startswith(("SLURM_", "SRUN_", "SQUEUE_"))
    }
    pipes = subprocess.PIPE
    try:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=pipes, stderr=pipes, env=environment, text=True, errors="replace"
        )
    except OSError as error:
        raise BadInput(f"--slurm-job needs {command[0]}: {error.strerror}") from error
    try:
        return child.communicate(timeout=timeout_s)
    except subprocess.TimeoutExpired:
        child.terminate()  # on which srun cancels its own step, and no other
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.communicate(timeout=5)[0], f"{command[0]} did not end within {timeout_s:.0f} s"
        return "", f"{command[0]} did not end within {timeout_s:.0f} s"
    finally:
        child.terminate()
