"""The manual pages of the causes."""

import inspect
from collections.abc import Iterable

from rankdoctor.model.cause import Cause


def page(cause: Cause) -> str:
    """The page as Markdown, which also reads well as plain text."""
    sections = {
        "What it is": cause.what,
        "How to confirm it": cause.confirm,
        "The quick way round": cause.workaround,
        "The cure": cause.cure,
    }
    body = "".join(f"\n## {heading}\n\n{inspect.cleandoc(text)}\n" for heading, text in sections.items())
    return f"# {cause.id}: {cause.title}\n{body}"


def index(causes: Iterable[Cause]) -> str:
    listed = sorted(causes, key=lambda cause: cause.id)
    width = max(len(cause.id) for cause in listed)
    return "".join(f"{cause.id:<{width}}  {cause.title}\n" for cause in listed)
