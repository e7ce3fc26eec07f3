"""Checks one Python file."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import cast

from rankdoctor.lint.python import masks
from rankdoctor.lint.python.balance import Imbalance, balance
from rankdoctor.lint.python.entry import dead_guards
from rankdoctor.lint.python.modules import FUNCTIONS, Module, statements_in
from rankdoctor.lint.python.program import Program
from rankdoctor.lint.python.trace import Event, Site, Trace
from rankdoctor.lint.python.values import Class, Function, Instance
from rankdoctor.lint.python.wording import finding_for, own_path
from rankdoctor.lint.text import Text
from rankdoctor.model.report import Finding
from rankdoctor.readers.source import name_of

_ONE_NODE = re.compile(r"""MASTER_ADDR["']\] *= *["'](localhost|127\.)|["']tcp://(localhost|127\.)""")
_SELECTS = re.compile(r"set_device|CUDA_VISIBLE_DEVICES")
_SET_DEVICE = 'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))'


def check_python(program: Program, path: str) -> tuple[list[Finding], list[Text]]:
    """The findings, and the files that they may point into."""
    module = program.open(path)
    findings = list(dead_guards(module))
    if not module.has_clues():
        return findings, [module.text]
    program.work = 0
    uses = program.global_ranks_as_devices
    uses.clear()
    traces = _traces(program, module)
    findings += [
        *map(finding_for, _imbalances(traces)),
        *_global_rank_as_device(module, uses),
        *_no_device(module, traces),
    ]
    events = [event for trace in traces for event in trace.events] if findings else []
    sites = [site for event in events for site in (*event.path, *(guard.site for guard in event.guards))]
    return findings, list({module.text, *(site.text for site in (*sites, *uses))})


def _traces(program: Program, module: Module) -> list[Trace]:
    """Of the top level, and of each function by itself and as it is called."""
    top = program.top_level(module)
    for function in _functions(module, module.tree.body, None):
        program.trace(function, {})
    called = [variants for key, variants in module.traces.items() if isinstance(key, FUNCTIONS)]
    traces = [trace for variants in called for trace in cast(dict[object, Trace], variants).values()]
    return [trace for trace in (*traces, top) if trace and trace.events]


def _functions(module: Module, body: Sequence[ast.stmt], owner: Class | None) -> Iterator[Function]:
    for node in statements_in(body):
        if isinstance(node, ast.ClassDef):
            yield from _functions(module, node.body, Class(module, node))
        elif isinstance(node, FUNCTIONS) and module.has_clues(node):
            is_static = any(name_of(one) in ("staticmethod", "classmethod") for one in node.decorator_list)
            yield Function(module, node, owner, Instance(owner) if owner and not is_static else None)


def _imbalances(traces: Sequence[Trace]) -> Iterator[Imbalance]:
    """One for each statement that parts the ranks."""
    balances = [balance(trace) for trace in traces]
    found = [one for each in balances for one in each.imbalances]
    answered = {
        event.path[start:] for each in balances for event in each.answered for start in range(1, len(event.path))
    }
    real = [one for one in found if one.event.path not in answered and not _is_half_of_a_pair(one, found)]
    seen: set[object] = set()
    for one in sorted(real, key=lambda one: (bool(one.event.only_if), not one.event.on_world, not one.always)):
        keys = {own_path(one.event, one.guard)[0], one.guard.site if one.guard else one.event.path[-1]}
        if not keys & seen:
            yield one
        seen |= keys


def _is_half_of_a_pair(one: Imbalance, found: Sequence[Imbalance]) -> bool:
    """As in `__enter__` and `__exit__`: another function makes the same call on exactly the other ranks."""

    def scope(site: Site) -> tuple[object, int]:
        return site.text, site.scope

    rest = frozenset(masks.RANKS) - one.callers
    return one.kind == "alone" and any(
        (other.kind, other.event.op, other.callers) == ("alone", one.event.op, rest)
        and other.guard
        and one.guard
        and scope(other.guard.site) != scope(one.guard.site)
        for other in found
    )


def _global_rank_as_device(module: Module, uses: dict[Site, bool]) -> Iterator[Finding]:
    if not uses or any(_is_for_one_node(text.content) for text in {module.text, *(site.text for site in uses)}):
        return
    always = any(uses.values())
    yield Finding(
        "invalid-device",
        "error" if always else "warning",
        "likely" if always else "possible",
        "the global rank is used as a GPU's number, which works on one node and fails on every further one",
        'Use the local rank: `int(os.environ["LOCAL_RANK"])`.',
        locations=tuple(site.text.at(site.line, "and here" * bool(index)) for index, site in enumerate(list(uses)[:4])),
    )


def _is_for_one_node(source: str) -> bool:
    return bool(_ONE_NODE.search(source)) or ("spawn(" in source and "node" not in source.lower())


def _no_device(module: Module, traces: Sequence[Trace]) -> Iterator[Finding]:
    """A function's caller may have chosen the GPU, so the longest trace that holds a call speaks for it."""
    verdicts: dict[Site, tuple[Event, Event, Event | None] | None] = {}
    for trace in sorted(traces, key=lambda trace: max(len(event.path) for event in trace.events)):
        start = next((event for event in trace.events if event.nccl), None)
        needy = next((event for event in trace.events if event.needs_device and event.on_world), None)
        select = next((event for event in trace.events if event.op == "select"), None)
        if start and needy:
            is_late = select is None or trace.events.index(select) > trace.events.index(needy)
            verdicts[needy.path[-1]] = (start, needy, select) if is_late else None
    for start, needy, select in filter(None, verdicts.values()):
        sites = (start.path[-1], needy.path[-1])
        if select or not any(_SELECTS.search(_without_comments(text.content)) for text in (module.text, sites[0].text)):
            places = [sites[1].text.at(sites[1].line), sites[0].text.at(sites[0].line, "NCCL is chosen here")]
            places += [select.path[-1].text.at(select.path[-1].line, "this comes too late")] if select else []
            summary = f"`{needy.name}` runs on NCCL before a GPU is selected, so every rank of a node uses GPU 0"
            fix = f"Call `{_SET_DEVICE}` before `init_process_group`."
            yield Finding("duplicate-gpu", "error", "likely", summary, fix, locations=tuple(places))
            return


def _without_comments(source: str) -> str:
    return re.sub(r"#.*", "", source)
