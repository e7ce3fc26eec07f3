"""Writes layouts.json: the variables that a real SLURM gives each task of each layout.

usage: RIG_GPUS=4 tests/rigs/mini-slurm -- python tests/launch/capture_layouts.py
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path

TWO_BY_TWO = "sbatch -N2 --ntasks-per-node=2 --gres=gpu:2"
LAYOUTS = {
    "task per node": ("sbatch -N2 --ntasks-per-node=1 --gpus-per-node=2", "srun"),
    "task per node, uneven GPUs": ("sbatch -N2 --ntasks-per-node=1 --gpus=5", "srun"),
    "task per GPU": (TWO_BY_TWO, "srun"),
    "cyclic": (TWO_BY_TWO, "srun --distribution=cyclic"),
    "bound singly": (TWO_BY_TWO, "srun --gpu-bind=single:1"),
    "bound by map": (TWO_BY_TWO, "srun --gpu-bind=map_gpu:1,0"),
    "bound in pairs": ("sbatch -N1 --ntasks=4 --gres=gpu:4", "srun --gpu-bind=mask_gpu:0x3,0xC,0x3,0xC"),
    "second node only": (TWO_BY_TWO, "srun -N1 -n2 -w node2"),
    "one GPU each": ("sbatch -N2 --ntasks-per-node=2 --gpus-per-task=1", "srun"),
    "one GPU each, unbound": ("sbatch -N2 --ntasks-per-node=2 --gpus-per-task=1", "srun --gpu-bind=none"),
    "two GPUs each": ("sbatch -N2 --ntasks-per-node=2 --gpus-per-task=2", "srun"),
    "uneven, one GPU each": ("sbatch -N2 --ntasks=5 --gpus-per-task=1", "srun"),
    "uneven, shared GPUs": ("sbatch -N2 --ntasks=5 --gres=gpu:4", "srun"),
    "more tasks than GPUs": ("sbatch -N2 --ntasks=5 --gres=gpu:2", "srun"),
    "no GPUs": ("sbatch -N2 --ntasks-per-node=2", "srun"),
    "one task": ("sbatch -N1 --gres=gpu:2", "srun"),
    "no srun": (TWO_BY_TWO, ""),
    "no srun, one node": ("sbatch -N1 --ntasks=2", ""),
    "salloc shell": ("salloc -N2 --gres=gpu:2", ""),
    "salloc step": ("salloc -N2 --gres=gpu:2", "srun --interactive --preserve-env"),
}
KEPT = re.compile(
    r"CUDA_VISIBLE_DEVICES|SLURMD_NODENAME|SLURM_(PROCID|LOCALID|NODEID|NTASKS|JOB_ID|JOB_NUM_NODES|JOB_NODELIST"
    r"|GPUS_\w+|STEP_(ID|GPUS|NODELIST|NUM_\w+|TASKS_PER_NODE))"
)


def capture(allocate, start):
    with tempfile.TemporaryDirectory() as folder:
        job = f"{start} sh -c 'env -0 >task$SLURM_PROCID'"
        tail = ["--wait", "--wrap", job] if allocate.startswith("sbatch") else ["sh", "-c", job]
        subprocess.run([*allocate.split(), "--quiet", *tail], cwd=folder, check=True)
        tasks = [path.read_text().split("\0")[:-1] for path in sorted(Path(folder).glob("task*"))]
    return [" ".join(sorted(pair for pair in task if KEPT.fullmatch(pair.partition("=")[0]))) for task in tasks]


if __name__ == "__main__":
    captured = {name: capture(*commands) for name, commands in LAYOUTS.items()}
    Path(__file__).with_name("layouts.json").write_text(json.dumps(captured, indent=1) + "\n")
