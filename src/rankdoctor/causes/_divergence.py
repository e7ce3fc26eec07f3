"""The parts that every finding about a divergence shares."""

from collections.abc import Callable, Sequence

from rankdoctor.causes._calls import call_name, culprits_first, divergence_quotes, first_call, locate, side_locations
from rankdoctor.model.calls import Call, Divergence
from rankdoctor.model.evidence import Evidence
from rankdoctor.model.report import Finding, Location
from rankdoctor.model.text import name_ranks


def both_sides(divergence: Divergence, wording: Callable[[Call], str]) -> str:
    """`rank 0 <wording> while ranks 1-2 <wording>`, the smallest side first."""
    parts = [(len(side), f"{name_ranks(side)} {wording(first_call(side))}") for side in culprits_first(divergence)]
    if divergence.left:
        parts.append((len(divergence.left), f"{name_ranks(divergence.left)} had finished"))
    texts = [text for _, text in sorted(parts, key=lambda part: part[0])]
    if len(texts) > 3:
        texts = [texts[0], texts[-1], f"{len(texts) - 2} other sets of ranks differed again"]
    return f"{texts[0]} while {' and '.join(texts[1:])}"


def reached(call: Call) -> str:
    return f"{'reached' if call.via not in ('', 'object') else 'called'} {call_name(call)}"


def divergence_finding(
    evidence: Evidence,
    cause: str,
    summary: str,
    fix: str,
    pointers: Sequence[Location] = (),
    label: Callable[[Call], str] = call_name,
) -> Finding:
    """Show the smallest side, then the `pointers` to what caused it, then the largest side, then any others."""
    divergence = evidence.divergence
    assert divergence is not None
    sides = [side_locations(side, label(first_call(side)), 2) for side in culprits_first(divergence)]
    if divergence.left and (ending := evidence.rank(divergence.left[0]).ending):
        gone = tuple(locate(divergence.left, ending.stack, "left here" if ending.exact else "last seen here", 2))
        sides.insert(0 if len(divergence.left) <= len(divergence.sides[0]) else len(sides), gone)
    middle = [side[0] for side in sides[1:-1] if side]
    return Finding(
        cause=cause,
        severity="error" if divergence.proven else "warning",
        confidence="certain" if divergence.proven else "likely",
        summary=summary,
        fix=fix,
        ranks=divergence.culprits,
        locations=(*sides[0], *pointers, *(sides[-1] if len(sides) > 1 else ()), *middle),
        evidence=divergence_quotes(divergence),
    )
