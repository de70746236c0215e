"""Recognises a job that failed because the sandbox refused a write or a connection."""

import os
import re
from pathlib import Path

from trainkit.inject.sandbox import copies, network
from trainkit.inject.sandbox.redirect import is_under
from trainkit.report import Finding, Fix
from trainkit.run.records import Protection, RankRecord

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
_PATH = re.compile(r"""['"‘]([^'"’]*/[^'"’]+)['"’]|([^\s'"`‘’:,()]*/[^\s'"`‘’:,()]+)""")  # 'a b/c', or a/c
_NETWORK_ERROR = re.compile(r"Connect|URLError|HTTPError|Protocol|Retry|Offline|LocalEntryNotFound")  # by its type
_IN_TRACKER = re.compile(r"-packages[\\/](wandb|mlflow|neptune|comet_ml|clearml|swanlab)[\\/]")
_NOT_YOURS = "This comes from trainkit's sandbox, and is not a fault of your code."


def recognise(rank: RankRecord, protection: Protection | None) -> Finding | None:
    """For a rank that raised, or exited with an error."""
    if protection is None or rank.exit_code == _NOT_EXECUTABLE:
        return None
    printed, crash = rank.output.strip().splitlines(), rank.crash
    error = f"{crash.type}: {crash.message}".splitlines() if crash else printed[-_LAST_LINES:]
    chain = crash.traceback if crash else "\n".join(error)
    if network.REFUSED in chain or (crash and protection.refused_servers and _NETWORK_ERROR.search(crash.type)):
        return _refused_connection(protection)
    if network.TURNED_OFF in chain or (crash and crash.frames and _IN_TRACKER.search(crash.frames[-1].file)):
        return _needed_tracker(error[0] if crash else error[-1])
    refused = [line for line in error if copies.REFUSED in line or _is_denied(line, protection)]
    refused += [line for line in error if _is_only_in_the_copy(line, protection)]
    if any(map(_MISSING.search, error)):  # a program that it started could not make the file
        refused += [line for line in printed if _is_denied(line, protection)]
    return _refused_write(refused[0]) if refused else None


def _paths_in(line: str) -> list[str]:
    return [quoted or bare for quoted, bare in _PATH.findall(line)]


def _is_only_in_the_copy(line: str, protection: Protection) -> bool:
    """Whether native code was given the user's own name of something that Python made in the copy."""
    if not _MISSING.search(line) or _FROM_PYTHON.match(line):
        return False
    made, paths = set(protection.redirected_folders), _paths_in(line)
    if not paths:  # Rust names none
        return "(os error 2)" in line and bool(made)
    parents = [folder for folder in map(os.path.dirname, paths) if not os.path.isdir(folder)]
    return any(is_under(folder, made) for folder in parents) or bool({*paths} & {*protection.redirected_files})


def _is_denied(line: str, protection: Protection) -> bool:
    """What the user could not read or write without trainkit either is no refusal of ours."""
    if not (protection.enforced_by and _DENIED.search(line)) or _FROM_PYTHON.match(line):
        return False
    places = ([Path(path), *Path(path).parents] for path in _paths_in(line))
    nearest = (next(filter(os.path.lexists, each), os.curdir) for each in places)
    return any(os.access(place, os.R_OK | os.W_OK) for place in nearest) or not _paths_in(line)


def _refused_write(line: str) -> Finding:
    whose = _NOT_YOURS if _paths_in(line) else "The error names no file, so check that the job runs without trainkit."
    detail = (
        f"{whose} trainkit can redirect Python's writes, but not those of native code or of another program. "
        f"The job said: {line.strip():.300}"
    )
    advice = "Give the job an output folder that does not exist yet, as a relative path or as an argument."
    headline = "The job failed at a write, and trainkit blocks writes outside its temporary copy"
    return Finding(WRITE, headline, detail, fixes=[Fix("relative-output", summary=advice)])


def _needed_tracker(line: str) -> Finding:
    headline = "The job failed in its experiment tracker, which trainkit turns off"
    advice = "Turn the tracker off for the test, and read what it would fetch from a local file."
    return Finding(NETWORK, headline, f"The job said: {line:.300}", fixes=[Fix("no-tracker", summary=advice)])


def _refused_connection(protection: Protection) -> Finding:
    servers = ", ".join(protection.refused_servers[:3]) or "a server"
    detail = f"{_NOT_YOURS} A trial can download before training begins. It cannot upload."
    advice = (
        "If the job streams its data, run again with `--allow-network` (in Python, `allow_network=True`). "
        "Anything that it uploads is then really sent. If this is an upload, turn it off for the test."
    )
    headline = f"trainkit stopped a connection to {servers}, and the job could not go on"
    return Finding(NETWORK, headline, detail, fixes=[Fix("allow-network", summary=advice)])
