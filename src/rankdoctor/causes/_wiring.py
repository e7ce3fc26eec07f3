"""Findings about how the nodes of a live job find each other. Each belongs to the cause whose id it carries."""

from collections import Counter
from collections.abc import Iterable, Iterator

from rankdoctor.model.report import Confidence, Finding, Quote, Severity
from rankdoctor.model.text import count_of, name_hosts, rank_ranges
from rankdoctor.model.wiring import Contact, Layout, Wiring

_MOST_HOSTS = 4


def head_count(wiring: Wiring) -> Iterator[Finding]:
    layouts = [layout for layout in wiring.layouts if layout.most_nodes]
    if not layouts:
        return
    master = next((layout for layout in layouts if layout.node_rank == 0), layouts[0])
    numbers = Counter(layout.node_rank for layout in layouts if layout.node_rank is not None)
    if twins := [layout for layout in layouts if numbers[layout.node_rank or 0] > 1]:
        same = [layout for layout in twins if layout.node_rank == twins[0].node_rank]
        fix = (
            f"Give each node its own --node-rank, from 0 to {master.most_nodes - 1}. In a batch script, "
            "$SLURM_PROCID is always 0 unless the shell that srun starts is the one to expand it."
        )
        yield _counting("error", "certain", f"{_hosts(same)} each take node rank {same[0].node_rank}", fix, same)
    elif extra := [layout for layout in layouts if (layout.node_rank or 0) >= master.most_nodes]:
        summary = (
            f"{extra[0].host} has node rank {extra[0].node_rank}, but the job has {count_of(master.most_nodes, 'node')}"
        )
        fix = "Give every node the same --nnodes, and node ranks that count from 0."
        yield _counting("error", "certain", summary, fix, [*extra, master])
    elif odd := [layout for layout in layouts if _nnodes(layout) != _nnodes(master)]:
        summary = f"{_hosts(odd)} passed --nnodes {_nnodes(odd[0])}, but {master.host} passed {_nnodes(master)}"
        summary += f", and only {len(layouts)} have arrived" if wiring.waited_s else ""
        fix = f"Give every node the same --nnodes. torchrun does not check, and goes by {master.host}'s."
        yield _counting("warning", "certain", summary, fix, [*odd, master])
    elif wiring.waited_s and len(layouts) < master.fewest_nodes:
        yield _missing(layouts, master, set(numbers), wiring.waited_s)


def _missing(layouts: list[Layout], master: Layout, arrived: set[int], waited_s: float) -> Finding:
    absent = set(range(min(master.most_nodes, 1 << 16))) - arrived
    who = f"node rank{'s' * (len(absent) > 1)} {rank_ranges(absent)}" if arrived else "the others"
    summary = f"{len(layouts)} of {master.fewest_nodes} nodes have arrived; waiting for {who} for {waited_s:.0f} s"
    fix = (
        f"If no node is still starting, run the same command on {who} (under SLURM, through srun) and check that "
        f"each can reach {master.master}:{master.port}; or lower --nnodes to {len(layouts)}."
    )
    return _counting("warning", "possible", summary, fix, layouts, blame=False)


def _counting(
    severity: Severity, confidence: Confidence, summary: str, fix: str, layouts: list[Layout], blame: bool = True
) -> Finding:
    quotes = [
        Quote(layout.host, None, f"--nnodes {_nnodes(layout)}{_node_rank(layout)}") for layout in layouts[:_MOST_HOSTS]
    ]
    hosts = tuple(sorted({layout.host for layout in layouts})) if blame else ()
    return Finding("world-size-mismatch", severity, confidence, summary, fix, hosts=hosts, evidence=tuple(quotes))


def _nnodes(layout: Layout) -> str:
    elastic = layout.fewest_nodes != layout.most_nodes
    return f"{layout.fewest_nodes}:{layout.most_nodes}" if elastic else str(layout.most_nodes)


def _node_rank(layout: Layout) -> str:
    return "" if layout.node_rank is None else f" --node-rank {layout.node_rank}"


def _hosts(layouts: Iterable[Layout]) -> str:
    return name_hosts(layout.host for layout in layouts)


def unreachable_master(contact: Contact | None) -> Iterator[Finding]:
    if contact is None or contact.reason not in ("refused", "no-route", "silent") or contact.master_is_loopback:
        return
    layout = contact.layout
    where = f"{layout.master}:{layout.port}"
    if contact.master_is_here and not layout.hosts_store:
        if layout.node_rank is None:
            fix = (
                "torchrun hosts the store only if the endpoint is this host's name or what that resolves to. "
                "On this node, pass --rdzv-conf is_host=1."
            )
        else:
            fix = f"Give this node --node-rank 0 instead of {layout.node_rank}, or make --master-addr node 0's address."
        summary = f"{layout.master} is this node, but this node does not take itself for the master, and none listens"
        yield _contacting("master-unreachable", "likely", summary, fix, contact)
    elif contact.reason == "refused":
        fix = f"Unless the master is still starting, check that it runs, has node rank 0 and uses port {layout.port}."
        yield _contacting("master-unreachable", "possible", f"nothing listens at {where}", fix, contact)
    else:
        how = "there is no route to" if contact.reason == "no-route" else "there is no answer from"
        fix = f"Check that {layout.master} is node 0's address on a network that all nodes share, and open the port."
        yield _contacting("master-unreachable", "likely", f"{how} the master at {where}", fix, contact)


def unusable_name(contact: Contact | None) -> Iterator[Finding]:
    if contact is None:
        return
    master = contact.layout.master
    if contact.reason == "unresolved":
        fix = f"Use the master's IP address, or add {master} to /etc/hosts or DNS on every node."
        yield _contacting("hostname-resolution", "likely", f"the master's name {master} does not resolve", fix, contact)
    elif contact.master_is_loopback and not contact.layout.hosts_store:
        summary = f"the master's address {master} is loopback on this node, and no master listens here"
        fix = "Give every node the address of node 0 on the network that they share, with --master-addr."
        yield _contacting("hostname-resolution", "likely", summary, fix, contact)


def foreign_listener(contact: Contact | None) -> Iterator[Finding]:
    if contact and contact.reason == "not-a-store":
        layout = contact.layout
        summary = f"something that is not a torch store listens at {layout.master}:{layout.port}"
        yield _contacting("port-in-use", "likely", summary, "Give every node another, free port.", contact)


def _contacting(cause: str, confidence: Confidence, summary: str, fix: str, contact: Contact) -> Finding:
    layout = contact.layout
    tried = f"has tried {layout.master}:{layout.port} for {contact.seconds:.0f} s, with --nnodes {_nnodes(layout)}"
    quote = Quote(layout.host, None, tried + _node_rank(layout))
    return Finding(cause, "warning", confidence, summary, fix, hosts=(layout.host,), evidence=(quote,))
