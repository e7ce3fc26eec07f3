"""Sets a failing run's set-up beside that of one that works."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from rankdoctor.causes.nccl_version_mismatch import version_of
from rankdoctor.model import messages
from rankdoctor.model.explanation import Difference
from rankdoctor.model.logs import Hit, Logs, Message
from rankdoctor.model.report import Finding, Quote

_MOST_VALUES = 4
_TRANSPORT = "transport"
_ROUTES = {"SHM": "shared memory", "direct shared memory": "shared memory"}


def _value(name: str) -> Callable[[Hit], str]:
    return lambda hit: hit.values[name].strip()


def _cuda_version(hit: Hit) -> str:
    number = int(hit.values["version"])
    return f"{number // 1000}.{number % 1000 // 10}"


_ASPECTS: tuple[tuple[str, Message, Callable[[Hit], str]], ...] = (
    (_TRANSPORT, messages.ROUTE, lambda hit: _ROUTES.get(hit.values["route"], hit.values["route"])),
    ("network", messages.NETWORK, _value("network")),
    ("NCCL version", messages.NCCL_VERSION, version_of),
    ("driver", messages.SMI_DRIVER, _value("version")),
    ("driver's CUDA version", messages.CUDA_DRIVER, _cuda_version),
    ("interface", messages.BOOTSTRAP, _value("interface")),
    ("GPU", messages.SMI_GPU, _value("name")),
    ("links from GPU 0", messages.TOPOLOGY, lambda hit: " ".join(sorted(set(hit.values["links"].split())))),
    ("ranks", messages.NCCL_INIT, _value("world")),
    ("nodes", messages.NCCL_NODES, _value("nodes")),
)
"""The likeliest to matter first."""


def differences(failing: Logs, working: Logs) -> tuple[Difference, ...]:
    """Only what both runs show is compared."""
    found = []
    for what, message, value in _ASPECTS:
        ours, theirs = ({value(hit): hit.quote for hit in reversed(logs.find(message))} for logs in (failing, working))
        if ours and theirs and set(ours) != set(theirs):
            found.append(_difference(what, ours, theirs))
    paths = [one for one in found if one.what in (_TRANSPORT, "network")]
    return (*paths, *_settings(failing, working), *found[len(paths) :])


def _settings(failing: Logs, working: Logs) -> Iterator[Difference]:
    if not all(logs.find(messages.BOOTSTRAP, messages.NCCL_SETTING) for logs in (failing, working)):
        return
    for name in sorted({hit.values["name"] for logs in (failing, working) for hit in logs.find(messages.NCCL_SETTING)}):
        ours, theirs = (
            {hit.values["value"]: hit.quote for hit in logs.find(messages.NCCL_SETTING) if hit.values["name"] == name}
            for logs in (failing, working)
        )
        if set(ours) != set(theirs):
            yield _difference(name, ours, theirs)


def _difference(what: str, ours: dict[str, Quote], theirs: dict[str, Quote]) -> Difference:
    failing, working = (", ".join(sorted(side)[:_MOST_VALUES]) or "not logged" for side in (ours, theirs))
    telling = [side[min(set(side) - set(other) or side)] for side, other in ((ours, theirs), (theirs, ours)) if side]
    return Difference(what, failing, working, tuple(telling))


def in_the_light_of(found: tuple[Difference, ...], findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
    """A job that freezes on P2P and works without it settles that suspicion."""
    transport = next((one for one in found if one.what == _TRANSPORT), None)
    if not (transport and findings and findings[0].cause == "p2p-broken"):
        return findings
    if "P2P" not in transport.failing or "P2P" in transport.working:
        return findings
    summary = f"the failing run connects its GPUs by P2P, and the working run by {transport.working}"
    quotes = tuple(dict.fromkeys((*transport.evidence, *findings[0].evidence)))
    return (replace(findings[0], confidence="likely", summary=summary, evidence=quotes),)
