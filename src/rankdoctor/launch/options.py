"""What the user asked of `run` or `watch`."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    report_dir: Path | None = None
    on_fault: str = "stop"
    stall_notice_s: float = 10.0
    stall_timeout_s: float | None = None
    stop_grace_s: float = 30.0
    share_gpu: bool = False
