"""When nothing names the cause: what was seen, and which causes would look like that."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rankdoctor.causes._calls import call_name
from rankdoctor.causes._stalls import waiting_locations
from rankdoctor.causes.p2p_broken import SETTINGS as WITHOUT_P2P
from rankdoctor.diagnose.catalogue import catalogue
from rankdoctor.diagnose.signs import fields, has_failed, outlived
from rankdoctor.diagnose.symptoms import AFTER_WAITS, BEFORE_WAITS, Symptom
from rankdoctor.model import messages
from rankdoctor.model.calls import UNKNOWN_OP
from rankdoctor.model.evidence import Evidence
from rankdoctor.model.logs import Hit, Logs
from rankdoctor.model.report import Finding, Location, Quote
from rankdoctor.model.text import name_ranks, ranks_with
from rankdoctor.model.waits import Stall

_EARLY_COLLECTIVES = 5
_SIGABRT = 6


@dataclass(frozen=True)
class Lead:
    summary: str
    quotes: Sequence[Quote]
    causes: Sequence[str]
    ranks: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For some of the causes, the ranks that would be at fault."""
    locations: tuple[Location, ...] = ()


def suspects(evidence: Evidence) -> list[Finding]:
    """The `possible` findings for the most telling thing that was seen."""
    lead = next(_leads(evidence), None)
    if lead is None:
        return []
    return [
        Finding(
            cause=cause,
            severity="error",
            confidence="possible",
            summary=lead.summary,
            fix=catalogue()[cause].advice,
            ranks=lead.ranks.get(cause, ()),
            locations=lead.locations,
            evidence=tuple(lead.quotes),
            settings=WITHOUT_P2P if cause == "p2p-broken" else {},
        )
        for cause in dict.fromkeys(lead.causes)
        if cause != "p2p-broken" or _may_use_p2p(evidence.logs)
    ]


def _leads(evidence: Evidence) -> Iterator[Lead]:
    logs = evidence.logs
    yield from _symptoms(evidence, BEFORE_WAITS)
    if evidence.saved and evidence.stall and (evidence.stall.waits or logs.find(*messages.TIMEOUTS)):
        yield _timeout(evidence, evidence.stall)
    yield from _symptoms(evidence, AFTER_WAITS)
    if not evidence.saved:
        return
    interrupted = [hit for hit in logs.find(messages.LAUNCHER_SIGNAL) if hit.values["signal"] in ("2", "SIGINT")]
    interrupted += [hit for hit in logs.find(messages.EXCEPTION) if hit.values["type"] == "KeyboardInterrupt"]
    if logs.hung or interrupted:
        yield _hang(logs, [hit.quote for hit in interrupted[:1]])
    yield from _bare_exit(evidence)


def _symptoms(evidence: Evidence, symptoms: Sequence[Symptom]) -> Iterator[Lead]:
    logs, failed = evidence.logs, has_failed(evidence)
    for symptom in symptoms:
        hits = [hit for hit in logs.find(symptom.message) if not outlived(hit, evidence, failed)]
        # Older NCCL logs closed connections and retries at INFO level in healthy jobs too.
        hits = hits if failed else [hit for hit in hits if "Service thread" not in hit.quote.text]
        if hits and (symptom.when is None or symptom.when(hits[0], logs)):
            ranks = _waited_for(evidence, symptom, hits)
            yield Lead(symptom.says.format_map(fields(hits)), [hits[0].quote], symptom.causes, ranks)


def _waited_for(evidence: Evidence, symptom: Symptom, hits: Sequence[Hit]) -> dict[str, tuple[int, ...]]:
    if symptom.message is messages.PEER_GONE:
        complained = {hit.rank for hit in hits} - {None}
        quiet = tuple(rank for rank in evidence.ranks if rank not in complained)
        return dict.fromkeys(symptom.causes, quiet) if evidence.saved and len(quiet) <= len(complained) else {}
    # torch names both ranks by their places in the group, which are their global ranks in the default group.
    in_default_group = all(hit.rank is None or f"[{hit.rank}] is setting up" in hit.quote.text for hit in hits)
    if "ncclUniqueId from [0]" in hits[0].quote.text and in_default_group:
        return dict.fromkeys(("slow-rank", "rank-stuck"), (0,))
    return {}


def _may_use_p2p(logs: Logs) -> bool:
    routes = {hit.values["route"] for hit in logs.find(messages.ROUTE)}
    disabled = any(
        (hit.values["name"], hit.values["value"]) == ("NCCL_P2P_DISABLE", "1")
        for hit in logs.find(messages.NCCL_SETTING)
    )
    return "P2P" in routes or not (routes or disabled or logs.find(messages.GLOO_TIMEOUT))


def _timeout(evidence: Evidence, stall: Stall) -> Lead:
    logs = evidence.logs
    waiting, absent = tuple(sorted(wait.rank for wait in stall.waits)), tuple(late.rank for late in stall.late)
    quotes = [wait.call.quote for wait in stall.waits[:2] if wait.call.quote] or [
        logs.find(*messages.TIMEOUTS)[0].quote
    ]
    quotes += [hit.quote for hit in logs.find(messages.DUMP_SIGNAL) if hit.rank in absent][:1]
    quotes += [late.proof for late in stall.late[:1] if late.proof]
    calls = sorted((wait.call for wait in stall.waits), key=lambda call: call.op == UNKNOWN_OP)
    where = waiting_locations(stall)[:3]
    waited = (
        f"{ranks_with(waiting, 'was', 'were')} left waiting in {call_name(calls[0])}"
        if waiting
        else "a collective timed out"
    )
    numbers = sorted({wait.number for wait in stall.waits if wait.group == stall.waits[0].group} - {0})
    answered = {hit.rank for hit in logs.find(messages.DUMP_SIGNAL)} | {late.rank for late in stall.late if late.proof}
    if len(numbers) > 1 and not any(wait.call.op in ("send", "recv") for wait in stall.waits):
        summary = f"ranks timed out in different collectives of one group, numbers {numbers[0]} to {numbers[-1]}"
        odd = [next(wait.call.quote for wait in stall.waits if wait.number == number) for number in numbers[:3]]
        return Lead(
            summary,
            [quote for quote in odd if quote],
            ("collective-mismatch", "uneven-inputs", "shape-mismatch", "rank-stuck"),
            locations=where,
        )
    if absent and len(absent) <= len(waiting):
        # A barrier that never starts is not counted by the watchdog, so a rank in one looks like a rank in none.
        causes = ["rank-stuck", "slow-rank", "collective-mismatch", "uneven-inputs"]
        if logs.find(messages.BARRIER_WARNING):
            causes = ["collective-mismatch", "rank-stuck", "slow-rank", "uneven-inputs"]
        return Lead(
            f"{waited}, and {name_ranks(absent)} logged no timeout",
            quotes,
            causes,
            dict.fromkeys(causes, absent),
            where,
        )
    if absent and answered.issuperset(absent):
        causes = ["collective-mismatch", "uneven-inputs", "rank-stuck"]
        ranks = {"collective-mismatch": waiting, "uneven-inputs": waiting, "rank-stuck": absent}
        return Lead(f"{waited}, which {name_ranks(absent)} never started", quotes, causes, ranks, where)
    if numbers and numbers[0] <= _EARLY_COLLECTIVES and not logs.has_steps:
        transport = ("wrong-interface", "firewall") if messages.spans_hosts(logs) else ("p2p-broken",)
        return Lead(
            f"{waited}, one of the job's first collectives",
            quotes,
            (*transport[:1], "slow-rank", "collective-mismatch", *transport[1:], "rank-stuck"),
            locations=where,
        )
    if evidence.dumps and not absent:
        summary = f"{waited}, which every member had entered"
        return Lead(
            summary, quotes, ("ib-link-error", "gpu-fault", "collective-mismatch", "p2p-broken"), locations=where
        )
    causes = ["collective-mismatch", "slow-rank", "uneven-inputs", "rank-stuck"]
    return Lead(f"{waited}; these lines do not show what the other ranks were doing", quotes, causes, locations=where)


def _hang(logs: Logs, interrupt: Sequence[Quote]) -> Lead:
    """The last thing that was printed tells how far the job got."""
    last = [*interrupt, *(file.last_line for file in logs.files[:1] if file.last_line)]
    froze = "the job froze" if logs.hung else "the job was interrupted"
    ended = ["job-terminated"] if interrupt else []
    connected = [hit.quote for hit in logs.find(messages.NCCL_INIT) if hit.values["stage"] == "COMPLETE"]
    routes = {hit.values["route"]: hit.quote for hit in reversed(logs.find(messages.ROUTE))}
    in_script = ["collective-mismatch", "rank-stuck", "uneven-inputs"]
    if logs.has_steps:
        return Lead(
            f"{froze} after training had begun, with no error",
            last,
            [*in_script[:2], *ended, in_script[2], "slow-rank"],
        )
    if "P2P" in routes:
        busy = [hit.quote for hit in logs.find(messages.SMI_LOAD) if hit.values["load"] == "100"]
        links = [hit.quote for hit in logs.find(messages.TOPOLOGY) if "NV" not in hit.values["links"]]
        quotes = [routes["P2P"], *connected[-1:], *busy[:1], *links[:1]]
        return Lead(
            f"{froze} once NCCL had connected its GPUs by P2P, before any step was logged",
            quotes,
            ["p2p-broken", *in_script[:2], *ended],
        )
    if connected:
        by = {"SHM": " by shared memory, not P2P", "dir": " by shared memory, not P2P", "NET": " over the network"}
        how = next((by[route[:3]] for route in routes), "")
        across = ["wrong-interface", "firewall"] if len(logs.hosts) > 1 else []
        causes = ["p2p-broken", *across, *in_script, *ended]
        return Lead(f"{froze} after NCCL had connected{how}", [*list(routes.values())[:1], connected[-1]], causes)
    if logs.find(messages.BOOTSTRAP, messages.NCCL_INIT):
        causes = ["wrong-interface", "firewall", "rank-stuck", "p2p-broken", *ended]
        return Lead(
            f"{froze} while NCCL was still connecting",
            [*(hit.quote for hit in logs.find(messages.BOOTSTRAP)[:1]), *last],
            causes,
        )
    if logs.find(messages.MEMBER) and not logs.find(messages.ALL_MEMBERS):
        causes = ["world-size-mismatch", "master-unreachable", "firewall", *ended]
        return Lead(f"{froze} before all processes had joined", [logs.find(messages.MEMBER)[-1].quote], causes)
    causes = [*ended, *in_script[:2], "p2p-broken", "master-unreachable", "world-size-mismatch"]
    return Lead(f"{froze} with no error, and the log does not show how far it got", last, causes)


def _bare_exit(evidence: Evidence) -> Iterator[Lead]:
    """A launcher reports a failure whose reason is not in these files."""
    endings = [
        *((state.rank, state.ending) for state in evidence.ranks.values()),
        *((None, end) for end in evidence.unplaced),
    ]
    exits = [(rank, end) for rank, end in endings if end and end.kind == "exit" and end.code and end.quote]
    if exits and (quote := exits[0][1].quote):
        ranks = tuple(rank for rank, _ in exits if rank is not None)
        summary = (
            f"{name_ranks(ranks) if ranks else 'a process'} exited with code {exits[0][1].code}, and its error "
            "is not in these files"
        )
        causes = ["launcher-argument"] * (exits[0][1].code == 2) + ["rank-exception", "rank-exited"]
        yield Lead(summary, [quote], causes, dict.fromkeys(causes, ranks))
    for rank, end in endings:
        if end and end.kind == "signal" and end.code == _SIGABRT and end.quote:
            summary = (
                "a process aborted, as torch does after a timeout or an error, and the reason is not in these files"
            )
            causes = ["rank-signal", "collective-mismatch", "rank-stuck", "cuda-kernel-fault"]
            yield Lead(summary, [end.quote], causes, {"rank-signal": () if rank is None else (rank,)})
    for hit in evidence.logs.find(messages.EXCEPTION):
        if hit.values["type"].endswith("ChildFailedError"):
            yield Lead(
                "a worker failed, and the error is not in these files", [hit.quote], ("rank-exception", "rank-signal")
            )
