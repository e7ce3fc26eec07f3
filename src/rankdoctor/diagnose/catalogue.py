"""Finds the causes by listing their folder."""

import functools
import importlib
import os

from rankdoctor import causes
from rankdoctor.model.cause import Cause


@functools.cache
def catalogue() -> dict[str, Cause]:
    """Every cause, by id."""
    names = sorted(name[:-3] for name in os.listdir(causes.__path__[0]) if name.endswith(".py") and name[0] != "_")
    found: list[Cause] = [importlib.import_module(f"{causes.__name__}.{name}").CAUSE for name in names]
    return {cause.id: cause for cause in found}
