"""The torch version that a log states, and the releases in which the advised features arrived."""

import re

Version = tuple[int, int]

DEBUG_VARIABLE = (1, 9)
SET_STATIC_GRAPH = (1, 9)
MAX_SPLIT_SIZE = (1, 10)
USE_REENTRANT = (1, 11)
CHECKPOINT_KWARGS = (1, 13)
CHECKPOINT_DEBUG = (2, 1)
EXPANDABLE_SEGMENTS = (2, 1)
FORWARD_SYNC_BUFFERS = (2, 13)
LONGEST_PREFIX = 20  # characters of a package's name before "torch"

# `2.1`, `1.9.1+cu111`, `2.4.0a0+f70bd71`
_NUMBER = r"([0-9]\.[0-9]{1,2}(?:\.[0-9]{1,2})?(?:[a+.][a-z0-9.+]{0,30}[a-z0-9])?)(?![0-9])"
# The lines of collect_env and of the reports of transformers, accelerate, DeepSpeed, MMEngine and Lightning,
# and the answers to `torch.__version__` and `pip show torch`: `PyTorch version: 2.1.0`, `torch: 1.13.1`
_REPORTED = re.compile(
    r"torch(?:(?: version|\.?_{0,2}version_{0,2})(?: \([\w ?]{1,20}\))?[ .:=*`]{1,40}|: {1,40}"
    r"|\.__version__\)?\n|\nVersion: )['\"v]?" + _NUMBER,
    re.I,
)
# A row of `pip freeze`, `pip list` or `conda list`: `torch==2.1.0`, `[conda] pytorch   1.9.1`
_LISTED = re.compile(r"^(?:\[\w{3,5}\] |[ -]{1,4})?(?:py)?torch(?:==?| {2,60})" + _NUMBER, re.M)


def parse_version(text: str) -> Version | None:
    match = re.match(r"\s*v?([0-9]{1,2})\.([0-9]{1,3})(?![0-9])", text)
    return (int(match[1]), int(match[2])) if match else None


def reported_version(text: str) -> str | None:
    """The version in the first environment report. A version named in prose may be anyone's, so it is left alone."""
    for match in _REPORTED.finditer(text):
        package = re.search(r"[\w-]*$", text[max(0, match.start() - LONGEST_PREFIX) : match.start()])
        if package and package[0].lower() in ("", "py"):  # not functorch, gpytorch or open-clip-torch
            return match[1]
    return listed[1] if (listed := _LISTED.search(text)) else None
