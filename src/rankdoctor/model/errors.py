"""Errors that end a command with one line instead of a traceback."""

BAD_INPUT_EXIT_CODE = 2


class BadInput(Exception):
    """Wrong use or unreadable input. The message names the problem and what to do about it."""
