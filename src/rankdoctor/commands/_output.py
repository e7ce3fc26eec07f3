"""How a command that looks once, such as `explain`, hands over its report."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from rankdoctor.model.report import Report
from rankdoctor.report.json_format import to_json

_F = TypeVar("_F", bound=Callable[..., Any])
_EXIT_CODES = {"ok": 0, "failed": 1, "stalled": 1, "running": 3, "undecided": 3}


def output_options(function: _F) -> _F:
    """Adds the parameters `as_json` and `html`."""
    function = html_option(function)
    return click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")(function)


def html_option(function: _F) -> _F:
    kind = click.Path(dir_okay=False, path_type=Path)
    return click.option("--html", type=kind, metavar="FILE", help="Also write the report as one web page.")(function)


def hand_over(report: Report, as_json: bool, html: Path | None, show: Callable[[Report], None] | None = None) -> int:
    """Print the report, through `show` if it is not the usual screen, and return the exit code."""
    if as_json:
        click.echo(to_json(report), nl=False)
    elif show:
        show(report)
    else:
        from rankdoctor.report.terminal import show_report  # rich takes a third of the start-up time

        show_report(report, sys.stdout)
    return _EXIT_CODES[report.status]
