"""Replaces what could identify a person or a cluster, or let someone in. Equal things get equal stand-ins."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rankdoctor.model.report import Report
from rankdoctor.report.private_names import hosts_in, users_in
from rankdoctor.report.texts import rewritten, texts_in
from rankdoctor.report.variables import HIDDEN, without_variables

_R = TypeVar("_R", bound=Report)
_Rule = tuple[str, str]
"""The kind of thing, or nothing for what is to be kept, and a pattern. Its group `it`, or else all of it, is meant."""

_PART = r"""[^\s/\\:'"`,;()\[\]{}<>|=]"""
_HEX = "[0-9a-fA-F]"
_SECRET_WORD = (
    r"(?i:token|secret|passw(?:or)?d|passphrase|credentials?|signature(?==)|cookie|(?<![a-z])(?:pwd|auth|sig(?==\w{9}))"
    r"|(?:api|access|private|secret|account|license|auth|wandb)[_-]?key)"
)
_FIRST: tuple[_Rule, ...] = (
    ("", rf"{HIDDEN}|rankdoctor causes [\w-]+"),
    ("", r"https://(?:(?:docs\.)?pytorch\.org|docs\.nvidia\.com|github\.com/(?:pytorch|NVIDIA))/[\w./#-]*"),
    ("", r"\b(?:pad|eos|bos|unk|sep|cls|mask)_token\b|No module named '[\w.]+'"),
    ("", r"(?<=keys: )/(?:default_pg|torchelastic|worker|\d)[\w/]*(?:, /torchelastic/role_info/\d+)*(?![\w./-])"),
    ("url", r"""(?i)(?<![\w+])(?!tcp://[^\s@]*(?!\S))[a-z][a-z0-9+]{1,15}://[^\s'"`]*[^\s'"`.,;)\]]"""),
    ("id", r"""\barn:aws[\w-]*:[^\s'"]*[^\s'".,;)]"""),
    ("secret", r"""\blogin\((?:key=|['"][^'"]*['"], ?)?['"](?P<it>[^'"]+)"""),
    ("secret", r"""(?i)\bAuthorization['"]?: ?['"]?\w+ (?P<it>[\w.+/=-]+)"""),
    ("secret", r"-----BEGIN [A-Z ]*KEY.*"),
    ("secret", rf"""{_SECRET_WORD}['"]?\]? ?[=:] ?(?P<quote>['"])(?P<it>(?:(?!(?P=quote)).)+)"""),
    ("secret", rf"""(?:{_SECRET_WORD}(?:=|: )|--[\w-]{{0,20}}{_SECRET_WORD}['",]* ['"]?)(?P<it>[^\s'",)]+)"""),
    ("secret", r"\b(?:Bearer|Basic) (?P<it>[\w.+/=-]{8,})"),
    ("secret", r"(?<![\w-])(?:hf_[A-Za-z0-9]{16}|(?:sk|glpat|xox\w)-[\w-]{12}|gh\w_\w{16}|github_pat_)[\w-]*"),
    ("secret", r"\b(?:A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|wandb_v1_\w+|eyJ[\w-]{8,}\.[\w.-]+)"),
)
_FOLDERS: tuple[_Rule, ...] = (
    ("folder", rf"(?<!{_PART})(?<![/\\>])(?P<it>(?:[A-Z]:|[/\\]*{_PART}+)(?:[/\\]+{_PART}+)*?)[/\\]+(?=\w+-packages)"),
    ("", rf"(?:site|dist)-packages(?:[/\\]+{_PART}+)*"),
    ("folder", rf"(?<=/dev/shm/){_PART}+(?:/{_PART}+)*(?=/{_PART})"),  # where users stage their data
    ("folder", rf"(?:\$\{{?[A-Z_]+\}}?/|(?<![\w:\\])\\\\+(?=\w\w))(?:{_PART}+[/\\]+)*{_PART}+(?=[/\\])"),
    (
        "",
        rf"(?<![\w./>])(?:/(?:dev|proc|sys|etc|usr/(?:local/)?(?:lib|bin|cuda)\w*|lib|lib64|bin)"
        rf"|(?:\.\.|/pytorch)/(?:torch|aten|c10|third_party))(?:/{_PART}+)*(?![\w-])",
    ),
    ("folder", r"""(?<=['"])(?:[A-Z]:\\|~?/)[^'"]*(?=[/\\][^'"/\\]+\.\w+['"])"""),
    ("folder", r"""(?<=['"])(?:[A-Z]:\\|~?/)[^'"/\\ ]+[/\\][^'"]*(?=['"])"""),
    ("folder", rf"(?<![\w./\\>])(?:[A-Z]:\\+|(?:~\w*|\.\.?)?/)(?:{_PART}+[/\\]+)*{_PART}+(?=[/\\]+{_PART}+\.\w)"),
    ("folder", rf"(?<![\w./\\>])(?:[A-Z]:\\+|(?:~\w*|\.\.?)?/)(?:{_PART}+[/\\]+)+{_PART}*(?<!\.)"),
    (
        "folder",
        rf"(?<!{_PART})(?<![/>]){_PART}+(?:/{_PART}+)*(?=/{_PART}+\.(?!c[cu]?\b|[ch]pp|h\b)[a-z]\w{{0,10}}\b(?!/))",
    ),
    ("folder", r"(?<![\w./>-])[a-z][\w.-]*(?:/[\w-]+){2,}/?(?![\w/]|\.\w)"),
)
_ADDRESSES: tuple[_Rule, ...] = (
    ("user", r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)*\.[a-z]{2,}\b"),
    ("gpu", rf"\b(?:GPU|MIG)-{_HEX}{{8}}[\da-fA-F-]*"),
    ("id", rf"(?<![A-Za-z\d]){_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"),
    ("", r"(?<![\d.])(?:127(?:\.\d{1,3}){3}|0\.0\.0\.0|(?:(?<=ersion )|(?<===))\d+(?:\.\d+){3})(?!\d)"),
    ("", r"(?i:\b(?:cudnn|cublas|cusparse|cusolver|cufft|nvjitlink)\b|-cu1\d)[ :=-]+\d+(?:\.\d+){3}"),
    ("address", r"(?<![\d.])\d{1,3}(?:\.\d{1,3}){3}(?!\d|\.\d)"),
    ("mac", rf"(?<!\w)(?<!{_HEX}:){_HEX}{{2}}(?P<mark>[:-])(?:{_HEX}{{2}}(?P=mark)){{4}}{_HEX}{{2}}(?!\w|:{_HEX})"),
    ("", r"(?<![\w:])::(?:1|ffff:)?(?![\w:])"),
    ("address", rf"(?<!\w)(?:{_HEX}{{1,4}}:){{1,7}}(?::{_HEX}{{1,4}}){{1,7}}(?![\w(])"),
    ("address", rf"(?<!\w)(?:(?:{_HEX}{{1,4}}:){{7}}|(?:{_HEX}{{4}}:){{3}}){_HEX}{{1,4}}(?!\w)"),
)
_LAST: tuple[_Rule, ...] = (
    (
        "host",
        r"(?<![\w.-])(?!self\.|torch\.|args\.)(?:[A-Za-z\d][\w-]*\.)+(?:com|org|net|edu|gov|mil|io|ai|cloud|local|lan"
        r"|localdomain|internal|intra|corp|cluster|svc|de|uk|fr|cn|jp|kr|ch|ca|nl|it|se|fi|au|es|eu|ru)(?![\w(]|\.\w)",
    ),
    (
        "host",
        r"(?<![\w-])(?:ip(?:-\d{1,3}){4}|(?:[a-z\d]+-)*(?:node|host|compute|dgx|nid|gpu-|worker-)[a-z-]*\d[\w-]*)",
    ),
    ("host", r"(?<![\w.-])(?!ranks?\[|params\[)[a-z][\w-]*\[\d+[,-]\d[\d,-]*\]"),  # SLURM's list
    ("host", r"(?<![\w-])(?=\d*[a-f])(?=[a-f]*\d)[a-f\d]{12}(?![\w-])"),  # a container
    ("", r"(?<![\w+/-])(?:[A-Z][a-z]{2,}\d*){3,}(?![\w+/-])"),  # a class, such as Wav2Vec2ForPreTraining
    ("secret", rf"(?<![A-Za-z\d]){_HEX}{{32,}}"),
    ("secret", r"(?<![\w+/-])(?=[\w+/-]*\d[A-Za-z]+\d)(?=[\w+/-]*[a-z][A-Z])(?!_Z)[A-Za-z\d+/-]{24,}=*(?!\w)"),
)
_PATH_FIELDS = ("file", "source", "place")


def redacted(report: _R, hosts: Iterable[str] = (), users: Iterable[str] = ()) -> _R:
    """`hosts` and `users` are names that are known from elsewhere."""
    report = without_variables(report)
    names = hosts_in(report, hosts)
    rules = [
        *_FIRST,
        *_own_folders(report),
        *_FOLDERS,
        *_ADDRESSES,
        *_named(
            "host",
            names,
            _siblings(names),
            r"(?:\.[\w-]+(?=\.[a-z]))*(?:\.(?:[a-z]{2}|com|org|net|edu|gov|local|internal|cluster)\b)*",
        ),
        *_LAST,
        *_named("user", users_in(report, users)),
    ]
    replace = _Replacer(rules)
    return rewritten(report, lambda field, text: replace(text))


def _own_folders(report: Report) -> Iterator[_Rule]:
    """A field that holds a path shows where its folder begins and ends, even if that is relative or has spaces."""
    paths = [text for field, text in texts_in(report) if field in _PATH_FIELDS and "-packages" not in text]
    folders = {
        found[1] for path in paths if (found := re.fullmatch(r"(?!/(?:dev|proc|sys|etc)/)(.*\w.*?)[/\\].*", path))
    }
    for folder in sorted(folders, key=lambda folder: (-len(folder), folder)):
        yield "folder", rf"(?<![\w./\\-]){re.escape(folder)}(?=[/\\]{_PART}+(?!{_PART}|[/\\]))"


def _siblings(hosts: Iterable[str]) -> set[str]:
    """Names that differ from a known one only in their numbers, and SLURM's lists of them."""
    stems = {host.partition(".")[0] for host in hosts if re.match(r"[a-z]{2}[\w-]*\d", host)}
    return {re.sub(r"\d+", lambda _: r"(?:\d+|\[[\d,-]+\])", re.escape(stem)) for stem in stems}


def _named(kind: str, names: Iterable[str], patterns: Iterable[str] = (), ending: str = "") -> Iterator[_Rule]:
    choices = [*map(re.escape, sorted(names, key=lambda name: (-len(name), name))), *sorted(patterns)]
    if choices:
        yield kind, rf"(?i)(?<![a-z\d])(?:{'|'.join(choices)})(?![a-z\d]){ending}"


class _Replacer:
    """Each rule sees only the text that earlier ones have left, so a stand-in is never replaced again."""

    def __init__(self, rules: Iterable[_Rule]) -> None:
        self._rules = [(kind, re.compile(pattern)) for kind, pattern in rules]
        self._numbers: dict[str, dict[str, int]] = defaultdict(dict)
        self._done: dict[str, str] = {}

    def __call__(self, text: str) -> str:
        if text not in self._done:
            self._done[text] = self._replaced(text, 0)
        return self._done[text]

    def _replaced(self, text: str, first_rule: int) -> str:
        for index, (kind, pattern) in enumerate(self._rules[first_rule:] if text else (), first_rule):
            pieces, position = [], 0
            for found in pattern.finditer(text):
                start, end = found.span("it" if "it" in pattern.groupindex else 0)
                pieces += [self._replaced(text[position:start], index + 1), self._stand_in(kind, text[start:end])]
                position = end
            if pieces:
                return "".join([*pieces, self._replaced(text[position:], index + 1)])
        return text

    def _stand_in(self, kind: str, text: str) -> str:
        if not kind:
            return text
        same = text.lower().partition(".")[0] if kind == "host" else text if kind == "folder" else text.lower()
        numbers = self._numbers[kind]
        return f"<{kind}{numbers.setdefault(same, len(numbers) + 1)}>"
