"""Opens the files that a user names and sorts them into logs, dumps and reports."""

import gzip
import io
import os
import re
import stat
import sys
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import IO, cast

import webencodings

from rankdoctor.model.errors import BadInput
from rankdoctor.model.logs import Message
from rankdoctor.model.report import MOST_REPORT_BYTES
from rankdoctor.readers import limits
from rankdoctor.readers.dumps.load import BrokenDump, Dump, load_dump, looks_like_dump
from rankdoctor.readers.logs.scan import BLOCK_BYTES, Scanned, scan
from rankdoctor.readers.logs.speakers import file_speaker

STDIN = "-"

_HEAD_BYTES = 4096
_NOT_LOGS = re.compile(
    r"\.(?:pt|pth|ckpt|bin|safetensors|distcp|npy|npz|h5|onnx|arrow|parquet|tfrecord|model|tiktoken|wandb|csv|tsv"
    r"|ya?ml|toml"
    r"|py|pyc|ipynb|sh|sbatch|so|c|cc|cpp|cu|h|html|png|jpe?g|gif|pdf|zip|tar|tgz)(?:\.gz)?$|\.tar\.|tfevents"
    r"|^(?:tokenizer|vocab|merges|README|LICENSE)"
)
_NOT_LOG_FOLDERS = ("__pycache__", "site-packages", "node_modules")
_DATA = re.compile(r"(?<!error)(?<!log)\.jsonl?(?:\.gz)?$")
_NUMBERED = re.compile(r"(\d{1,7})(?:\.(?:json|pkl|pickle|dump))?(?:\.gz)?$")
_DUMP_NAME = re.compile(r"trace_(?:rank_)?\d+(?:\.(?:pkl|pickle))?$|trace_rank_\d+\.json$")
_REPORT = re.compile(rb'\W*"format": *\d+,\s*"status"')
_ATTEMPT = re.compile(r"attempt_(\d+)")
_ARCHIVE = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]|.{257}ustar", re.DOTALL)
"""Zip, pickle and tar, which can hold much plain text."""
_CONTROLS = dict.fromkeys([*range(7), *range(14, 27), *range(28, 32), 0xFFFD])


@dataclass(frozen=True)
class Input:
    path: str
    name: str
    """What findings call it."""
    size: int
    named: bool
    """The user gave this very file, so being unable to use it is an error."""
    is_stream: bool = False


@dataclass(frozen=True)
class Unusable:
    name: str
    reason: str
    is_gap: bool
    """It looks as if it belonged to the job."""


class PipedReport(BadInput):
    """A pipe held a report instead of a log. It cannot be read twice, so the content comes along."""

    def __init__(self, source: Input, content: bytes) -> None:
        super().__init__(f"{source.name} is a report of rankdoctor's, not a log")
        self.source, self.content = source, content


def list_inputs(paths: Sequence[str]) -> list[Input]:
    inputs: list[Input] = []
    for path in dict.fromkeys(paths):
        if path == STDIN:
            inputs.append(Input(path, "stdin", 0, named=True, is_stream=True))
            continue
        try:
            status = os.stat(path)
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}") from error
        if not stat.S_ISDIR(status.st_mode):
            inputs.append(Input(path, path, status.st_size, named=True, is_stream=not stat.S_ISREG(status.st_mode)))
            continue
        for found in _walk(path, limits.MOST_FILES - len(inputs)):
            with suppress(OSError):  # a link that leads nowhere, or a file that a running job has just removed
                if stat.S_ISREG((status := os.stat(found)).st_mode):
                    inputs.append(Input(found, os.path.normpath(found), status.st_size, named=False))
    return list({os.path.realpath(one.path): one for one in reversed(inputs)}.values())[::-1]


def _walk(top: str, room: int) -> list[str]:
    """Only names are read here, so that a folder of data is refused before any of its files is touched."""
    paths: list[str] = []
    entries = 0
    for folder, folders, files in os.walk(top):
        entries += len(folders) + len(files)
        if entries > limits.MOST_ENTRIES:
            raise _too_many(top, f"{limits.MOST_ENTRIES:,} files and folders")
        wanted = [name for name in files if name[0] != "." and not _NOT_LOGS.search(name)]
        if len(paths) + len(wanted) > room:
            raise _too_many(top, f"{limits.MOST_FILES:,} files that could be logs")
        paths += [os.path.join(folder, name) for name in sorted(wanted, key=_natural)]
        # torchrun's --log-dir keeps one folder for each attempt; only the last says why the job ended.
        attempts = sorted((name for name in folders if _ATTEMPT.fullmatch(name)), key=_natural)
        skipped = {*_NOT_LOG_FOLDERS, *attempts[:-1]}
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in skipped)
    return paths


def _too_many(top: str, what: str) -> BadInput:
    return BadInput(f"{top} holds over {what}; name the job's own folder or its logs")


def _natural(name: str) -> list[str]:
    return [part.zfill(12) for part in re.split(r"(\d+)", name)]


def read_input(
    source: Input, messages: tuple[Message, ...], depth: int, advance: Callable[[int], None] = lambda done: None
) -> Scanned | Dump | Unusable:
    """Read one file by what it holds. `advance` is told how many of its bytes have been read."""
    try:
        with ExitStack() as stack:
            raw = sys.stdin.buffer if source.path == STDIN else stack.enter_context(open(source.path, "rb"))
            stream, head = _peeked(raw, source.is_stream)
            if head.startswith(b"\x1f\x8b"):
                stream, head = _peeked(cast(IO[bytes], _Unzipped(stream)), is_stream=True)
            if looks_like_dump(head):
                return _dump(source, stream, depth)
            if source.is_stream and _REPORT.match(head.replace(b"\0", b"")):
                raise PipedReport(source, stream.read(MOST_REPORT_BYTES + 1))
            if reason := _not_text(source, head):
                is_dump = bool(_DUMP_NAME.search(source.name))
                return Unusable(source.name, "is cut short or damaged" if is_dump and head else reason, is_dump)
            position = (lambda: 0) if source.is_stream else raw.tell
            return scan(stream, source.name, messages, file_speaker(source.name), lambda: advance(position()))
    except (BrokenDump, limits.PastLimit) as error:
        return Unusable(source.name, str(error), is_gap=True)
    except (OSError, zlib.error) as error:
        return Unusable(source.name, f"could not be read: {getattr(error, 'strerror', None) or error}", is_gap=True)


def _dump(source: Input, stream: IO[bytes], depth: int) -> Dump:
    number = _NUMBERED.search(source.name)
    rank = int(number[1]) if number else file_speaker(source.name).rank
    if rank is None or rank >= limits.MOST_RANKS:
        raise BrokenDump(f"is a Flight Recorder dump, but its name does not end in a rank below {limits.MOST_RANKS:,}")
    # A gzipped or piped dump shows its size only when read.
    data = b"" if source.size > limits.MOST_DUMP_BYTES else stream.read(limits.MOST_DUMP_BYTES + 1)
    if max(source.size, len(data)) > limits.MOST_DUMP_BYTES:
        raise limits.PastLimit(f"is over the limit of {limits.MOST_DUMP_BYTES >> 20} MiB for one dump")
    return load_dump(data, source.name, rank, depth)


def _not_text(source: Input, head: bytes) -> str:
    if not head:
        return "is empty"
    if _DUMP_NAME.search(source.name) or (_DATA.search(source.name) and not source.named):
        return "is not a log"
    if _REPORT.match(head.replace(b"\0", b"")):
        return "is a report of rankdoctor's; to open it, save it uncompressed and name the file"
    # A file system can leave a run of NULs in a log that several hosts append to.
    sample = re.sub(rb"\0{16,}", b"", head)
    text = webencodings.decode(sample, "utf-8")[0] if source.size < BLOCK_BYTES else sample.decode(errors="replace")
    if len(text.translate(_CONTROLS)) <= 0.8 * len(text) or _ARCHIVE.match(head):
        return "is binary, not a log or a Flight Recorder dump; unpack an archive, and save text as UTF-8"
    return ""


def _peeked(stream: IO[bytes], is_stream: bool) -> tuple[IO[bytes], bytes]:
    """The stream's first bytes, and a stream that still starts with them."""
    head = stream.read(_HEAD_BYTES)
    if is_stream:
        return io.BufferedReader(_Rejoined(head, stream), BLOCK_BYTES), head
    stream.seek(0)
    return stream, head


class _Rejoined(io.RawIOBase):
    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class _Unzipped(gzip.GzipFile):
    """A job that is killed leaves its gzip stream unfinished; what was written before still counts."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(fileobj=stream)

    def read(self, size: int | None = -1) -> bytes:
        try:
            return self.read1(size or -1)
        except EOFError:
            return b""
