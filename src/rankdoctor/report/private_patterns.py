"""What private things look like. Within each list, and from list to list, the first rule that matches wins."""

from rankdoctor.model.variables import NO_SECRET, SECRET_ENDING
from rankdoctor.report.variables import HIDDEN

Rule = tuple[str, str]
"""The kind of thing, or nothing for what is to be kept, and a pattern. Its group `it`, or else all of it, is meant."""

PART = r"""[^\s/\\:'"`,;()\[\]{}<>|=]"""
"""A character of one part of a path."""
_HEX = "[0-9a-fA-F]"
_IPV6_START = rf"(?:(?<!\w)(?!\d{{1,3}}::\d{{1,3}}(?![\w:])|c10d:)|(?=(?:fe[89ab]|f[cd]{_HEX}|2{_HEX}{{2}}){_HEX}:))"
"""Not a slice. NCCL prints an address straight after a word, where only a usual first group tells it from C++."""
_SECRET_WORD = rf"(?:{SECRET_ENDING}|(?i:signature(?==)|(?<![a-z])(?:sig(?==\w{{9}})|key(?= ?=|['\"]:))))"
_IN_QUOTES = r"""(?<=')(?:[^'\\]|\\.)+|(?<=")(?:[^"\\]|\\.)+"""
_NO_VALUE = r"[<(\[=]|\$[{(A-Z]|(?:str|None|True|False|YES|NO|lambda)\b"
_VALUE = rf"""['"]?(?P<it>{_IN_QUOTES}|(?!{_NO_VALUE})[^\s'"]*[^\s'",;)])"""
_THEN = r"""(?:=|['"]?,? +)"""
"""From a flag to its value, in a command or in a list of arguments."""
_STORE_KEY = r"/torchelastic/(?:role_info|assigned_ranks|agent)\b"
_ENDING = (
    r"(?i:py[ciox]?|ipynb|(?:ba|z)?sh|sbatch|slurm|c|cc|cpp|cuh?|h|hpp|so|o\d*|e\d+|log|out|err|txt|md|jsonl?|ya?ml|toml"
    r"|cfg|conf|ini|xml|html|csv|tsv|pth?|ckpt|bin|safetensors|distcp|metadata|onnx|gguf|model|pkl|pickle|np[yz]|h5|hdf5"
    r"|parquet|arrow|idx|db|mdb|tfrecords?|tar|t?gz|xz|bz2|zst|zip|jpe?g|png|tiff?|wav|flac|mp[34]|lock|tmp|sock|pem|sif)"
)
_ROOT = r"(?<![\w./\\>])(?:[A-Z]:\\+|(?:~\w*|\.\.?)?/)"
_FILE = rf"{PART}+\.{_ENDING}(?:\.\d+)*\.*(?!{PART}|[/\\])"
"""With another ending, the last part of a path may be a folder such as `john.smith`."""
SURE_DOMAIN = r"com|org|edu|gov|mil|localdomain|(?:ac|co|com|edu|gov|net|org|res|go|ne|or)\.(?!p[yt]\b)[a-z]{2}"
LIKELY_DOMAIN = (
    r"net|io|ai|cloud|local|lan|internal|intra|corp|cluster|svc|de|uk|fr|cn|jp|kr|ch|ca|nl|it|se|fi|au|es|eu|ru"
    r"|tech|xyz|biz|quebec|swiss|cern|science|academy|university|institute|online|berlin|paris|tokyo|scot|wales|asia"
)
_POSSIBLE_DOMAIN = (
    r"dev|app|info|int|site|lab|labs|hpc|home|private|systems|network|center|global"
    r"|(?!py|sh|so|c[cu]|pt|md|[gx]z|[pd]b|[tjr]s|to|id|f[cxn]|[bln]n|op|lr|w[qkvo]|mm)[a-z]{2}"
)
"""These also end the names of attributes and files, so they count only after two labels."""
_LABEL = r"[A-Za-z\d][\w-]*\."
_OBJECT = (
    r"model|module|net|cfg|config|trainer|agent|policy|encoder|decoder|backbone|np|numpy|scipy|skimage|sklearn"
    r"|torchvision|torchaudio|tf|tensorflow|pandas|PIL|threading"
)

TOKENS: tuple[Rule, ...] = (
    ("secret", r"(?<![\w-])(?:hf_[A-Za-z0-9]{16}|(?:sk|glpat|xox\w)-[\w-]{12}|gh\w_\w{16}|github_pat_)[\w-]*"),
    ("secret", r"(?<![\w-])(?:A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|wandb_v1_\w+|eyJ[\w-]{8,}\.[\w.-]+)"),
)
FIRST: tuple[Rule, ...] = (
    ("", r"https://(?:(?:docs\.)?pytorch\.org|docs\.nvidia\.com|github\.com/(?:pytorch|NVIDIA))/[\w./#-]*"),
    ("url", r"""(?i)(?<![\w+])(?!tcp://[^\s@]*(?!\S))[a-z][a-z0-9+]{1,15}://[^\s'"`]*[^\s'"`.,;)\]]"""),
    ("url", r"""(?i)(?:\burl: |\b(?:GET|POST|PUT|HEAD) )(?P<it>/[^\s'"`]*)"""),
    ("", rf"{HIDDEN}|rankdoctor causes [\w-]+"),
    ("", rf"\b{NO_SECRET}\b|No module named '[\w.]+'"),
    ("id", rf"(?<![\w./-])/(?!none/|\d+/)(?P<it>[\w.-]+)(?={_STORE_KEY})"),  # the rendezvous id
    ("", rf"(?<![\w./-])(?:/none|/\d+)?{_STORE_KEY}[\w/]*(?![\w/-]|\.\w)"),
    ("", r"(?:(?<=keys: )/(?:none/)?(?:default_pg|torchelastic|worker|\d)|(?<=, )/default_pg/)[\w/]*(?![\w./-])"),
    ("id", r"""\barn:aws[\w-]*:[^\s'"]*[^\s'".,;)]"""),
    ("secret", r"""(?<=[\w/])\?(?P<it>[\w.%-]+=[^\s'"`]+)"""),  # a query
    ("secret", r"""\blogin\((?:key=|['"][^'"]*['"], ?)?['"](?P<it>[^'"]+)"""),
    ("secret", r"""(?i)\bAuthorization['"]?: ?['"]?\w+ (?P<it>[\w.+/=-]+)"""),
    ("secret", r"-----BEGIN [A-Z ]*KEY.*"),
    ("secret", rf"""(?<![\w-])(?:-[uU]|--(?:proxy-)?user){_THEN}?(?=['"]?[\w.@-]{{1,64}}:[^\s\\]){_VALUE}"""),
    ("secret", rf"""\b(?:sshpass|mysql\w*|mongo\w*|login)['"]?,? [^|;&]{{0,200}}?(?<![\w-])-p{_THEN}?{_VALUE}"""),
    ("secret", rf"""\bwandb['"]?,? ['"]?login{_THEN}(?:['"]?--[\w-]+{_THEN}){{0,3}}(?!['"]?-){_VALUE}"""),
    ("secret", r"""(?<![\w.:/-])[a-z][\w.-]*:(?P<it>[^\s'"@:/]+)(?=@[\w-])"""),  # user:password@host
    ("secret", rf"""(?:{_SECRET_WORD} ?= ?|Auth(?=\())[(\[](?P<it>['"](?:[^)\]]|[)\]](?![\s,)]|$))*)"""),
    ("secret", rf"""{_SECRET_WORD}['"]?\]?(?:: [\w\[\]|. ]{{1,30}}=| ?[=:]) ?[bfr]?['"](?P<it>{_IN_QUOTES})"""),
    ("secret", rf"(?:--[\w-]{{0,30}}(?:{SECRET_ENDING}|key){_THEN}(?!['\"]?--)|{_SECRET_WORD}(?:=|: )){_VALUE}"),
    ("secret", r"\b(?:Bearer|Basic) (?P<it>[\w.+/=-]{8,})"),
    *TOKENS,
)
FOLDERS: tuple[Rule, ...] = (
    ("folder", rf"(?<!{PART})(?<![/\\>])(?P<it>(?:[A-Z]:|[/\\]*{PART}+)(?:[/\\]+{PART}+)*?)[/\\]+(?=\w+-packages)"),
    ("", rf"(?:site|dist)-packages(?:[/\\]+{PART}+)*"),
    ("folder", rf"(?<=/dev/shm/){PART}+(?:/{PART}+)*(?=/{PART})"),  # where users stage their data
    ("folder", rf"(?:\$\{{?[A-Z_]+\}}?/|(?<![\w:\\])\\\\+(?=\w\w))(?:{PART}+[/\\]+)*{PART}+(?=[/\\])"),
    (
        "",
        rf"(?<![\w./>])(?:/(?:dev|proc|sys|etc|usr/(?:local/)?(?:lib|bin|cuda)\w*|lib|lib64|bin)"
        rf"|(?:\.\.|/pytorch)/(?:torch|aten|c10|third_party))(?:/{PART}+)*(?![\w-])",
    ),
    ("folder", rf"""(?<=['"])(?:[A-Z]:\\|~?/)[^'"]*(?=[/\\][^'"/\\]+\.{_ENDING}(?:\.\d+)*['"])"""),
    ("folder", r"""(?<=['"])(?:[A-Z]:\\|~?/)[^'"/\\ ]+[/\\][^'"]*(?=['"])"""),
    ("folder", rf"{_ROOT}(?:{PART}+[/\\]+){{0,32}}{PART}+(?=[/\\]+{_FILE})"),
    ("folder", rf"{_ROOT}(?:{PART}+[/\\]+)+{PART}*(?<!\.)"),
    (
        "folder",
        rf"(?<!{PART})(?<![/>]){PART}+(?:/{PART}+)*(?=/{PART}+\.(?!c[cu]?\b|[ch]pp|h\b)[a-z]\w{{0,10}}\b(?!/))",
    ),
    ("folder", r"(?<![\w./>-])[a-z][\w.-]*(?:/[\w-]+){2,}/?(?![\w/]|\.\w)"),
)
ADDRESSES: tuple[Rule, ...] = (
    ("user", r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)*\.[a-z]{2,}\b"),
    ("gpu", rf"\b(?:GPU|MIG)-{_HEX}{{8}}[\da-fA-F-]*"),
    ("id", rf"(?<![A-Za-z\d]){_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"),
    ("", r"(?<![\d.])(?:127(?:\.\d{1,3}){3}|0\.0\.0\.0|(?:(?<=ersion )|(?<===))\d+(?:\.\d+){3})(?!\d)"),
    ("", r"(?i:\b(?:cudnn|cublas|cusparse|cusolver|cufft|nvjitlink)\b|-cu1\d)[ :=-]+\d+(?:\.\d+){3}"),
    ("address", r"(?<![\d.])\d{1,3}(?:\.\d{1,3}){3}(?!\d|\.\d)"),
    ("mac", rf"(?<!\w)(?<!{_HEX}:){_HEX}{{2}}(?P<mark>[:-])(?:{_HEX}{{2}}(?P=mark)){{4}}{_HEX}{{2}}(?!\w|:{_HEX})"),
    ("", r"(?<![\w:])::(?:1|ffff:)?(?![\w:])"),
    ("address", rf"{_IPV6_START}(?:{_HEX}{{1,4}}:){{1,7}}(?::{_HEX}{{1,4}}){{1,7}}(?![\w(])"),
    ("address", rf"{_IPV6_START}(?:{_HEX}{{1,4}}:){{2,7}}:(?![\w(])"),
    ("address", rf"(?<=::ffff:){_HEX}{{1,4}}:{_HEX}{{1,4}}(?!\w)"),
    ("address", rf"(?:(?:{_HEX}{{1,4}}:){{7}}|(?:{_HEX}{{4}}:){{3}}){_HEX}{{1,4}}(?!\w)"),
)
LAST: tuple[Rule, ...] = (
    ("host", rf"(?<![\w.-])(?!self\.|torch\.|args\.)(?:{_LABEL})+(?:{SURE_DOMAIN})(?![\w(]|\.\w)"),
    (
        "host",
        rf"(?<![\w.-])(?<!module ')(?!self\.|torch\.|args\.|(?:{_OBJECT})\.\w+(?!\w|\.\w)|(?:\w+\.)+\d\.)"
        rf"(?:(?:{_LABEL})+(?:{LIKELY_DOMAIN})|(?!(?:{_OBJECT})\.)(?:[a-z][a-z\d-]*\.){{2,}}(?:{_POSSIBLE_DOMAIN}))"
        r"(?![\w(]|\.\w)",
    ),
    (
        "host",
        r"(?<![\w-])(?:ip(?:-\d{1,3}){4}|(?:[a-z\d]+-)*(?:node|host|compute|dgx|nid|gpu-|worker-)[a-z-]{0,60}"
        r"\d[\w-]*)",
    ),
    ("host", r"(?<![\w.-])(?!ranks?\[|params\[)[a-z][\w-]*\[\d+[,-]\d[\d,-]*\]"),  # SLURM's list
    ("host", r"(?<![\w-])(?=\d*[a-f])(?=[a-f]*\d)[a-f\d]{12}(?![\w-])"),  # a container
    ("", r"(?<![\w+/-])(?:[A-Z][a-z]{2,}\d*){3,}(?![\w+/-])"),  # a class, such as Wav2Vec2ForPreTraining
    ("secret", rf"(?<![A-Za-z\d]){_HEX}{{32,}}"),
    ("secret", r"(?<![\w+/-])(?=[\w+/-]*\d[A-Za-z]+\d)(?=[\w+/-]*[a-z][A-Z])(?!_Z)[A-Za-z\d+/-]{24,}=*(?!\w)"),
)
