"""One-line messages from rankdoctor itself, printed among a job's output."""

import contextlib
import sys

from rankdoctor.model.text import printable


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"rankdoctor: {printable(text)}", file=sys.stderr, flush=True)
