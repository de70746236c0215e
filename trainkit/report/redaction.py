"""Removing home directories and host names from a report that is about to be posted in public."""

import os
import re
import socket
from collections.abc import Callable
from typing import Any

from trainkit.report import Report
from trainkit.report import format as report_format

HOST = "<host>"
_FIXED_FIELDS = ("id", "verb", "verdict", "outcome", "basis", "basis_of", "unit", "color", "legend", "tones")
_HOME = re.compile(
    r"(?:(?<![\w.~])(?:/[\w.-]{1,40}){0,3}?/(?:home\d{0,2}|homes|Users)|\b[A-Za-z]:[\\/]+Users)[\\/]+"
    r"(?:[^\\/\n:\"'`]{1,40}(?=\\)|[^\\/\s:\"'`,;)]+)"
    r"|(?<![\w.~/])/root\b"
)
_NAME = r"([A-Za-z][\w.-]{1,80})"
# Where torchrun, NCCL, c10d and Slurm print the machine's name.
_HOST_MENTIONS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        rf"\bhost(?:name)? *[:=] *{_NAME}",
        rf"(?<![\w.-]){_NAME}:\d+:\d+ \[\d+\] ",
        rf"\bsrun: error: {_NAME}: task",
        rf"\bslurmstepd-{_NAME}:",
        rf"\*\*\* (?:JOB|STEP) \S+ ON {_NAME}",
        rf"\bThe node '{_NAME}_\d+_\d+'",
        rf"\bconnect to \[?{_NAME}\]?:\d+",
        rf"\b(?:MASTER_ADDR|master_addr)[=: ]+{_NAME}",
        rf"\b\w+@{_NAME}:[~/]",
    )
]
# Not after "==" or "-", where four numbers are a package's version.
_ADDRESS = re.compile(r"(?<![\w.-])(?<!==)(?!127\.|0\.0\.0\.0)(?:\d{1,3}\.){3}\d{1,3}(?![\w.])")


def redact(report: Report) -> Report:
    data = report_format.to_dict(report)
    hosts = {socket.gethostname(), socket.gethostname().partition(".")[0]}

    def collect(text: str) -> str:
        hosts.update(name.rstrip(".") for pattern in _HOST_MENTIONS for name in pattern.findall(text))
        return text

    _map_text(data, collect)
    names = sorted(hosts - {"", "localhost"}, key=len, reverse=True)
    host = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, names)) or '(?!)'})(?![^\W_])")
    home = os.path.expanduser("~")
    own_home = re.compile(rf"(?<![\w.]){re.escape(home)}(?![\w.-])" if len(home) > 3 else "(?!)")

    def clean(text: str) -> str:
        return _ADDRESS.sub(HOST, host.sub(HOST, _HOME.sub("~", own_home.sub("~", text))))

    return report_format.from_dict(_map_text(data, clean))


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Words from a fixed set stay as they are, even on a host that happens to be called "blue"."""
    if isinstance(value, dict):
        fixed = (*_FIXED_FIELDS, "kind") if "title" in value else _FIXED_FIELDS  # a span's kind is free text
        return {key: item if key in fixed else _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
