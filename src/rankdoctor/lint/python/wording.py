"""Turns an imbalance into a finding."""

from rankdoctor.lint.python import masks
from rankdoctor.lint.python.balance import Imbalance
from rankdoctor.lint.python.trace import Event, Guard, Site
from rankdoctor.model.report import MOST_LOCATIONS, Finding, Location
from rankdoctor.model.text import shorten

_WHO = {
    frozenset({0}): "rank 0",
    frozenset(masks.RANKS[1:]): "the ranks other than 0",
    frozenset(masks.RANKS[:: masks.PER_NODE]): "the first rank of each node",
    frozenset(masks.RANKS[: masks.PER_NODE]): "the first node",
    frozenset(masks.RANKS[-1:]): "the last rank",
}
_NOTES = {
    "test": "the ranks part here",
    "decorator": "the other ranks skip this function",
    "first": "the other ranks wait here at a barrier",
    "return": "some ranks return here",
    "break": "some ranks leave the loop here",
    "continue": "some ranks skip the rest of the step here",
    "exit": "some ranks exit here",
}
_WHAT = {
    "forward": "the forward of the wrapped `{}`",
    "backward": "a backward pass, which reduces gradients,",
    "wrap": "`{}`, which synchronises the model,",
}
_TOGETHER = "Make the decision on every rank, or broadcast it first, so that all ranks leave together."
_FIXES = {
    "forward": "Run it on every rank. Under DDP one rank can also use the unwrapped model: `model.module`.",
    "new_group": "Call it on every rank and in the same order, including on ranks that are not members.",
    "backward": "Run it on every rank. To skip a batch, decide together, or multiply the loss by zero.",
    "state_dict": "Collect the state on every rank, and keep only the writing of the file under the rank test.",
}
_NAME_WIDTH = 60


def finding_for(one: Imbalance) -> Finding:
    path = own_path(one.event, one.guard)
    cause, summary, fix = _said(one, path)
    doubt = _doubt(one)
    places = [_at(path[0])]
    if one.guard and one.guard.site != path[0]:
        places.append(_at(one.guard.site, _NOTES[one.guard.kind]))
    if len(path) > 1:
        places += [_at(site) for site in path[1:-1][-3:]] + [_at(path[-1], "the collective")]
    if one.other and (other := own_path(one.other, one.guard)[0]) not in (path[0], one.guard and one.guard.site):
        places.append(_at(other, "the other ranks call this"))
    odd = min(one.callers, frozenset(masks.RANKS) - one.callers, key=len)
    return Finding(
        cause,
        "warning" if doubt else "error",
        "possible" if doubt else "likely",
        f"{summary}; that is a fault if {doubt}" if doubt else summary,
        fix,
        ranks=(0,) if odd == {0} and one.same_ranks else (),
        locations=tuple(places[:MOST_LOCATIONS]),
    )


def own_path(event: Event, guard: Guard | None) -> tuple[Site, ...]:
    """The path from the function in which the ranks part."""
    if guard is None:
        return event.path[-1:]
    inside = [(site.text, site.scope) == (guard.site.text, guard.site.scope) for site in event.path]
    return event.path[inside.index(True) :] if True in inside else event.path[-2:]


def _at(site: Site, note: str = "") -> Location:
    return site.text.at(site.line, note)


def _what(event: Event) -> str:
    return _WHAT.get(event.op, "`{}`").format(shorten(event.name, _NAME_WIDTH))


def _said(one: Imbalance, path: tuple[Site, ...]) -> tuple[str, str, str]:
    event, other, guard, what = one.event, one.other, one.guard, _what(one.event)
    who = _WHO.get(one.callers, "some ranks") if one.same_ranks else "some ranks"
    if one.kind == "root":
        summary = f"the ranks give {what} different roots"
        return "collective-mismatch", summary, "Give every rank the same `src` or `dst`: the global rank of the root."
    if other and one.kind == "reduction":
        summary = f"{what} reduces with {event.reduction} on {who} and with {other.reduction} on the others"
        return "collective-mismatch", summary, "Use the same reduction on every rank."
    if guard and guard.kind == "first" and one.kind == "order":
        summary = f"{what} runs on the main process while the others still wait to enter this block"
        return "collective-mismatch", summary, "Move the collective out of the block."
    if other and one.kind == "order":
        summary = f"the ranks call the same collectives in different orders, starting with {what} on {who}"
        return "collective-mismatch", summary, "Make the calls outside the branches, or in the same order in both."
    summary = f"{what} is reached only on {who}"
    if other:
        summary += f", while the others call {_what(other).rstrip(',')}"
    if guard and guard.kind == "exit":
        return "rank-exited", f"{summary}: the others have exited", _TOGETHER
    if event.op == "init":
        return (
            "world-size-mismatch",
            summary,
            "Call it on every rank: the others wait until the whole world has joined.",
        )
    if guard and guard.kind in ("break", "continue"):
        return "collective-mismatch", summary, _TOGETHER
    place = {"return": "above the `return`", "decorator": "out of the decorated function"}
    move = place.get(guard.kind if guard else "", "out of the rank test")
    return "collective-mismatch", summary, _FIXES.get(event.op, f"Call it on every rank, or on none: move it {move}.")


def _doubt(one: Imbalance) -> str:
    if one.event.only_if:
        return one.event.only_if
    if not one.event.on_world:
        return "its group has other members"
    if one.guard and not one.guard.sure:
        return "the test comes out differently between ranks"
    if one.needs_nodes:
        return f"the job has more than one node or more than {masks.PER_NODE} ranks"
    return "" if one.always else "this happens in a run: it depends on other tests as well"
