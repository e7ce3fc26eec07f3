"""Finds the causes by listing their folder."""

import functools
import importlib
import os

from rankdoctor import causes
from rankdoctor.diagnose.harmless import HARMLESS
from rankdoctor.diagnose.symptoms import SYMPTOMS
from rankdoctor.model.cause import Cause
from rankdoctor.model.logs import Message


@functools.cache
def catalogue() -> dict[str, Cause]:
    """Every cause, by id."""
    names = sorted(name[:-3] for name in os.listdir(causes.__path__[0]) if name.endswith(".py") and name[0] != "_")
    found: list[Cause] = [importlib.import_module(f"{causes.__name__}.{name}").CAUSE for name in names]
    return {cause.id: cause for cause in found}


def known_messages() -> tuple[Message, ...]:
    """The lines that a reader of logs must look for on the diagnosis's behalf."""
    signs = [sign.message for cause in catalogue().values() for sign in cause.signs]
    further = [message for cause in catalogue().values() for message in cause.looks_for]
    return (*signs, *further, *(symptom.message for symptom in SYMPTOMS), *HARMLESS)
