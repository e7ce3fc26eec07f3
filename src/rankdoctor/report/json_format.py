"""The report as JSON. Fields are only ever added within a format."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from rankdoctor.model.errors import BadInput
from rankdoctor.model.explanation import Explanation
from rankdoctor.model.report import Report

FORMAT = 1
REPORT_NAME = "report.json"
_HEAD_BYTES = 256
_MOST_REPORT_BYTES = 16 << 20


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


def read_report(path: str) -> Explanation | None:
    """The report in a file, or None if the file is something else."""
    try:
        with open(path, "rb") as stream:
            content = stream.read(_HEAD_BYTES)
            if not re.search(rb'"format": *[^,]{1,12},\s*"status"|^\W*"findings": *\[', content.replace(b"\0", b"")):
                return None
            data = json.loads(content + stream.read(_MOST_REPORT_BYTES))
        if "format" not in data:
            return None
        version = data["format"]
    except OSError:
        return None
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise BadInput(f"{path} looks like a report, but is not valid JSON of one: {error}") from error
    if version != FORMAT:
        raise BadInput(f"{path} is a report of format {json.dumps(version)[:20]}; this release reads format {FORMAT}")
    try:
        report: Explanation = _built(Explanation, data)
    except TypeError as error:
        raise BadInput(f"{path} is a damaged report: {error}") from error
    return report


def _built(kind: Any, value: Any) -> Any:
    """Rebuild a value of the given type from JSON. Fields from a later release are passed over."""
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        return kind(**{one.name: _built(one.type, value[one.name]) for one in fields(kind) if one.name in value})
    if origin is tuple and isinstance(value, list):
        return tuple(_built(arguments[0], item) for item in value)
    if origin is Mapping and isinstance(value, dict):
        return {key: _built(arguments[1], item) for key, item in value.items()}
    if value in arguments if origin is Literal else origin not in (tuple, Mapping) and isinstance(value, kind):
        return value
    raise TypeError(f"{json.dumps(value)[:40]} is out of place")
