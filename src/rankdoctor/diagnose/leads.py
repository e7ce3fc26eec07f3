"""What a timeout or a silent hang suggests, judged by who waited and by how far the job had got."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from rankdoctor.causes._calls import call_name
from rankdoctor.causes._stalls import waiting_locations
from rankdoctor.match.collectives import outvoted
from rankdoctor.model import messages
from rankdoctor.model.calls import UNKNOWN_OP
from rankdoctor.model.evidence import Evidence
from rankdoctor.model.logs import Logs
from rankdoctor.model.report import Location, Quote
from rankdoctor.model.text import name_ranks, ranks_with
from rankdoctor.model.waits import Stall, Wait

_EARLY_COLLECTIVES = 5


@dataclass(frozen=True)
class Lead:
    """Something that was seen, and the causes that would look like it, the likeliest first."""

    summary: str
    quotes: Sequence[Quote]
    causes: Sequence[str]
    ranks: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For some of the causes, the ranks that would be at fault."""
    locations: tuple[Location, ...] = ()


def timeout_lead(evidence: Evidence, stall: Stall) -> Lead:
    lead = _out_of_step(stall) or _some_absent(evidence.logs, stall) or _none_seen_absent(evidence, stall)
    waits = [wait.call.quote for wait in stall.waits[:2] if wait.call.quote]
    quotes = lead.quotes if len(lead.quotes) > 1 else [*waits, *lead.quotes]
    first_timeout = [hit.quote for hit in evidence.logs.find(*messages.TIMEOUTS)[:1]]
    return replace(lead, quotes=quotes or first_timeout, locations=waiting_locations(stall)[:3])


def _waited(stall: Stall) -> str:
    if not stall.waits:
        return "a collective timed out"
    call = min((wait.call for wait in stall.waits), key=lambda call: call.op == UNKNOWN_OP)
    return f"{ranks_with((wait.rank for wait in stall.waits), 'was', 'were')} left waiting in {call_name(call)}"


def _out_of_step(stall: Stall) -> Lead | None:
    by_number: dict[int, list[Wait]] = defaultdict(list)
    for wait in stall.waits:
        if wait.number and wait.group.name == stall.waits[0].group.name and wait.call.op not in ("send", "recv"):
            by_number[wait.number].append(wait)
    if len(by_number) < 2:
        return None
    summary = f"ranks timed out in different collectives of one group, numbers {min(by_number)} to {max(by_number)}"
    quotes = [quote for number in sorted(by_number)[:3] if (quote := by_number[number][0].call.quote)]
    causes = ("collective-mismatch", "uneven-inputs", "shape-mismatch", "rank-stuck")
    odd = outvoted([[wait.rank for wait in waits] for waits in by_number.values()])
    return Lead(summary, quotes, causes, dict.fromkeys(causes, odd))


def _some_absent(logs: Logs, stall: Stall) -> Lead | None:
    waiting, absent = tuple(wait.rank for wait in stall.waits), tuple(late.rank for late in stall.late)
    # A rank that answers the signal to dump, or leaves a dump, was alive and in this job.
    answers = {hit.rank: hit.quote for hit in logs.find(messages.DUMP_SIGNAL)}
    answers |= {late.rank: late.proof for late in stall.late if late.proof}
    quotes = [answers[rank] for rank in absent if rank in answers][:1]
    if absent and len(absent) <= len(waiting):
        causes = ["rank-stuck", "slow-rank", "collective-mismatch", "uneven-inputs"]
        # A barrier that never starts is not counted by the watchdog, so a rank in one looks like a rank in none.
        causes.sort(key=lambda cause: not (cause == "collective-mismatch" and logs.find(messages.BARRIER_WARNING)))
        summary = f"{_waited(stall)}, and {name_ranks(absent)} logged no timeout"
        return Lead(summary, quotes, causes, dict.fromkeys(causes, absent))
    if absent and all(rank in answers for rank in absent):
        ranks = {"collective-mismatch": waiting, "uneven-inputs": waiting, "rank-stuck": absent}
        return Lead(f"{_waited(stall)}, which {name_ranks(absent)} did not join", quotes, [*ranks], ranks)
    return None


def _none_seen_absent(evidence: Evidence, stall: Stall) -> Lead:
    logs, waited = evidence.logs, _waited(stall)
    first = min((wait.number for wait in stall.waits), default=0)
    if 0 < first <= _EARLY_COLLECTIVES and not logs.has_steps:
        transport = ["wrong-interface", "firewall"] if messages.spans_hosts(logs) else ["p2p-broken"]
        causes = [transport[0], "slow-rank", "collective-mismatch", *transport[1:], "rank-stuck"]
        return Lead(f"{waited}, one of the job's first collectives", (), causes)
    knows_every_rank = evidence.dumps or logs.find(messages.NCCL_INIT)
    if knows_every_rank and not stall.late and len(stall.waits) >= len(evidence.ranks):
        # Neither logs nor dumps record a root, and watchdog lines give no dtype.
        in_script = ["collective-mismatch"] + ["shape-mismatch"] * (not evidence.dumps)
        return Lead(f"{waited}, and no rank is missing", (), [*in_script, "ib-link-error", "gpu-fault", "p2p-broken"])
    causes = ["collective-mismatch", "slow-rank", "uneven-inputs", "rank-stuck"]
    return Lead(f"{waited}; these lines do not show what any other ranks were doing", (), causes)


def hang_lead(logs: Logs, interrupt: Sequence[Quote]) -> Lead:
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
