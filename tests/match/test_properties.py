"""Seeded random programs: a proof is never found against a correct one, and one wrong call names its rank."""

import random

from match.programs import execute, legal_run, scene_of, simulate
from rankdoctor.diagnose.findings import diagnose
from rankdoctor.match.scene import weigh
from rankdoctor.watcher.court import is_proof


def test_no_moment_of_a_legal_program_is_a_proof():
    for seed in range(400):
        evidence = weigh(scene_of(simulate(seed, fault=False)), 10)
        assert not is_proof(evidence) and not evidence.cycle, seed


def test_one_wrong_call_names_its_rank():
    for seed in range(150):
        run = simulate(seed, fault=True)
        finding = diagnose(weigh(scene_of(run), 10))[0]
        assert (finding.ranks, finding.confidence) == ((run.culprit,), "certain"), seed


def test_a_cycle_is_found_exactly_when_reordered_calls_deadlock():
    deadlocks = 0
    for seed in range(150):
        rng = random.Random(seed)
        run = legal_run(rng)
        program = run.programs[rng.randrange(run.size)]
        index = rng.randrange(len(program))
        if index and program[index][0] != program[index - 1][0]:
            program[index - 1], program[index] = program[index], program[index - 1]
        execute(run, rng, 4000)
        stuck = any(run.finished[rank] < len(calls) for rank, calls in run.programs.items())
        deadlocks += stuck
        assert (weigh(scene_of(run), 10).cycle is not None) == stuck, seed
    assert deadlocks > 20


def test_a_late_rank_is_found_behind_any_chain_of_waits():
    for seed in range(100):
        rng = random.Random(seed)
        run = legal_run(rng)
        late = rng.randrange(run.size)
        everyone = run.programs[late][0]
        for program in run.programs.values():
            program.append(everyone)
        del run.programs[late][rng.randrange(len(run.programs[late])) :]
        stall = weigh(scene_of(execute(run, rng, 4000)), 10).stall
        assert [rank.rank for rank in stall.late] == [late], seed
