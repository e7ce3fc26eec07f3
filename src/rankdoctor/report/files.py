"""Writes a report's files so that a reader never sees half of one, and no other file is lost."""

import os
from pathlib import Path

from rankdoctor.model.errors import BadInput
from rankdoctor.model.report import Report

_PAGE_OPENING = b"<!doctype html"


def replace_file(path: Path, text: str) -> None:
    if _is_device_or_pipe(path):
        path.write_text(text, encoding="utf-8")
        return
    target = Path(os.path.realpath(path))
    aside = _aside(target.parent)
    try:
        aside.write_text(text, encoding="utf-8")
        aside.replace(target)
    finally:
        aside.unlink(missing_ok=True)


def prepare_page(path: Path) -> None:
    """Make the page's folder, or refuse. Someone who takes `--html` for a flag gives it their log or script."""
    try:
        if _is_device_or_pipe(path):
            return
        if path.exists():
            with path.open("rb") as existing:
                if existing.read(len(_PAGE_OPENING)).lower() not in (b"", _PAGE_OPENING):
                    raise BadInput(f"--html would overwrite {path}, which is not a web page; name the page to write")
        folder = Path(os.path.realpath(path)).parent
        folder.mkdir(parents=True, exist_ok=True)
        (trial := _aside(folder)).touch()
        trial.unlink()
    except OSError as error:
        reason = "its folder is a file" if isinstance(error, FileExistsError) else error.strerror
        raise BadInput(f"cannot write the page {path}: {reason}") from error


def write_page(report: Report, path: Path) -> None:
    from rankdoctor.report.page.render import to_html  # only --html pays for the template library

    replace_file(path, to_html(report))


def _aside(folder: Path) -> Path:
    return folder / f".rankdoctor.{os.urandom(6).hex()}"


def _is_device_or_pipe(path: Path) -> bool:
    return path.exists() and not path.is_file()
