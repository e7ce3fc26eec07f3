"""A summary says of each rank only what is true of it."""

from rankdoctor.diagnose.findings import diagnose
from rankdoctor.model.calls import Call, Group
from rankdoctor.model.evidence import Evidence
from rankdoctor.model.waits import LateRank, Stall, Wait


def test_late_ranks_in_different_states_are_told_apart():
    late = (LateRank(1, "blocked", False), LateRank(2, "sleeping", False), LateRank(3, "blocked", False))
    wait = Wait(0, Call("barrier"), Group("", (0, 1, 2, 3), True, "gloo"), (1, 2, 3))
    (finding,) = diagnose(Evidence(stall=Stall(late, (wait,), 12)))
    assert finding.summary == "ranks 1,3 are blocked and rank 2 is sleeping; rank 0 has waited 12 s in barrier"
