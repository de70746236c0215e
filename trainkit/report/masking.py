"""Removes private details from a report before it is shared.

`mask` hides well-known forms of secret. `redact` also hides home directories and host names, for a public bug report.
Each pattern for a secret starts at a fixed word and has limited backtracking, so the time is linear in the text.
"""

import os
import re
import socket
from collections.abc import Iterator
from ipaddress import IPv6Address
from typing import TypeVar

from trainkit.report import Report
from trainkit.report.storage import map_text

MASK = "<secret>"
SHORTEST_REPEATED, LONGEST_REPEATED = 6, 2048  # the lengths of secret that are looked for in the rest of a report
Shared = TypeVar("Shared")

_COLOR = re.compile(r"\x1b\[[\d;]{0,40}m")
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"  # of a word, also in a repr or a quoted URL
_QUOTE = r"""\\{0,3}["']"""
_KEY_LABEL = r"[A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
_TOKENS = (
    r"(?:hf|api_org)_[A-Za-z0-9]{30,}|hf_(?:oauth|jwt)_[\w.-]{30,}",  # Hugging Face
    r"gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}",
    r"gl(?:pat|dt|rt|ptt|cbt|oas)-[\w-]{20,}(?:\.[\w-]+)*",  # GitLab
    r"sk-(?:proj|ant|svcacct|admin|or)-[\w-]{30,}|sk-[A-Za-z0-9]{32,}",  # OpenAI, Anthropic
    r"(?:AKIA|ASIA)[A-Z0-9]{16}\b",  # AWS
    r"AIza[\w-]{35,}|ya29\.[\w.-]{30,}|GOCSPX-[\w-]{20,}",  # Google
    r"(?:xox[abeprs]|xapp)-\d[\w-]{10,}",  # Slack
    r"wandb_v1_\w{30,}",
    r"(?<![_-])eyJ[\w-]{10,2000}\.eyJ[\w-]{4,}(?:\.[\w-]*)?",  # a JWT
)
# In each of these, the group is the secret.
_FORMS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        rf"(?=[hagsAGyxwe]){_START}({'|'.join(_TOKENS)})",
        r"hooks\.slack\.com/(?:services|workflows|triggers)/([\w/-]{20,})",
        r"(?i)wandb(?:[ .]login|[_.-]key)[^\n]{0,60}?\b((?:local-)?[0-9a-f]{40})\b",
        rf"-----BEGIN{_KEY_LABEL}\s?((?:(?!-----)[\s\S]){{40,10000}}?)\s?-----END",
        # A key that has lost its end, and one that has lost its start
        rf"-----BEGIN{_KEY_LABEL}(?:\s|\\[nr]){{1,9}}((?:(?:\s|\\[nr]){{0,9}}[A-Za-z0-9+/=]{{16,}})+)",
        rf"(?m)^((?:[A-Za-z0-9+/=]{{60,76}}\r?\n){{0,60}}[A-Za-z0-9+/=]{{1,76}})\r?\n-----END{_KEY_LABEL}",
        rf"(?i)authorization(?:{_QUOTE})?\]? ?[:=,] ?b?(?:{_QUOTE})?(?:basic|bearer|token) ([\w.~+/=-]{{8,}})",
        r"Bearer ((?=[\w.~+/=-]{0,40}\d)[\w.~+/=-]{16,})",
        r"""://[^\s/:"']{0,200}:([^\s/"']{1,2000})@(?!sha256:)""",  # user:password@, but not an image's digest
        r"://([A-Za-z0-9]{32,200})(?::[\w-]{0,20})?@",  # a token as the user's name
        r"(?i)[?&](?:amp;)?(?:x-(?:amz|goog)-(?:signature|credential)|signature|sig)=([\w%.~+/=-]{8,})",
    )
]
_NAME = (
    r"pass(?:word|wd|phrase)|[_-]pwd|(?:db|smtp)[_-]pass|secret|token|authorization"
    r"|(?:api|access|secret|private|account|auth|openai)[_-]?key"
)
# NAME=value, "name": "value", env["NAME"] = "value", name: str = "value", --name value, ("NAME", "value")
_NAMED = re.compile(
    rf"(?<![\w-])(?P<name>[\w-]{{0,64}}(?:{_NAME}))(?:{_QUOTE}\]?)?"
    rf"(?P<sign>(?:: [\w\[\] |]{{1,30}})? = |[ ]{{0,40}}[:=](?![:=])[ ]{{0,40}}|(?<=[\"']), |[ ])"
    rf"(?=[bru]?(?P<quote>{_QUOTE})(?P<quoted>(?:(?!(?P=quote))(?:\\.|[^\\\n])){{1,2000}})(?P=quote)"
    r"""|(?P<bare>(?:[^\s"'`,;()\[\]{}\\&]|&(?![\w-]{1,40}=)){1,2000})(?P<after>.?))""",
    re.IGNORECASE | re.ASCII,
)
_TOKENIZER_NAME = re.compile(
    r"(?:^|[_-])(?:pad|[be]o[st]|unk|sep|cls|mask|special|start|end|stop|image|video|audio|next|last|first|per)_?token$"
)
_CREDENTIAL_NAME = re.compile(r"auth|access|api|hf|hub|git|bot|session|refresh|slack")
_PLACEHOLDER = re.compile(r"<.*>|\[.*\]|.*\{\w[^{}]*\}.*|\{.*\}|\$\{.*|\$[A-Za-z_]*|%.*[%s]|\W+|(?i:x+|none|null)")
# What follows the name in a sentence, a type annotation or a setting
_NOT_A_VALUE = re.compile(
    r"true|false|str|bytes|int|bool|any|optional|union|secretstr|required|missing|invalid|incorrect|expired|failed"
    r"|denied|argument|option|parameter|instead|should|cannot|not|bearer|basic",
    re.IGNORECASE,
)
_VARIABLE = re.compile(r"[A-Za-z_]+(?:_\d)?|[A-Za-z_]+\d?(?:\.[A-Za-z_]+\d?)+")


def mask(shared: Shared) -> Shared:
    """A report, or parts of one, without secrets. The argument is not changed, and `results` are left as they are."""
    spans: dict[str, list[tuple[int, int]]] = {}

    def collect(text: str) -> str:
        if (bare := _COLOR.sub("", text)) not in spans:
            spans[bare] = [span for span in _recognised(bare) if not _PLACEHOLDER.fullmatch(bare[slice(*span)][:200])]
        return text

    map_text(shared, collect)
    if not any(spans.values()):
        return shared
    known = _by_start({text[start:end] for text, found in spans.items() for start, end in found})
    masked = {text: _hide(text, [*found, *_repeated(text, known)]) for text, found in spans.items()}

    def change(text: str) -> str:
        bare = _COLOR.sub("", text)
        return text if masked[bare] == bare else masked[bare]

    return map_text(shared, change)


def _recognised(text: str) -> Iterator[tuple[int, int]]:
    for form in _FORMS:
        yield from (found.span(1) for found in form.finditer(text))
    at = 0
    while found := _NAMED.search(text, at):
        at = found.end()  # before the value, which may hold another name
        if _is_set(found):
            start, at = found.span("quoted" if found["quote"] else "bare")
            yield start, at


def _is_set(found: re.Match[str]) -> bool:
    """Whether the name is given a literal credential, and not a variable, a tokenizer's token or the next word."""
    name, sign, value = found["name"].lower(), found["sign"], found["quoted"] or found["bare"]
    is_flag, is_constant = name.startswith("--"), found["name"].isupper()
    if _TOKENIZER_NAME.search(name) or _NOT_A_VALUE.fullmatch(value.rstrip(".")):
        return False
    if name.endswith(("token", "authorization")):
        is_text = re.fullmatch(r"[A-Za-z][a-z]{0,18}|[\d.e+-]+", value) and not _CREDENTIAL_NAME.search(name)
        if is_text or len(value) < 8 or " " in value or not value.isascii():
            return False
    if sign in (" ", ", ") and not is_flag:
        before = found.string[max(0, found.start() - 12) : found.start() - 1]
        if sign == " " or not before.endswith(("setdefault(", "getenv(", "environ.get(")):
            return False
    if found["quote"]:
        return not re.match(r"[\s,)\]}]|\+\w*\+|\.format\(", value)  # else the quote ends a string: input("Password: ")
    if found["after"] in ("(", "[") or value.startswith(("--", "/", "~/", "./")):
        return False
    if is_flag or (is_constant and sign == "="):  # a shell has no bare variables, but a usage line has --token TOKEN
        is_word = sign == " " and value.isalpha() and len(value) < SHORTEST_REPEATED
        return not is_word and value != name.lstrip("-").replace("-", "_").upper()
    if not _VARIABLE.fullmatch(value := value.rstrip(".:")) or (value.isalpha() and len(value) >= 24):
        return True
    if ":" in sign and "=" not in sign:  # YAML has the pair alone on its line; an error message has more
        line = found.string[max(0, found.start() - 80) : found.start()].rpartition("\n")[2]
        return found["after"] in ("", "\r") and not re.search(r"[A-Za-z] $", line)
    return sign == "=" and found["after"] not in (",", ")") and not re.search(r"(?i)[._]|token|key|pass|secret", value)


def _by_start(secrets: set[str]) -> dict[str, dict[int, set[str]]]:
    """Secrets by their first characters and length. A short word or number is left out: it has other meanings."""
    known: dict[str, dict[int, set[str]]] = {}
    for secret in secrets:
        shortest = 8 if secret.isalpha() or secret.isdigit() else SHORTEST_REPEATED
        if shortest <= len(secret) <= LONGEST_REPEATED:
            known.setdefault(secret[:SHORTEST_REPEATED], {}).setdefault(len(secret), set()).add(secret)
    return known


def _repeated(text: str, known: dict[str, dict[int, set[str]]]) -> Iterator[tuple[int, int]]:
    """One pass, however many secrets there are. A pattern that lists them would try each at every position."""
    for at in range(len(text)):
        if lengths := known.get(text[at : at + SHORTEST_REPEATED]):
            yield from ((at, at + length) for length, secrets in lengths.items() if text[at : at + length] in secrets)


def _hide(text: str, spans: list[tuple[int, int]]) -> str:
    parts, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            parts += [text[done:start], MASK]
        done = max(done, end)
    return "".join(parts) + text[done:]


HOST = "<host>"
_FOLDER = r"/[\w.-]{1,40}"
_HOME = re.compile(
    # /mnt/nfs/home/NAME, /global/homes/a/NAME, /home1/01234/NAME, /users/NAME, /afs/site/user/a/NAME, C:\Users\NAME
    rf"(?:(?<![\w.~])(?:{_FOLDER}){{0,4}}?/(?:home\d{{0,2}}|homes|[Uu]sers?)(?:/(?:[a-z]|\d{{1,6}})(?=/[^\s/]))?"
    r"|\b[A-Za-z]:[\\/]+Users)[\\/]+"
    r"(?:[^\\/\n:\"'`]{1,40}(?=\\)|[^\\/\s:\"'`,;)]+)"  # on Windows, a name may hold spaces
    r"|(?<![\w.~/])/root\b"
)
_HOST = r"([A-Za-z][\w.-]{1,80})"
_GIVEN = r"""["']? *[=:] *["']?"""  # after a setting's name: `=`, `: `, `": "`
# Where torchrun, NCCL, c10d and Slurm print a machine's name.
_HOST_MENTIONS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        rf"\bhost(?:name)? *[:=] *{_HOST}",
        rf"(?<![\w.-]){_HOST}:\d+:\d+ \[\d+\] ",  # gpu12:51:77 [0] NCCL INFO
        rf"\bsrun: error: {_HOST}: task",
        rf"\bslurmstepd-{_HOST}:",
        rf"\*\*\* (?:JOB|STEP) \S+ ON {_HOST}",
        rf"\bThe node '{_HOST}_\d+_\d+'",
        rf"\b(?:[Cc]onnect(?:ed|ing)? to|peer|addr=|remote=) ?\[?{_HOST}\]?(?::\d|<\d)",  # [gpu12]:29500, gpu12<4711>
        rf"\b(?:connect to|server on|store on) \({_HOST}, \d+\)",  # (gpu12, 29500)
        rf"\b(?:MASTER_ADDR|master[_-]addr|SLURMD_NODENAME|HOSTNAME){_GIVEN}{_HOST}",
        rf"\brdzv[_-]endpoint{_GIVEN}{_HOST}",
        rf"--(?:rdzv[_-]endpoint|master[_-]addr) +{_HOST}",
        rf"\b\w+@{_HOST}:[~/]",  # a shell's prompt
    )
]
# SLURM_JOB_NODELIST=gpu[01-04],login2
_NODE_LIST = re.compile(rf"(\bSLURM_(?:JOB_|STEP_)?NODELIST{_GIVEN}|\bNodeList=|--nodelist[= ])[\w.,\[\]-]+")
# Not after "==" or "-", where four numbers are a package's version.
_IPV4 = re.compile(r"(?<![\w.-])(?<!==)(?!127\.|0\.0\.0\.0)(?:\d{1,3}\.){3}\d{1,3}(?!\.?\w)")
# fe80::1ff:fe23%eth0, 2001:db8:0:1:2:3:4:5. Times, C++ names and slices look alike, so `_is_ipv6` decides.
_IPV6 = re.compile(r"(?<![\w:])[0-9a-fA-F]{4}(?::[0-9a-fA-F]{0,4}){2,7}(?![\w:])(?:%\w+)?")


def redact(report: Report) -> Report:
    hosts = {socket.gethostname(), socket.gethostname().partition(".")[0]}

    def collect(text: str) -> str:
        hosts.update(name.rstrip(".") for pattern in _HOST_MENTIONS for name in pattern.findall(text))
        return text

    map_text(report, collect)
    names = sorted(hosts - {"", "localhost"}, key=len, reverse=True)
    host = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, names)) or '(?!)'})(?![^\W_])")
    home = os.path.expanduser("~")
    own_home = re.compile(rf"(?<![\w.]){re.escape(home)}(?![\w.-])" if len(home) > 3 else "(?!)")

    def clean(text: str) -> str:
        text = _HOME.sub("~", own_home.sub("~", text))
        text = host.sub(HOST, _NODE_LIST.sub(rf"\1{HOST}", text))
        return _IPV4.sub(HOST, _IPV6.sub(lambda found: HOST if _is_ipv6(found[0]) else found[0], text))

    return map_text(report, clean)


def _is_ipv6(text: str) -> bool:
    try:
        address = IPv6Address(text)
    except ValueError:
        return False
    return not address.is_reserved  # `x[1000::2]` parses too
