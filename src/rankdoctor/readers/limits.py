"""How much input is read. Each limit is far above what a job leaves behind; docs/explain.md lists them."""

MOST_FILES = 100_000
MOST_ENTRIES = 1_000_000
"""Of a folder and those inside it, counting the files that are skipped."""
MOST_LINE_BYTES = 64 << 20
"""A carriage return ends a line too, so a progress bar is many lines."""
MOST_DUMP_BYTES = 256 << 20
MOST_RANKS = 1 << 17


class PastLimit(Exception):
    """The message says which limit a file has passed."""
