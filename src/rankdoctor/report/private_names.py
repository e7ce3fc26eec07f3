"""Learns from a report which words are the names of its hosts and users, so that they can be replaced everywhere."""

import re
from collections.abc import Iterable, Iterator

from rankdoctor.model.report import Report
from rankdoctor.report.texts import texts_in

_HOST = r"(?<![\w./@%-])([A-Za-z0-9][\w.-]{0,252}(?<![.-]))"
_HOST_PLACES = (
    rf"{_HOST}:\d+:\d+ \[\d+\] ",  # NCCL
    rf"{_HOST}<\d+>",
    rf"\[{_HOST}(?::\d+(?:\]| *:\d)|\]:\d)",  # Open MPI, UCX, c10d
    rf"\b(?:to|at|on|for|of|reach|tried|[Ee]ndpoint|peer) {_HOST}:\d{{2,5}}\b",
    rf"\b(?:to|of|for) \(['\"]?{_HOST}['\"]?, \d+\)",
    rf"(?i:\bhost(?:name)?|\bnode(?:_?name|list)?|_addr|-addr|[_-]endpoint|_ip)(?:=| +: |['\"]: ?)['\"]?{_HOST}",
    rf"\b(?:[Hh]ostname|[Hh]ost|[Nn]ode):? (?=['\"`]|[\w.]*[A-Za-z][\w.]*[\d-])['\"`]?{_HOST}",
    rf"(?:\d on node|validate to host|--master.addr|--rdzv.endpoint|main_process_ip(?: is)?) `?{_HOST}",
    rf"master's (?:name|address) {_HOST} (?:does not|is)",
    rf"\b(?:on|from) (?=[a-z][a-z0-9]*-[a-z0-9-]*\d){_HOST}",
    rf"srun: error: {_HOST}: task",
    rf"(?:connect to host |[Rr]esolve (?:host(?:name)?:? ['\"]?|['\"])){_HOST}",
    r"tcp://([A-Za-z][\w.-]*\w)",
    r"slurmstepd-([\w.-]+):",
    rf"\bON {_HOST} CANCELLED",
    rf"\bPid +\d+ on +{_HOST}",  # nccl-tests
    r"\bpod/([\w.-]+)",
    rf"\d\d:\d\d:\d\d\S* {_HOST} [\w-]+(?:\[\d+\])?: ",  # syslog
    rf"^{_HOST}(?: stopped answering| vanished|(?<=\d): )",  # ours, and pdsh
    r"\w@([A-Za-z][\w.-]*\w):[~/]",  # a shell's prompt
    rf"'{_HOST}_\d+_\d+'",  # torchrun's name for a node
)
_HOSTS_IN_CODE = (
    r"""['"]tcp://([A-Za-z][\w.-]*\w)""",
    r"""(?i:master_addr|\bhost(?:_?name)?)(?:['"][\],]?)? ?[=:]? ?['"]([A-Za-z][\w.-]*\w)['"]""",
)
"""Only literals: elsewhere in source, such a word is a variable."""
_USER_PLACES = (
    r"[/\\](?:home\w*|[Uu]sers?)[/\\]([\w.-]+)",
    r"(?<![\w.-])([a-z][\w.-]*)@[A-Za-z]",
    r"\b(?:[Uu]ser(?:_?name)?|USER|LOGNAME)['\"]? ?[=:] ?['\"]([\w.-]+)",
    r"(?<![\w/])~([a-z]\w+)(?:/|\s|$)",
)
_ANYONE = re.compile(
    r"localhost|master|main|head|worker|node|host|server|client|ranks?\d*|root|git|user|admin|ubuntu|runner|data|test|None"
    r"|stdin|the|all|any|this|an?|is|of|not?|[\d.]+|[a-f\d]{4}|cuda|gpu\d?|(?:eth|ib|lo|docker|bond)\d*|mlx\d\w*"
    r"|.*\.(?:py|cc?|cpp|cu|h|hpp|log|out|err|txt|sh|sbatch|ya?ml|json)",
    re.IGNORECASE,
)
"""Words that tell nothing about anyone, and whose loss would make the report unreadable."""
_NOT_HOST_SOURCES = re.compile(r"[ /\\]|_\d+$")


def hosts_in(report: Report, known: Iterable[str]) -> set[str]:
    found = [*known, *_matches(report, _HOST_PLACES)]
    found += [name for _, text in texts_in(report) for pattern in _HOSTS_IN_CODE for name in re.findall(pattern, text)]
    found += [text for field, text in texts_in(report) if field in ("hosts", "rank_hosts")]
    for route in report.inspection.routes if report.inspection else ():
        found += [route.source, route.target]
    quotes = [quote for finding in report.findings for quote in finding.evidence]
    found += [quote.source for quote in quotes if quote.line is None and not _NOT_HOST_SOURCES.search(quote.source)]
    return _telling([*found, *(name.partition(".")[0] for name in _telling(found))])


def users_in(report: Report, known: Iterable[str]) -> set[str]:
    return _telling([*known, *_matches(report, _USER_PLACES)])


def _matches(report: Report, patterns: Iterable[str]) -> Iterator[str]:
    texts = [text for field, text in texts_in(report) if field != "code"]
    for pattern in patterns:
        for text in texts:
            yield from re.findall(pattern, text)


def _telling(names: Iterable[str]) -> set[str]:
    return {name.lower() for name in names if len(name) > 1 and not _ANYONE.fullmatch(name)}
