"""Fills the page's templates."""

import jinja2

from rankdoctor.model.report import Report
from rankdoctor.report.json_format import to_json


def to_html(report: Report) -> str:
    return jinja2.Template("<!doctype html><pre>{{ text }}</pre>", autoescape=True).render(text=to_json(report))
