"""Some ranks run more steps than others."""

from collections.abc import Iterator
from dataclasses import replace

from rankdoctor.causes._calls import RERUN_GUARDED, call_name
from rankdoctor.causes._divergence import divergence_finding
from rankdoctor.causes._parting import forks, kind_of, paths, unfinished_loop
from rankdoctor.model.cause import Cause
from rankdoctor.model.evidence import Evidence
from rankdoctor.model.report import Finding
from rankdoctor.model.text import name_ranks, ranks_with

ID = "uneven-inputs"


def detect(evidence: Evidence) -> Iterator[Finding]:
    divergence = evidence.divergence
    if divergence is None or kind_of(evidence) != "uneven":
        return
    loop = unfinished_loop(evidence, divergence)
    assert loop is not None
    stepping, past = divergence.calls[loop.reached_by[0]], divergence.calls.get(loop.missed_by[0])
    skips = [
        fork
        for fork in forks(*paths(evidence, divergence))
        if fork.reached_by == loop.reached_by and fork.block.kind != "loop"
    ][:2]
    went_on = f"gone on to {call_name(past)}" if past else "finished"
    summary = (
        f"{ranks_with(loop.reached_by, 'was', 'were')} still in the loop at {loop.place}, in {call_name(stepping)}, "
        f"when {name_ranks(loop.missed_by)} had {went_on}"
    )
    remedy = "use DistributedSampler, or cut the data to a multiple of the world size"
    if stepping.via.startswith("ddp"):
        remedy += ", or wrap the loop in `with model.join():`"
    fix = f"Give every rank the same number of steps: {remedy}."
    if skips:
        kind = skips[0].block.kind
        what = {"try": "handler", "if": "test", "else": "test"}.get(kind, f"`{kind}`")
        fix = (
            f"If the {what} at {skips[0].place} skips a step on some ranks, all_reduce the condition so that "
            f"all skip together. Otherwise the ranks have different amounts of data: {remedy}."
        )
    culprits = divergence.culprits
    beyond = past or evidence.rank(loop.missed_by[0]).ending
    if stepping.via == "ddp-gradients" and beyond and stepping.step and (beyond.step or 0) >= stepping.step:
        # They ran the forward of this step, so they had its data.
        culprits = loop.missed_by
        summary = f"{name_ranks(culprits)} ran a forward whose backward reduced no gradients, so {summary}"
        fix = (
            f"Run backward through the model in every step on every rank{f': see {skips[0].place}' if skips else ''}. "
            "To ignore a batch, multiply its loss by 0 instead of skipping it or replacing it with a constant."
        )
    pointers = [fork.location(culprits) for fork in (*skips, loop)]
    yield replace(divergence_finding(evidence, ID, summary, fix, pointers), ranks=culprits)


CAUSE = Cause(
    id=ID,
    title="some ranks run more steps than others",
    detect=detect,
    advice="Give every rank the same number of steps: use DistributedSampler, and skip a batch on all ranks or on "
    "none.",
    what="""
        Each training step contains collectives. A rank with one batch more, or one that skips a batch or leaves the
        loop early, makes a different number of them. The fault surfaces at the end of the epoch, when its step meets
        another rank's barrier, or meets nothing because the others have finished.""",
    confirm="""
        Print the number of steps that each rank ran in the epoch, or run the job under `rankdoctor run`, which shows
        the loop and any `continue`, `break` or handler in it.""",
    workaround="""
        With DDP, wrap the loop in `with model.join():`. It costs one small all_reduce a step, and does not cover
        collectives of your own inside the loop.""",
    cure="""
        Shard with DistributedSampler, or stop all ranks at the shortest shard's length. To skip a bad batch, all_reduce
        a flag and skip on every rank, or run backward on a zero loss.""",
    next_steps=(RERUN_GUARDED,),
    precedence=30,
)
