"""Removing home directories and host names from a report that is about to be posted in public."""

import os
import re
import socket
from ipaddress import IPv6Address

from trainkit.report import Report
from trainkit.report.storage_format import map_text

HOST = "<host>"
_FOLDER = r"/[\w.-]{1,40}"
_HOME = re.compile(
    # /mnt/nfs/home/NAME, /global/homes/a/NAME, /home1/01234/NAME, /users/NAME, /afs/site/user/a/NAME, C:\Users\NAME
    rf"(?:(?<![\w.~])(?:{_FOLDER}){{0,4}}?/(?:home\d{{0,2}}|homes|[Uu]sers?)(?:/(?:[a-z]|\d{{1,6}})(?=/[^\s/]))?"
    r"|\b[A-Za-z]:[\\/]+Users)[\\/]+"
    r"(?:[^\\/\n:\"'`]{1,40}(?=\\)|[^\\/\s:\"'`,;)]+)"  # on Windows, a name may hold spaces
    r"|(?<![\w.~/])/root\b"
)
_NAME = r"([A-Za-z][\w.-]{1,80})"
_GIVEN = r"""["']? *[=:] *["']?"""  # after a setting's name: `=`, `: `, `": "`
# Where torchrun, NCCL, c10d and Slurm print a machine's name.
_HOST_MENTIONS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        rf"\bhost(?:name)? *[:=] *{_NAME}",
        rf"(?<![\w.-]){_NAME}:\d+:\d+ \[\d+\] ",  # gpu12:51:77 [0] NCCL INFO
        rf"\bsrun: error: {_NAME}: task",
        rf"\bslurmstepd-{_NAME}:",
        rf"\*\*\* (?:JOB|STEP) \S+ ON {_NAME}",
        rf"\bThe node '{_NAME}_\d+_\d+'",
        rf"\b(?:[Cc]onnect(?:ed|ing)? to|peer|addr=|remote=) ?\[?{_NAME}\]?(?::\d|<\d)",  # [gpu12]:29500, gpu12<4711>
        rf"\b(?:connect to|server on|store on) \({_NAME}, \d+\)",  # (gpu12, 29500)
        rf"\b(?:MASTER_ADDR|master[_-]addr|SLURMD_NODENAME|HOSTNAME){_GIVEN}{_NAME}",
        rf"\brdzv[_-]endpoint{_GIVEN}{_NAME}",
        rf"--(?:rdzv[_-]endpoint|master[_-]addr) +{_NAME}",
        rf"\b\w+@{_NAME}:[~/]",  # a shell's prompt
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
