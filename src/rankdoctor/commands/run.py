"""`rankdoctor run`."""

from typing import Any

import click

from rankdoctor.commands._job import run_job
from rankdoctor.commands._job_flags import job_options
from rankdoctor.launch.options import Options
from rankdoctor.launch.torchrun import split_arguments, torchrun_command


class _AmongTorchrunFlags(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [option for option in self.get_params(ctx) if isinstance(option, click.Option)]
        mine, theirs = split_arguments(args, {name: not option.is_flag for option in options for name in option.opts})
        return super().parse_args(ctx, [*mine, "--", *theirs] if theirs else mine)


@click.command("run", cls=_AmongTorchrunFlags)
@job_options
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[TORCHRUN FLAGS] SCRIPT [ARGS]...")
def command(arguments: tuple[str, ...], **options: Any) -> int:
    """Stand in for torchrun, with the guard on.

    Takes every flag of torchrun (see `torchrun --help`). Everything after the script's name belongs to the script.
    """
    if not arguments:
        raise click.UsageError("name the script to run, as in `rankdoctor run --nproc-per-node 2 train.py`")
    return run_job(torchrun_command(arguments), Options(**options))
