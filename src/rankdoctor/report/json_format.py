"""The report as JSON. Fields are only ever added within a format."""

import json
import os
import re
from dataclasses import asdict
from pathlib import Path

from rankdoctor.model.errors import BadInput
from rankdoctor.model.explanation import Explanation
from rankdoctor.model.report import Report
from rankdoctor.model.text import shorten
from rankdoctor.report.files import replace_file
from rankdoctor.report.variables import without_variables

FORMAT = 1
REPORT_NAME = "report.json"
_HEAD_BYTES = 256
_MOST_REPORT_BYTES = 128 << 20


def to_json(report: Report) -> str:
    return json.dumps({"format": FORMAT, **asdict(without_variables(report))}, indent=2) + "\n"


def write_report(report: Report, folder: Path) -> None:
    """Replace the folder's report in one step, so that a reader never sees half of one."""
    replace_file(folder / REPORT_NAME, to_json(report))


def read_report(path: str) -> Explanation | None:
    """The report in a file, or None if the file is something else."""
    try:
        with open(path, "rb") as stream:
            content = stream.read(_HEAD_BYTES)
            if not re.search(rb'"format": *[^,]{1,12},\s*"status"|^\W*"findings": *\[', content.replace(b"\0", b"")):
                return None
            if os.path.getsize(path) > _MOST_REPORT_BYTES:
                raise BadInput(f"{path} is over the limit of {_MOST_REPORT_BYTES >> 20} MiB for a report")
            data = json.loads(content + stream.read())
        if "format" not in data:
            return None
        version = data["format"]
    except OSError:
        return None
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise BadInput(f"{path} looks like a report, but is not valid JSON of one: {error}") from error
    if version != FORMAT:
        raise BadInput(f"{path} is a report of format {json.dumps(version)[:20]}; this release reads format {FORMAT}")
    import msgspec  # logs, the usual input, do not need it

    try:
        return msgspec.convert(data, Explanation)  # fields from a later release are passed over
    except (msgspec.ValidationError, ValueError) as error:
        raise BadInput(f"{path} is a damaged report: {shorten(str(error), 160)}") from error
