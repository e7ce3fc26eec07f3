"""Recognises the commands that start a job, and puts their settings into one form."""

import os
import re
from dataclasses import dataclass, field
from typing import Literal

from rankdoctor.launch.torchrun import ACCELERATE_SWITCHES, SWITCHES
from rankdoctor.lint.accelerate_config import Config, config_at
from rankdoctor.lint.shell.flags import UNKNOWN_FLAGS, Flags, gpus_per_node, script_flags, slurm_flags, split_flags
from rankdoctor.lint.shell.script import Command, Script
from rankdoctor.lint.shell.words import is_hole, is_known, number

Kind = Literal["torchrun", "accelerate", "rankdoctor", "python", "other"]

_PYTHON = re.compile(r"python[\d.]*")
_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
}
_WRAPPERS = frozenset(
    {"srun", "exec", "time", "env", "nohup", "stdbuf", "numactl", "taskset", "timeout", "nice", "sudo", "setsid"}
    | {"uv", "poetry", "pixi", "conda", "mamba", "micromamba", "singularity", "apptainer", "docker", "podman"}
    | {"nvidia-docker", "nsys", "ssh", "mpirun", "mpiexec", "pdsh", "rankdoctor"}
)
_FAN_OUT = frozenset({"ssh", "mpirun", "mpiexec", "pdsh", "deepspeed", "horovodrun", "ray", "mpiexec.hydra"})
_DOCKER_SWITCHES = frozenset(
    {"--rm", "-d", "-i", "-t", "-it", "-ti", "-itd", "-dit", "-P", "--detach", "--init", "--privileged", "--tty"}
    | {"--interactive", "--read-only", "--publish-all", "-dt", "-id", "-td", "-di", "--no-healthcheck"}
)
_OUR_SWITCHES = ("--share-gpu", "--heal", "--redact")
_NAMES = {
    "torchrun": {"nodes": "--nnodes", "rank": "--node-rank", "master": "--master-addr", "port": "--master-port"},
    "accelerate": {
        "nodes": "--num-machines",
        "rank": "--machine-rank",
        "master": "--main-process-ip",
        "port": "--main-process-port",
    },
}


@dataclass
class Launch:
    command: Command
    kind: Kind
    flags: Flags = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)
    """The training script, and its own."""
    srun: Flags | None = None
    docker: Flags | None = None
    reaches_out: bool = False
    """Something other than srun starts it on other machines."""
    config: Config | None = None
    settings: dict[str, str] = field(default_factory=dict)
    """`nodes`, `rank`, `master`, `port` and `rendezvous`, where they are given."""

    @property
    def is_complete(self) -> bool:
        """A setting that is not in sight has its default."""
        is_whole = UNKNOWN_FLAGS not in self.flags and not self.lacks_program
        return is_whole and (self.kind == "torchrun" or self.config is not None)

    @property
    def lacks_program(self) -> bool:
        """It ends before it names anything to run."""
        if self.kind == "other":
            words = self.command.words
            return os.path.basename(words[0]) == "srun" and not slurm_flags(words[1:])[1]
        return not self.arguments or self.arguments[0].startswith("#")

    @property
    def nodes(self) -> int | None:
        """The least number of launchers that it waits for."""
        given = self.settings.get("nodes")
        return number(given.partition(":")[0]) if given else 1 if self.is_complete else None

    @property
    def workers(self) -> int | None:
        if self.kind != "accelerate":
            return number(self.flags.get("--nproc-per-node", "1" if self.is_complete else ""))
        total = number(self.flags.get("--num-processes") or (self.config.shown("num_processes") if self.config else ""))
        return total // self.nodes if total and self.nodes else None


@dataclass(frozen=True)
class Step:
    """What srun starts. None is unknown."""

    nodes: int | None
    tasks: int | None
    gpus: int | None
    """On each node."""

    @property
    def per_node(self) -> int | None:
        return -(-self.tasks // self.nodes) if self.tasks and self.nodes else None


def step_of(script: Script, srun: Flags) -> Step:
    flags = {**script.directives, **srun}
    if UNKNOWN_FLAGS in srun or "--het-group" in srun or "#SBATCH hetjob" in script.text.content:
        return Step(None, None, None)
    nodes, tasks, each = (number(flags.get(name)) for name in ("--nodes", "--ntasks", "--ntasks-per-node"))
    if "--nodelist" in srun and "--nodes" not in srun:
        nodes = None
    if "--ntasks" in srun:
        nodes = min(nodes, tasks) if nodes and tasks else 1 if tasks == 1 else nodes
    elif "--ntasks-per-node" in flags:
        tasks = None if "--ntasks" in flags and srun.keys() & {"--nodes", "--ntasks-per-node"} else tasks
        tasks = tasks or (nodes * each if nodes and each else None)
    elif "--ntasks" not in flags:
        tasks = None if flags.keys() & {"--ntasks-per-gpu", "--gpus-per-task"} else nodes
    elif "--nodes" in srun:
        tasks = None
    return Step(nodes, tasks, gpus_per_node(flags))


def launch_in(script: Script, command: Command) -> Launch | None:
    words = command.words
    first = os.path.basename(words[0])
    if first not in _WRAPPERS and not is_hole(words[0]) and _launcher(words)[0] == "other" and first not in _FAN_OUT:
        return None
    launch = Launch(command, "other")
    for index, word in enumerate(words):
        name, (kind, rest) = os.path.basename(word), _launcher(words[index:])
        if kind != "other":
            _fill(launch, kind, rest, os.path.dirname(script.text.name))
            break
        if name == "srun" and launch.srun is None:
            launch.srun = slurm_flags(words[index + 1 :])[0]
        elif name in ("docker", "podman", "nvidia-docker") and "run" in words[index + 1 : index + 3]:
            launch.docker = split_flags(words[words.index("run", index) + 1 :], _DOCKER_SWITCHES)[0]
        # A variable from outside in front of the launcher may be srun.
        launch.reaches_out |= name in _FAN_OUT or (index == 0 and is_hole(word))
    is_job = launch.kind != "other" or launch.srun is not None or launch.docker is not None or first in _FAN_OUT
    return launch if is_job else None


def _launcher(words: list[str]) -> tuple[Kind, list[str]]:
    name, rest = os.path.basename(words[0]), words[1:]
    if _PYTHON.fullmatch(name):
        flags, rest = split_flags(rest, with_value=("-W", "-X"))
        if not rest or "-c" in flags:
            return "other", []
        if "-m" not in flags or rest[0] not in _MODULES:
            return "python", rest
        name, rest = _MODULES[rest[0]], rest[1:]
        rest = ["launch", *rest] if name == "accelerate" else rest
    if name == "torchrun":
        return "torchrun", rest
    if (name, *rest[:1]) == ("accelerate", "launch"):
        return "accelerate", rest[1:]
    return ("rankdoctor", rest[1:]) if (name, *rest[:1]) == ("rankdoctor", "run") else ("other", [])


def _fill(launch: Launch, kind: Kind, words: list[str], folder: str) -> None:
    launch.kind, environment = kind, launch.command.environment
    if kind == "python":
        launch.arguments, own = words, script_flags(words[1:])
        rank = own.get("node_rank", own.get("rank", environment.get("NODE_RANK", environment.get("RANK"))))
        given = {"rank": rank, "master": own.get("master_addr", environment.get("MASTER_ADDR"))}
        launch.settings = {name: value for name, value in given.items() if value is not None}
        return
    preset = {f"--{name[4:].lower().replace('_', '-')}": one for name, one in environment.items() if name[:4] == "PET_"}
    flags, launch.arguments = split_flags(words, {*SWITCHES, *ACCELERATE_SWITCHES, *_OUR_SWITCHES})
    launch.flags = flags = {**preset, **flags}
    if kind == "rankdoctor" and "--config" in flags:
        launch.kind, flags["--config-file"] = "accelerate", flags["--config"]
    elif kind == "rankdoctor" and "--nnodes" in flags and flags.keys() & {"--rdzv-endpoint", "--master-addr"}:
        launch.kind = "torchrun" if "--node-rank" in flags or flags.get("--rdzv-backend") == "c10d" else kind
    if path := find_file(flags.get("--config-file", ""), folder):
        launch.config = config_at(path)
    for name, flag in {
        **_NAMES["accelerate" if launch.kind == "accelerate" else "torchrun"],
        "rendezvous": "--rdzv-backend",
    }.items():
        if value := flags.get(flag) or (launch.config and launch.config.shown(flag[2:].replace("-", "_"))):
            launch.settings[name] = value
    if endpoint := flags.get("--rdzv-endpoint"):
        match = re.fullmatch(r"(\[.*\]|[^:]*):([^:]*)", endpoint)
        launch.settings.pop("port", None)
        launch.settings.update({"master": match[1], "port": match[2]} if match else {"master": endpoint})
    if launch.kind == "accelerate":
        uses_deepspeed = "--use-deepspeed" in flags and flags.get("--deepspeed-multinode-launcher") != "standard"
        own_way = (
            flags.get("--deepspeed-multinode-launcher") != "standard" and launch.config and launch.config.reaches_out
        )
        launch.reaches_out |= bool(uses_deepspeed or own_way)


def find_file(word: str, folder: str) -> str | None:
    """A job may be submitted from the script's folder, the one above it, or where lint runs."""
    if word and is_known(word):
        for start in (folder, os.path.join(folder, ".."), "."):
            if os.path.isfile(path := os.path.normpath(os.path.join(start, word))):
                return path
    return None
