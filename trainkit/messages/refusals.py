"""Recognises a failure that the sandbox caused."""

import os
import re

from trainkit.job import copies, network
from trainkit.report import Finding, Fix
from trainkit.runner.records import Protection, RankRecord

IDS = WRITE, NETWORK = "sandbox-refused-write", "sandbox-refused-network"
_NOT_EXECUTABLE = 126  # a shell's exit status, after its own "Permission denied"
_LAST_LINES = 12  # of a command's output
# In the words of C, Rust, SQLite and macOS.
_DENIED = re.compile(
    r"Permission denied|Operation not permitted|Invalid cross-device link"
    r"|readonly database|unable to open database file"
)
_MISSING = re.compile(r"No such file or directory|does not exist|Directory nonexistent")
_FROM_PYTHON = re.compile(r"^\w+Error: \[Errno \d+\] [\w ]+: ['\"]")  # Python's own functions are redirected
_PATH = re.compile(r"""[^\s'"`‘’:,()]*/[^\s'"`‘’:,()]+""")
_NETWORK_ERROR = re.compile(r"(?i)connect|URLError|HTTPError|network|offline|retries")
_NOT_YOURS = "This comes from trainkit's sandbox, and is not a fault of your code."


def recognise(rank: RankRecord, protection: Protection | None) -> Finding | None:
    """For a rank that raised, or exited with an error."""
    if protection is None:
        return None
    printed = rank.output.strip().splitlines()
    error = f"{rank.crash.type}: {rank.crash.message}".splitlines() if rank.crash else printed[-_LAST_LINES:]
    chain = rank.crash.traceback if rank.crash else "\n".join(error)
    if network.REFUSED in chain or (protection.refused_servers and _NETWORK_ERROR.search(error[0] if error else "")):
        return _refused_connection(protection)
    if rank.exit_code == _NOT_EXECUTABLE:
        return None
    if copies.REFUSED in chain or any(_is_refused_write(line, protection) for line in error):
        return _refused_write(
            next((line for line in error if _DENIED.search(line) or _MISSING.search(line)), error[-1])
        )
    if any(map(_MISSING.search, error)):  # a program that it started could not make the file
        return next((_refused_write(line) for line in printed if _is_denied(line, protection)), None)
    return None


def _is_refused_write(line: str, protection: Protection) -> bool:
    if _is_denied(line, protection):
        return True
    # Native code was given the user's own name of a folder that exists only in the copy.
    paths, folders = _PATH.findall(line), protection.redirected_folders
    is_there = any(path.startswith(folders) for path in paths) if paths else bool(folders)
    return bool(is_there and _MISSING.search(line) and not _FROM_PYTHON.match(line))


def _is_denied(line: str, protection: Protection) -> bool:
    """What the user could not read, run or write without trainkit either is no refusal of ours."""
    if not (protection.enforced_by and _DENIED.search(line)) or _FROM_PYTHON.match(line):
        return False
    return all(os.access(path, os.R_OK) for path in _PATH.findall(line) if os.path.lexists(path))


def _refused_write(line: str) -> Finding:
    detail = (
        f"{_NOT_YOURS} trainkit can redirect Python's writes, but not those of native code or of another program. "
        f"The job said: {line.strip():.300}"
    )
    advice = "Give the job a new output folder, as a relative path or as an argument of its command."
    headline = "trainkit stopped a write outside the job's temporary copy, and the job could not go on"
    return Finding(WRITE, headline, detail, fixes=[Fix("relative-output", summary=advice)])


def _refused_connection(protection: Protection) -> Finding:
    servers = ", ".join(protection.refused_servers[:3]) or "a server"
    detail = f"{_NOT_YOURS} A trial may download before training begins, and may send nothing."
    advice = (
        "If the job streams its data, run again with `--allow-network` (in Python, `allow_network=True`). "
        "Anything that it uploads is then really sent. If this is an upload, turn it off for the test."
    )
    headline = f"trainkit stopped a connection to {servers}, and the job could not go on"
    return Finding(NETWORK, headline, detail, fixes=[Fix("allow-network", summary=advice)])
