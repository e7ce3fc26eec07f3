"""The flags that `run` and `watch` share."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from rankdoctor.commands._output import html_option
from rankdoctor.launch.torchrun import split_arguments

_F = TypeVar("_F", bound=Callable[..., Any])


class AmongTorchrunFlags(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [option for option in self.get_params(ctx) if isinstance(option, click.Option)]
        mine, theirs = split_arguments(args, {name: not option.is_flag for option in options for name in option.opts})
        return super().parse_args(ctx, [*mine, "--", *theirs] if theirs else mine)


class Seconds(click.FloatRange):
    name = "seconds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        seconds = super().convert(value, param, ctx)
        return self.fail("nan is not a number of seconds.", param, ctx) if math.isnan(seconds) else seconds


def job_options(function: _F) -> _F:
    positive = Seconds(min=0, min_open=True)
    options = [
        click.option(
            "--report-dir", type=click.Path(path_type=Path), help="Keep DIR/report.json current.", metavar="DIR"
        ),
        html_option,
        click.option(
            "--on-fault",
            type=click.Choice(["stop", "report"]),
            default="stop",
            show_default=True,
            help="What to do once a fault is proven.",
        ),
        click.option(
            "--stall-notice",
            "stall_notice_s",
            type=positive,
            default=10.0,
            show_default=True,
            help="Name a rank that keeps the others waiting this long.",
        ),
        click.option("--stall-timeout", "stall_timeout_s", type=positive, help="Stop the job after a wait this long."),
        click.option(
            "--stop-grace",
            "stop_grace_s",
            type=Seconds(min=0),
            default=30.0,
            show_default=True,
            help="Time between SIGTERM and SIGKILL.",
        ),
        click.option("--share-gpu", is_flag=True, help="Put every rank on one GPU, with real NCCL."),
        click.option(
            "--heal",
            is_flag=True,
            help="If the transport fails before any collective completes, find settings that work and restart once.",
        ),
        click.option(
            "--no-check", is_flag=True, help="Exit at once when NCCL fails at the start, without testing the transport."
        ),
    ]
    for option in reversed(options):
        function = option(function)
    return function
