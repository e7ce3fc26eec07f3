"""Command lines for the shell of each of two hosts."""

import shlex
import sys

from live.launching import HARNESS

STATIC = '--nnodes 2 --node-rank "$HOST_INDEX" --master-addr "$MASTER_IP" --master-port 29500'
C10D = "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint host0:29500 --rdzv-id job"
RANKDOCTOR = f"{shlex.quote(sys.executable)} -m rankdoctor"
PYTHON = shlex.quote(sys.executable)


def run(flags, *script):
    return f"{RANKDOCTOR} run --report-dir out$HOST_INDEX {flags} {shlex.join(script)}"


def watch(command, flags=""):
    return f"{RANKDOCTOR} watch --report-dir out$HOST_INDEX {flags} -- {command}"


def one_rank_each(scenario):
    variables = 'RANK=$HOST_INDEX WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 MASTER_ADDR="$MASTER_IP" MASTER_PORT=29500'
    return f"env {variables} {PYTHON} {HARNESS} {scenario}"
