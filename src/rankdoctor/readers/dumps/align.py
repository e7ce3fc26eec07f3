"""Lines the dumps up: the first call on which ranks differ, or else who waits for whom."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rankdoctor.match.collectives import compare
from rankdoctor.model.calls import UNKNOWN_OP, Call, Divergence, Group, History
from rankdoctor.model.report import Quote
from rankdoctor.model.text import count_of
from rankdoctor.model.waits import Cycle, LateRank, Stall, Wait
from rankdoctor.readers.dumps.load import Dump, Entry
from rankdoctor.readers.limits import MOST_RANKS

_CALLS_BEFORE = 64
_NEEDS_EVERYONE = ("all_reduce", "all_gather", "reduce_scatter", "barrier")


def _signature(call: Call) -> tuple[str, int | None, str | None]:
    return call.op, call.size, call.dtype


class Alignment:
    def __init__(self, dumps: Sequence[Dump]) -> None:
        self._dumps = {dump.rank: dump for dump in dumps}
        self._groups = _groups(dumps)
        self._positions: dict[tuple[str, int], dict[int, Entry]] = defaultdict(dict)
        self._reached: dict[str, dict[int, int]] = defaultdict(dict)
        shifted = {group for dump in self._dumps.values() for group in _shifted_groups(dump)}
        for rank, dump in self._dumps.items():
            for entry in dump.entries:
                if not entry.is_p2p and entry.group not in shifted:
                    self._positions[entry.group, entry.number][rank] = entry
                    self._reached[entry.group][rank] = entry.number

    @property
    def missing(self) -> list[int]:
        """The members of some group that left no dump."""
        members = {rank for group in self._groups.values() for rank in group.members}
        return sorted(members - set(self._dumps))

    def histories(self) -> dict[Group, dict[int, History]]:
        calls: dict[str, dict[int, dict[int, Call]]] = defaultdict(lambda: defaultdict(dict))
        for (name, number), entries in self._positions.items():
            for rank, entry in entries.items():
                calls[name][rank][number] = entry.call
        waits_at = {
            (entry.group, rank): entry.number
            for rank in self._dumps
            for entry in self._unfinished(rank)[:1]
            if not entry.is_p2p
        }
        return {
            self._groups[name]: {
                rank: History(self._reached[name][rank], made, waits_at.get((name, rank), 0))
                for rank, made in ranks.items()
            }
            for name, ranks in calls.items()
        }

    def all_waits(self) -> tuple[Wait, ...]:
        return tuple(self._waits({rank: entries for rank in self._dumps if (entries := self._unfinished(rank))}))

    def divergence(self) -> Divergence | None:
        odd = [
            (min(entry.created_ns for entry in entries.values()), position)
            for position, entries in self._positions.items()
            if len({(entry.call.op, entry.call.size, entry.call.dtype) for entry in entries.values()}) > 1
        ]
        for _, (name, number) in sorted(odd):
            calls = {rank: self._quoted(rank, entry) for rank, entry in self._positions[name, number].items()}
            if found := compare(self._groups[name], number, calls):
                before = {rank: self._before(rank, name, number) for rank in calls}
                return replace(found, culprits=found.culprits or self._unusual(found), before=before)
        return None

    def _before(self, rank: int, name: str, number: int) -> tuple[Call, ...]:
        entries = self._dumps[rank].entries
        return tuple(entry.call for entry in entries if entry.group == name and entry.number < number)[-_CALLS_BEFORE:]

    def _unusual(self, divergence: Divergence) -> tuple[int, ...]:
        """On a tie, the side whose call the job never makes elsewhere, if the other's is routine."""
        made = Counter(_signature(entry.call) for dump in self._dumps.values() for entry in dump.entries)
        novel = [side for side in divergence.sides if made[_signature(side[min(side)])] == len(side)]
        return tuple(sorted(novel[0])) if len(novel) == 1 else ()

    def waiting(self, seconds: float) -> Stall | Cycle | None:
        """Follow the waits to the ranks that wait for nobody. Other groups block only because those do."""
        unfinished = {rank: entries for rank in self._dumps if (entries := self._unfinished(rank))}
        stranded = self._stranded(unfinished)
        blocked = {rank: entries for rank, entries in unfinished.items() if rank not in stranded}
        waits = sorted(self._waits(blocked), key=lambda wait: blocked[wait.rank][0].created_ns)
        free = {needs: {rank for rank in needs if rank not in blocked} for needs in {wait.needs for wait in waits}}
        roots = [wait for wait in waits if wait.needs and len(free[wait.needs]) == len(wait.needs)]
        roots = [wait for wait in roots if wait.call.op not in ("send", "recv")] or roots
        roots = roots or [wait for wait in waits if free[wait.needs]]
        if not roots:
            if cycle := _in_a_cycle(waits):
                return Cycle(cycle)
            own = [
                Wait(rank, self._quoted(rank, entry), self._groups[entry.group], ()) for rank, entry in stranded.items()
            ]
            return Stall((), tuple(waits or own), seconds, fatal=True) if unfinished else None
        late = set(stranded).union(*(free[needs] for needs in {wait.needs for wait in roots}))
        # A rank whose own dump shows it short is proof; one with no dump may only have failed to write it.
        late = late & set(self._dumps) or free[roots[0].needs]
        # The call that was missed first is the one to show; the late ranks' other groups reach theirs afterwards.
        first = next((wait for wait in roots if late.intersection(wait.needs)), roots[0])
        if late <= {*first.needs, *stranded}:
            roots = [wait for wait in roots if wait.group is first.group]
        found = tuple(self._late(rank, stranded.get(rank)) for rank in sorted(late))
        return Stall(found, tuple(sorted(roots, key=lambda wait: wait.rank)), seconds, fatal=True)

    def _waits(self, blocked: dict[int, list[Entry]]) -> Iterator[Wait]:
        absent: dict[tuple[str, int], tuple[int, ...]] = {}
        for rank, entries in blocked.items():
            entry = entries[0]
            if not entry.is_p2p and (entry.group, entry.number) not in absent:
                absent[entry.group, entry.number] = self._absent(entry)
            needs = self._peers(rank, entries, blocked) if entry.is_p2p else absent[entry.group, entry.number]
            yield Wait(rank, self._quoted(rank, entry), self._groups[entry.group], needs)

    def _stranded(self, unfinished: dict[int, list[Entry]]) -> dict[int, Entry]:
        """Ranks still in a collective that a peer has finished. That took everyone, so they wait for their own GPU."""
        firsts = {rank: entries[0] for rank, entries in unfinished.items() if not self._dumps[rank].is_gloo}
        positions = {(entry.group, entry.number) for entry in firsts.values() if entry.call.op in _NEEDS_EVERYONE}
        passed = {position for position in positions if self._was_finished(*position)}
        return {rank: entry for rank, entry in firsts.items() if (entry.group, entry.number) in passed}

    def _was_finished(self, name: str, number: int) -> bool:
        entries = self._positions.get((name, number), {})
        beyond = [rank for rank, reached in self._reached.get(name, {}).items() if reached >= number]
        return any(rank not in entries or not entries[rank].pending for rank in beyond)

    def _unfinished(self, rank: int) -> list[Entry]:
        dump = self._dumps[rank]
        if not dump.is_gloo:
            return [entry for entry in dump.entries if entry.pending]
        # Gloo records a call that timed out as it records one that finished.
        return [entry for entry in dump.entries[-1:] if entry.pending or set(self._absent(entry)) & set(self._dumps)]

    def _absent(self, entry: Entry) -> tuple[int, ...]:
        if entry.group not in self._reached:
            return ()
        reached = self._reached[entry.group]
        return tuple(rank for rank in self._groups[entry.group].members if reached.get(rank, -1) < entry.number)

    def _peers(self, rank: int, entries: list[Entry], blocked: dict[int, list[Entry]]) -> tuple[int, ...]:
        """The peers of a rank's unfinished sends and receives that have not posted the other half."""
        name, members = entries[0].group, self._groups[entries[0].group].members
        peers = set()
        for entry in entries:
            if entry.group == name and entry.call.root is not None and entry.call.root < len(members):
                peer = members[entry.call.root]
                theirs = [other.call for other in blocked.get(peer, []) if other.group == name]
                if not any(call.op != entry.call.op and members[call.root or 0 :][:1] == (rank,) for call in theirs):
                    peers.add(peer)
        return tuple(sorted(peers))

    def _late(self, rank: int, stranded_in: Entry | None) -> LateRank:
        dump = self._dumps.get(rank)
        if dump is None:
            return LateRank(
                rank, "unknown", progressing=False, proof=Quote(f"rank {rank}", None, "left no readable dump")
            )
        if stranded_in:
            proof = Quote(dump.name, None, f"its GPU never finished what its peers did: {self._described(stranded_in)}")
            return LateRank(rank, "unknown", progressing=False, stack=stranded_in.call.stack, proof=proof)
        if not dump.entries:
            return LateRank(
                rank, "unknown", progressing=False, proof=Quote(dump.name, None, "records no unfinished call")
            )
        last = dump.entries[-1]
        proof = Quote(dump.name, None, f"its last call was {self._described(last)}")
        return LateRank(rank, "unknown", progressing=False, stack=last.call.stack, proof=proof)

    def _quoted(self, rank: int, entry: Entry) -> Call:
        members, peer = self._groups[entry.group].members, entry.call.root
        root = members[peer] if peer is not None and peer < len(members) else None
        return replace(entry.call, root=root, quote=Quote(self._dumps[rank].name, None, self._described(entry)))

    def _described(self, entry: Entry) -> str:
        call = entry.call
        where = "the default group" if self._groups[entry.group].is_default else f"group {entry.group}"
        size = f" of {count_of(call.elements, 'element')}" if call.size is not None and call.elements else ""
        what = "a batch" if call.op == UNKNOWN_OP else call.op
        kind = "transfer" if entry.is_p2p else "collective"
        return f"{kind} {entry.number} on {where}: {what}{size}{f' ({call.dtype})' if call.dtype else ''}"


def _in_a_cycle(waits: list[Wait]) -> tuple[Wait, ...]:
    """What is left after dropping, again and again, those who wait for none of the rest or hold none of them up."""
    while True:
        waiting = {wait.rank for wait in waits}
        needed = set[int]().union(*{wait.needs for wait in waits})
        kept = [wait for wait in waits if wait.rank in needed and not waiting.isdisjoint(wait.needs)]
        if len(kept) == len(waits):
            return tuple(sorted(kept, key=lambda wait: wait.rank))
        waits = kept


def _groups(dumps: Sequence[Dump]) -> dict[str, Group]:
    """Gloo and some versions of NCCL list no members under a group's name. The dumps then stand in."""
    listed = {name: config for dump in dumps for name, config in dump.groups.items()}
    users: dict[str, set[int]] = defaultdict(set)
    for dump in dumps:
        for name in {entry.group for entry in dump.entries}:
            users[name].add(dump.rank)
    members = {name: _members(ranks) for name, (_, ranks) in listed.items()}
    world = 1 + max(*(dump.rank for dump in dumps), *(max(ranks, default=0) for ranks in members.values()), 0)
    groups = {}
    for name in {*listed, *users}:
        description, _ = listed.get(name, ("", ""))
        is_default = description == "default_pg" or name == "0"
        unlisted = range(world) if is_default else sorted(users[name])
        groups[name] = Group(name, members.get(name) or tuple(unlisted), is_default)
    return groups


def _members(printed: str) -> tuple[int, ...]:
    return tuple(rank for rank in map(int, re.findall(r"\d{1,18}", printed)) if rank < MOST_RANKS)


def _shifted_groups(dump: Dump) -> Iterator[str]:
    """Groups in which a batch of sends and receives took a collective's number, so ranks cannot be compared."""
    last: dict[str, Entry] = {}
    for entry in dump.entries:
        before = last.get(entry.group)
        if before and before.is_p2p and not entry.is_p2p and entry.call.op == UNKNOWN_OP:
            yield entry.group
        last[entry.group] = entry
