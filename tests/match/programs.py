"""Random programs over several groups, run on a model of Gloo or NCCL and frozen at a random moment."""

import random
from dataclasses import dataclass, field, replace

from rankdoctor.model.calls import Call
from rankdoctor.model.snapshot import ChannelId, GroupId, Made, Members, Scene, Snapshot, Track
from rankdoctor.model.waits import LateRank

STREAM = 2


@dataclass
class Run:
    size: int
    backend: str
    programs: dict
    """Each rank's (channel, call) pairs, in order."""
    issued: dict = field(default_factory=dict)
    finished: dict = field(default_factory=dict)
    culprit: int | None = None


def random_call(rng, members):
    op = rng.choice(["all_reduce", "broadcast", "all_gather", "reduce", "barrier"])
    size = 0 if op == "barrier" else rng.choice([1, 8])
    root = rng.choice(members) if op in ("broadcast", "reduce") else None
    return Call(op, size, "float32" if size else None, "SUM" if "reduce" in op else None, root, size)


def legal_run(rng):
    """Every rank follows one global order of collectives, which can never deadlock."""
    size, backend = rng.randint(3, 7), rng.choice(["gloo", "nccl"])
    groups = [range(size), *(sorted(rng.sample(range(size), rng.randint(3, size))) for _ in range(rng.randint(1, 3)))]
    channels = [ChannelId(GroupId(1, str(name), 0), Members(members), backend) for name, members in enumerate(groups)]
    programs = {rank: [] for rank in range(size)}
    for channel in [channels[0], *rng.choices(channels, k=rng.randint(3, 25))]:
        call = random_call(rng, channel.members)
        for rank in channel.members:
            programs[rank].append((channel, call))
    return Run(size, backend, programs)


def position_of(program, index):
    return sum(channel == program[index][0] for channel, _ in program[: index + 1])


def can_finish(run, rank):
    program, index = run.programs[rank], run.finished[rank]
    channel, position = program[index][0], position_of(program, index)
    started = {peer: run.programs[peer][: min(run.finished[peer] + 1, run.issued[peer])] for peer in channel.members}
    return all(sum(other == channel for other, _ in calls) >= position for calls in started.values())


def execute(run, rng, steps):
    """A Gloo rank issues a call once the last has finished; an NCCL rank runs ahead."""
    run.issued, run.finished = dict.fromkeys(run.programs, 0), dict.fromkeys(run.programs, 0)
    for _ in range(steps):
        rank = rng.randrange(run.size)
        is_free = run.backend == "nccl" or run.issued[rank] == run.finished[rank]
        if is_free and run.issued[rank] < len(run.programs[rank]) and rng.random() < 0.6:
            run.issued[rank] += 1
        elif run.finished[rank] < run.issued[rank] and can_finish(run, rank):
            run.finished[rank] += 1
    return run


def simulate(seed, fault):
    rng = random.Random(seed)
    run = legal_run(rng)
    if fault:
        run.culprit = rng.randrange(run.size)
        index = rng.randrange(len(run.programs[run.culprit]))
        channel, call = run.programs[run.culprit][index]
        while (other := random_call(rng, channel.members)) == call:
            pass
        run.programs[run.culprit][index] = (channel, other)
    return execute(run, rng, 4000 if fault else rng.randrange(300))


def scene_of(run):
    """Every rank looks as if it had stood still for a minute, which is when a false proof is most tempting."""
    ranks = {}
    for rank, program in run.programs.items():
        tracks = {}
        for index, (channel, call) in enumerate(program[: run.issued[rank]]):
            track, at_ns = tracks.get(channel, Track()), 10 * (index + 1)
            made = Made(track.count + 1, replace(call, at_ns=at_ns), at_ns, STREAM if run.backend == "nccl" else 0)
            inside = made if run.backend == "gloo" and index == run.finished[rank] else None
            calls = {**track.calls, made.position: made}
            tracks[channel] = Track(
                made.position, made.position, calls, inside=inside, phase="waiting" if inside else ""
            )
        ranks[rank] = Snapshot(rank, "host", LateRank(rank, "blocked", False), 60.0, 60.0, (), tracks=tracks)
    return Scene(run.size, ranks)
