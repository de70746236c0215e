"""Masking well-known forms of secret in what is meant for sharing.

A pattern starts at a fixed word, and either has a bounded length or cannot fail late, so the time is linear.
"""

import re
from collections.abc import Iterator
from typing import TypeVar

from trainkit.report.storage_format import map_text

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
