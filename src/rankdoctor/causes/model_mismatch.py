"""Ranks wrap different models in DDP."""

from collections.abc import Iterator
from itertools import zip_longest

from rankdoctor.causes._calls import RERUN_GUARDED, culprits_first, first_call, place_of
from rankdoctor.causes._divergence import divergence_finding
from rankdoctor.causes._parting import kind_of
from rankdoctor.model.calls import Call
from rankdoctor.model.cause import Cause
from rankdoctor.model.evidence import Evidence
from rankdoctor.model.report import Finding
from rankdoctor.model.text import count_of, name_ranks

ID = "model-mismatch"


def detect(evidence: Evidence) -> Iterator[Finding]:
    divergence = evidence.divergence
    if divergence is None or kind_of(evidence) != "model":
        return
    sides = culprits_first(divergence)
    few, many = name_ranks(sides[0]), name_ranks(sides[-1])
    odd, usual = first_call(sides[0]), first_call(sides[-1])
    fix = (
        f"Build the same model on every rank before DDP{place_of(odd.stack)}: take sizes and the choice of frozen "
        "layers from shared settings, or broadcast them from rank 0, not from a rank's own data."
    )
    yield divergence_finding(evidence, ID, f"DDP was given different models: {_difference(odd, few, usual, many)}", fix)


def _difference(odd: Call, few: str, usual: Call, many: str) -> str:
    if odd.op != "verify_model":
        if odd.dtype != usual.dtype:
            return f"the weights are {odd.dtype} on {few} but {usual.dtype} on {many}"
        return f"parameters and buffers hold {odd.elements:,} elements on {few} but {usual.elements:,} on {many}"
    if len(odd.parameters) != len(usual.parameters):
        only = sorted({name for name, _ in odd.parameters} ^ {name for name, _ in usual.parameters})
        example = f" (only one side trains {only[0]})" if only else ""
        counted = count_of(len(odd.parameters), "trainable tensor")
        return f"{counted} on {few} but {len(usual.parameters)} on {many}{example}"
    for mine, theirs in zip_longest(odd.parameters, usual.parameters):
        if mine[1] != theirs[1]:
            return f"{mine[0]} has shape {list(mine[1])} on {few} but {list(theirs[1])} on {many}"
    return f"the parameters' shapes on {few} are not those on {many}"


CAUSE = Cause(
    id=ID,
    title="ranks wrap different models in DDP",
    detect=detect,
    what="""
        DDP needs the same trainable parameters, in the same order and shapes, on every rank. They differ when a size
        comes from a rank's own shard (a vocabulary, a number of classes), or when layers are added or frozen on some
        ranks only.""",
    confirm="""
        Print `[(n, p.shape) for n, p in model.named_parameters() if p.requires_grad]` on each rank just before DDP.
        torch's message "DDP expects same model ... inconsistent 0 params" alone does not confirm it: it also follows
        from any earlier mismatch or timeout.""",
    workaround="""
        Fix the sizes in the configuration at an upper bound. The unused rows cost memory.""",
    cure="""
        Derive the model from settings that all ranks share, or compute them on rank 0 and send them with
        broadcast_object_list before building it.""",
    next_steps=(RERUN_GUARDED,),
    precedence=30,
)
