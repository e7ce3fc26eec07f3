"""What one node found out about itself. None means that it could not be looked at."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Gpu:
    """As NVML sees it, whatever CUDA_VISIBLE_DEVICES says."""

    index: int
    uuid: str = ""
    name: str = ""
    error: str = ""
    """Why it does not answer."""
    utilisation: int | None = None
    """In per cent."""
    pids: tuple[int, ...] | None = None
    """Of the processes that compute on it, as the machine's first PID namespace numbers them."""
    uncorrected_errors: int | None = None
    """Since the driver was loaded."""
    remapping_failed: bool | None = None
    slowed_by_hardware: bool | None = None
    memory_activity: int | None = None
    """The share of the time in which its memory was read or written, in per cent."""


@dataclass(frozen=True)
class GpuFacts:
    gpus: tuple[Gpu, ...] = ()
    driver: str = ""
    driver_cuda: int = 0
    """The newest CUDA that the driver supports, as in 12040 for 12.4."""
    error: str = ""
    """Why NVML told nothing."""


@dataclass(frozen=True)
class Device:
    """A GPU that torch can see."""

    name: str
    capability: int
    """90 for sm_90."""
    uuid: str = ""


@dataclass(frozen=True)
class Build:
    """This node's torch, and the GPUs that it sees."""

    torch: str = ""
    cuda: str = ""
    nccl: str = ""
    architectures: tuple[str, ...] = ()
    devices: tuple[Device, ...] = ()
    error: str = ""
    """Why CUDA did not start."""


@dataclass(frozen=True)
class RdmaPort:
    name: str
    state: str
    link_layer: str


@dataclass(frozen=True)
class Host:
    variables: Mapping[str, str] = field(default_factory=dict)
    """NCCL's and Gloo's, from the environment."""
    configured: Mapping[str, str] = field(default_factory=dict)
    """From nccl.conf."""
    shm_free_bytes: int | None = None
    memlock_bytes: int = -1
    """-1 for no limit."""
    rdma_ports: tuple[RdmaPort, ...] | None = None
    iommu: str | None = None
    """`off`, `passthrough` or `translating`."""
    redirecting_bridges: tuple[str, ...] | None = None
    """The PCI bridges above GPUs whose ACS sends peer traffic through the CPU."""

    @property
    def settings(self) -> dict[str, str]:
        return {**self.configured, **self.variables}


@dataclass(frozen=True)
class Facts:
    name: str
    host: Host = field(default_factory=Host)
    nvml: GpuFacts = field(default_factory=GpuFacts)
    build: Build = field(default_factory=Build)
    launched: tuple[int, ...] = ()
    """The devices on which a kernel has run."""
