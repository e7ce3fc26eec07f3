"""Files that two processes share as memory. What is written to them outlives the writer, however it ends."""

import mmap
import os


def create(path: str, size: int) -> mmap.mmap:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        # Reserve the blocks now: writing to a hole on a full disk would end the job with SIGBUS.
        os.posix_fallocate(descriptor, 0, size)
        return mmap.mmap(descriptor, size)
    finally:
        os.close(descriptor)


def attach(path: str, size: int) -> mmap.mmap:
    """Map a file for reading. Raises ValueError if it is shorter than `size`."""
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
