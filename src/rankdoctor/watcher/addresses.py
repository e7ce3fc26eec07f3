"""Tells which machine a master's name stands for."""

import contextlib
import socket


def resolved(host: str) -> str:
    """Its IPv4 address, or the name itself if it has none."""
    with contextlib.suppress(OSError, UnicodeError):
        return socket.gethostbyname(host)
    return host


def is_here(address: str) -> bool:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.suppress(OSError, TypeError), socket.socket(family) as probe:
        probe.bind((address, 0))  # possible only on an address of this machine
        return True
    return False


def are_one_machine(host: str, other: str) -> bool:
    if host == other:
        return True
    addresses = {resolved(host), resolved(other)}
    return len(addresses) == 1 or all(map(is_here, addresses))
