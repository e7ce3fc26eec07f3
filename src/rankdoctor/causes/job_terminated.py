"""The job is ended from outside."""

from collections.abc import Iterator

from rankdoctor.causes._calls import locate, merged
from rankdoctor.causes.rank_signal import signal_name
from rankdoctor.model.cause import Cause
from rankdoctor.model.evidence import Evidence
from rankdoctor.model.report import Finding, Quote

ID = "job-terminated"

_ADVICE = {
    "SIGINT": "Someone pressed Ctrl-C. If the job seemed frozen, the lines above show where each rank was.",
    "SIGHUP": "The terminal was closed. Start long jobs in tmux or with sbatch; torchrun does not honour nohup.",
}


def detect(evidence: Evidence) -> Iterator[Finding]:
    if evidence.terminated_by is None or evidence.stall or evidence.cycle:
        return
    name = signal_name(evidence.terminated_by)
    places = [
        place
        for rank, state in sorted(evidence.ranks.items())
        for place in locate([rank], state.last_seen, "last seen")
    ]
    yield Finding(
        cause=ID,
        severity="error",
        confidence="certain",
        summary=f"the job was ended from outside by {name}",
        fix=_ADVICE.get(name, f"Find what sent {name}: a time limit, a pre-emption or a person."),
        locations=merged(places),
        evidence=(Quote("launcher", None, f"received {name}"),),
    )


CAUSE = Cause(
    id=ID,
    title="the job is ended from outside",
    detect=detect,
    what="""
        A time limit, a pre-emption, scancel, Ctrl-C or a closed terminal signals the launcher, which ends every rank.
        The tracebacks that follow show only where each rank happened to be.""",
    confirm="""
        torchrun prints "Received N death signal": 1 is a closed terminal, 2 is Ctrl-C and 15 is a scheduler or `kill`.
        Under SLURM, `sacct -j JOB -o state,elapsed,timelimit` gives the reason.""",
    workaround="""
        Ask for more time, at the price of a longer wait in the queue. Start interactive jobs in tmux.""",
    cure="""
        Save checkpoints regularly and on SIGTERM, and resume from the latest at start-up.""",
    next_steps=("sacct -j <job id> -o state,elapsed,timelimit",),
    precedence=70,
)
