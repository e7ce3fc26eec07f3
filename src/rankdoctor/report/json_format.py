"""The report as JSON. Fields are only ever added within a format."""

import json
import os
from dataclasses import asdict
from pathlib import Path

from rankdoctor.model.report import Report

FORMAT = 1
REPORT_NAME = "report.json"


def to_json(report: Report) -> str:
    return json.dumps({"format": FORMAT, **asdict(report)}, indent=2) + "\n"


def write_report(report: Report, folder: Path) -> None:
    """Replace the folder's report in one step, so that a reader never sees half of one."""
    aside = folder / f".{REPORT_NAME}.{os.urandom(6).hex()}"
    try:
        aside.write_text(to_json(report), encoding="utf-8")
        aside.replace(folder / REPORT_NAME)
    finally:
        aside.unlink(missing_ok=True)
