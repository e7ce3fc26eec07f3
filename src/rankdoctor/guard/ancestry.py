"""Finds the shells and other wrappers between this process and its launcher."""

import os

_MOST_WRAPPERS = 16


def wrappers(watcher: str) -> list[int]:
    """Innermost first. torchrun starts each worker in a session of its own, so the session's leader is the last."""
    found: list[int] = []
    pid, leader = os.getpid(), os.getsid(0)
    while pid != leader and len(found) < _MOST_WRAPPERS:
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                pid = int(file.read().rpartition(b")")[2].split()[1])
        except OSError:
            break
        if pid <= 1 or str(pid) == watcher:
            break
        found.append(pid)
    return found
