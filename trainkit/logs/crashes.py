"""Turns whatever went wrong in a job into findings, for every tool that runs the user's code."""

import linecache
import re
import signal
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress

from trainkit.exhibits import Exhibit, Listing
from trainkit.inject.exits import Position
from trainkit.inject.frames import Crash, Frame, is_model_code, is_trainkit
from trainkit.logs import refusals, rules
from trainkit.logs.missing import MISSING, missing_input
from trainkit.logs.reading import LogReader
from trainkit.logs.rules.excerpts import LONGEST_LINE
from trainkit.logs.rules.rule import Severity
from trainkit.logs.rules.tracebacks import user_location
from trainkit.logs.sources import Log
from trainkit.report import Finding, Location, Question, Verdict
from trainkit.run.records import JobRecord, RankRecord
from trainkit.units import format_bytes, format_seconds, name_ranks

_SAYS_NOTHING_OF_THE_CODE = {
    "bad-input",
    "internal-error",
    "timeout",
    "stopped-from-outside",
    "needs-gpu",
    *refusals.IDS,
}
_SAYS_NOTHING_OF_THE_CODE |= {MISSING, "needs-arguments", "needs-example", "not-supported"}
# Signals by which the machine enforces a limit, in the words that a shell prints for them.
_LIMIT_NOTICES = {
    "SIGBUS": "Bus error (core dumped) python train.py",
    "SIGXCPU": "CPU time limit exceeded (core dumped)",
    "SIGXFSZ": "File size limit exceeded (core dumped)",
}
RUNS = "Runs without an error"
_STOPPED_BY = {
    MISSING: "the job needs something that is not on this machine",
    "needs-arguments": "the script needs arguments",
    "needs-example": "trainkit could not work out how to run the model",
    "not-supported": "DeepSpeed is not supported",
    "needs-gpu": "the job needs a GPU",
    "timeout": "the job reached trainkit's time limit",
}
MOST_OPEN_FRAMES = 6  # a longer traceback is folded away
LAST_WORDS = 2000  # characters at the end of a process's output


def diagnose(record: JobRecord) -> list[Finding]:
    """The first failure first, with ranks that failed alike merged. Empty if nothing went wrong."""
    if record.ending == "lost":
        limit = _limit_in(f"OSError: {record.problem}")
        return [limit or Finding("internal-error", f"The job could not be run: {record.problem}")]
    failed = [rank for rank in record.ranks if rank.state == "failed"]
    if record.job.sandbox and record.job.command and failed and not record.protection:
        problem = failed[0].output.strip().rpartition("\n")[2]
        return [_limit_in(problem) or Finding("internal-error", f"The job's sandbox could not be set up: {problem}")]
    crashes = sorted(((rank, rank.crash) for rank in record.ranks if rank.crash), key=lambda pair: pair[1].time)
    own = [rank for rank, crash in crashes if not crash.lost_peer]
    died = [rank for rank in record.ranks if rank.state == "failed" and not rank.crash]
    findings = [finding for ranks in _alike(own, _crash_key) for finding in _explain_crash(record, ranks)]
    deaths = [_explain_death(record, ranks) for ranks in _alike(died, lambda r: (r.exit_code, tuple(r.stack)))]
    # gloo and NCCL abort a process whose peer has raised, so an abort ranks below an exception.
    aborted = [death for death in deaths if death.facts["exit_code"] == -signal.SIGABRT]
    findings = [death for death in deaths if death not in aborted] + findings + aborted
    if record.ending in ("memory-limit", "timeout"):  # the signal that a launcher complains of was trainkit's
        findings = [finding for finding in findings if finding.id != "stopped-from-outside"]
    if record.ending == "memory-limit":
        findings.insert(0, _explain_memory_limit(record))
    elif record.ending == "timeout":
        findings.append(_explain_timeout(record))
    if crashes and not findings:
        findings = _explain_lost_peer(record, [rank for rank, _ in crashes])
    return findings


def verdict_for(findings: list[Finding]) -> Verdict:
    if not findings:
        return "healthy"
    return "inconclusive" if findings[0].id in _SAYS_NOTHING_OF_THE_CODE or _is_limit(findings[0]) else "faulty"


def questions_after(failure: Finding, *topics: str) -> list[Question]:
    """A failure of the job is a row of its own. It leaves the other questions open."""
    if verdict_for([failure]) != "faulty":
        return [
            Question(topic, "not checked", _STOPPED_BY.get(failure.id, "the job could not be run to the end"))
            for topic in topics
        ]
    crashed = Question(RUNS, "failed", str(failure.facts.get("exception") or "see above"))
    return [crashed, *(Question(topic, "not checked", "the job crashed") for topic in topics)]


def is_sure_despite_skipping(crash: Crash) -> bool:
    """Whether an error cannot have come from the batches and iterations that trainkit left out."""
    if re.search(r"NoneType|Count|_Range|_Due|UnknownFloat|[Mm]eta", crash.message) or not crash.frames:
        return False
    if crash.type == "NameError":  # unless a line that was not reached would have set it
        name, text = re.findall(r"'(\w+)'", crash.message), "".join(linecache.getlines(crash.frames[-1].file))
        return bool(name and text) and not re.search(rf"\b{name[0]}\b[\w, ]*=[^=]", text)
    is_named_key = crash.type == "KeyError" and not re.search(r"\d{2}|^\d", crash.message)
    return (
        is_named_key
        or "Parent directory" in crash.message
        or crash.type in ("AttributeError", "TypeError", "ImportError", "ModuleNotFoundError")
    )


def _is_in_a_patch(crash: Crash) -> bool:
    """A patch that only passes a call on to native code is not the source of that code's error."""
    if not crash.frames or not is_trainkit((last := crash.frames[-1]).file):
        return False
    passes_on = re.search(r"\*\w*args|\w\(\)|^raise\b|exec\(|getattr\(module", last.code)
    passes_on = None if "around(original" in last.code else passes_on  # `around` is a function of trainkit's
    return not passes_on and crash.type in ("TypeError", "AttributeError", "KeyError", "IndexError", "NameError")


def _is_limit(finding: Finding) -> bool:
    return bool(finding.facts.get("machine_limit"))


def _limit_in(text: str) -> Finding | None:
    return next(filter(_is_limit, rules.recognise(text)), None)


def whereabouts(ranks: list[RankRecord]) -> tuple[list[Location], list[Exhibit]]:
    """Where each rank was when it was ended: its own line, and the whole stack folded away."""
    locations: list[Location] = []
    stacks: list[Exhibit] = []
    for alike in _alike([rank for rank in ranks if rank.stack], lambda rank: tuple(rank.stack)):
        stack, who = alike[0].stack, _who(alike)
        inner = "" if stack[-1].is_user else f", in `{stack[-1].function}`"
        locations += _innermost_user_line(stack, who + inner)
        lines = (f'  File "{f.file}", line {f.line}, in {f.function}\n    {f.code}' for f in stack)
        stacks.append(Listing("\n".join(lines), f"Stack of {who}", folded=True))
    return locations, stacks


def _explain_crash(record: JobRecord, ranks: list[RankRecord]) -> list[Finding]:
    crash = ranks[0].crash
    assert crash is not None
    if crash.bad_input:
        findings = [Finding("bad-input", crash.message)]
    else:
        # OpenBLAS answers a refused thread by printing that, and interrupting its own process.
        limit = _limit_in(ranks[0].output[-LAST_WORDS:]) if crash.type == "KeyboardInterrupt" else None
        known = rules.recognise(crash.traceback, torch_version=record.torch_version)
        refused = refusals.recognise(ranks[0], record.protection)
        absent = missing_input(crash) if record.job.sandbox else None
        findings = [limit or refused or absent or next(iter(known), None) or _user_error(crash, ranks[0].output)]
        if findings[0].id == "user-error" and (record.device is None or _is_in_a_patch(crash)):  # None: no code had run
            findings[0].id = "internal-error"
        title = f"Traceback of {_who(ranks)}" if len(record.ranks) > 1 else "Traceback"
        # A known failure quotes its own message.
        is_secondary = bool(findings[0].exhibits) or len(crash.frames) > MOST_OPEN_FRAMES
        findings[0].exhibits.append(Listing(crash.traceback, title, folded=is_secondary))
        findings[0].facts.setdefault("exception", crash.type)
        findings[0].facts.setdefault("message", crash.message)
    # A worker's frames are only in the text of the exception that the loader raises again.
    in_worker = findings[0].locations if "in DataLoader worker process" in crash.message else []
    note = _who(ranks) if len(record.ranks) > 1 else ""
    findings[0].locations = in_worker or _innermost_user_line(crash.frames, note)
    findings[0].facts |= {"rank": ranks[0].rank, "ranks": sorted(rank.rank for rank in ranks)}
    return findings


def _user_error(crash: Crash, output: str) -> Finding:
    # argparse prints "train.py: error: the following arguments are required: --data", and exits with no message.
    _, refused, complaint = output.strip().rpartition("\n")[2].partition(": error: ")
    if crash.type == "SystemExit" and refused and "argparse.py" in crash.traceback:
        advice = (
            "Write its arguments after `--`, as in `%%trainkit -- --epochs 2` or "
            "`trainkit check train.py -- --epochs 2`."
        )
        return Finding("needs-arguments", f"The script refused its arguments: {complaint[:LONGEST_LINE]}", advice)
    first_line = crash.message.strip().partition("\n")[0]
    return Finding("user-error", f"{crash.type}: {first_line[:LONGEST_LINE]}".removesuffix(": "))


def _explain_death(record: JobRecord, ranks: list[RankRecord]) -> Finding:
    code, who = ranks[0].exit_code or 0, _who(ranks) if len(record.ranks) > 1 else "the process"
    how = f"exited with status {code}" + ("" if record.job.command else " before the function returned")
    name = ""
    if code < 0:
        how = f"was killed by signal {-code}"
        with suppress(ValueError):
            name = signal.Signals(-code).name
            how = f"was killed by {name} ({signal.strsignal(-code)})"
    # What it printed last may be the cause, where a native library gave up or a command raised.
    if code > 0 or name == "SIGABRT":
        said = refusals.recognise(ranks[0], record.protection) or _last_words(ranks[0].output, record)
    elif name in _LIMIT_NOTICES:
        said = _limit_in(_LIMIT_NOTICES[name])
        if said:
            said.exhibits.clear()  # they quote the words above, which the job never printed
    else:
        said = _limit_in(ranks[0].output[-LAST_WORDS:]) if name in ("SIGINT", "SIGSEGV") else None
    finding = said or Finding("process-died", f"{who.capitalize()} {how}")
    if name == "SIGKILL":
        finding.detail = "trainkit did not send it. The usual sender is the kernel's out-of-memory killer: see `dmesg`."
    locations, stacks = whereabouts(ranks)
    finding.locations = locations or finding.locations
    finding.exhibits += stacks
    finding.facts |= {"rank": ranks[0].rank, "ranks": [rank.rank for rank in ranks], "exit_code": code}
    return finding


def _last_words(output: str, record: JobRecord) -> Finding | None:
    reader = LogReader(record.torch_version)
    found = reader.conclusion([Log("the kept output", [output])])
    if found.causes and found.severity != Severity.MENTION and not reader.was_outlived:
        return found.causes[0]
    error = found.first_exception
    if error is None or error not in found.unexplained or not error.first.is_uncaught:
        return None
    traceback = error.first.traceback
    finding = Finding("user-error", error.first.first_line, locations=user_location(traceback))
    finding.exhibits.append(Listing(traceback.raw + error.first.message, "Traceback", folded=True))
    return finding


def _explain_memory_limit(record: JobRecord) -> Finding:
    locations, stacks = whereabouts(record.ranks)
    detail = f"It held {format_bytes(record.peak_host_bytes)} (measured) when trainkit ended it."
    if record.job.memory_limit is None:
        detail += " The default limit is a little below what the machine or its cgroup had left."
    facts = {"memory_limit_bytes": record.memory_limit, "peak_host_bytes": record.peak_host_bytes}
    headline = f"The job went over its memory limit of {format_bytes(record.memory_limit)}"
    return Finding("memory-limit", headline, detail, locations=locations, facts=facts, exhibits=stacks)


def _explain_timeout(record: JobRecord) -> Finding:
    running = [rank for rank in record.ranks if rank.state == "stopped"]
    locations, stacks = whereabouts(running)
    who = _who(running).capitalize() if len(record.ranks) > 1 and running else "The job"
    headline = f"{who} had not finished after trainkit's time limit of {format_seconds(record.job.timeout)}"
    detail = "It may hang, or it may only need more time. Raise `timeout` to find out."
    facts = {"timeout_seconds": record.job.timeout, "ranks": [rank.rank for rank in running]}
    return Finding("timeout", headline, detail, locations=locations, facts=facts, exhibits=stacks)


def _explain_lost_peer(record: JobRecord, waiting: list[RankRecord]) -> list[Finding]:
    findings = _explain_crash(record, waiting)
    finished = [rank for rank in record.ranks if rank.state == "finished"]
    in_collective = any(re.search(r"torch.(distributed|nn.parallel|autograd)", f.file) for f in _frames(waiting[0]))
    if finished and in_collective:
        findings[0].id, findings[0].detail, findings[0].fixes = "ddp-rank-mismatch", "", []
        findings[0].headline = f"{_who(waiting).capitalize()} waited in a collective that {_who(finished)} never joined"
    return findings


def _frames(rank: RankRecord) -> list[Frame]:
    return rank.crash.frames if rank.crash else []


def _crash_key(rank: RankRecord) -> Hashable:
    """The same exception from the same lines. Ranks quote their own numbers in it."""
    assert rank.crash is not None
    return rank.crash.type, tuple(rank.crash.frames), re.sub(r"\d+", "", rank.crash.message)


def _alike(ranks: Iterable[RankRecord], key: Callable[[RankRecord], Hashable]) -> list[list[RankRecord]]:
    groups: dict[Hashable, list[RankRecord]] = {}
    for rank in ranks:
        groups.setdefault(key(rank), []).append(rank)
    return list(groups.values())


def _innermost_user_line(frames: list[Frame], note: str) -> list[Location]:
    """An installed command, such as `yolo`, has no code of the user's. Its library's line is given instead."""
    own = [frame for frame in frames if frame.is_user] or [frame for frame in frames if is_model_code(frame.file)]
    return [Location(frame.file, frame.line, frame.code, note) for frame in own[-1:]]


def _who(ranks: list[RankRecord]) -> str:
    return name_ranks(rank.rank for rank in ranks)


LEFT_THE_LOOP = (
    "One rank has left the training loop, for example by early stopping, while another has begun a new epoch.",
    "Let all ranks make the same decision: compute the metric over all ranks, or `broadcast` the decision from rank 0.",
)


def has_left_the_loop(positions: list[Position]) -> bool:
    """Whether a rank that ended its epoch has stayed behind those that began the next."""
    latest = max(position.epochs for position in positions)
    return any(position.epoch_ended and position.epochs < latest for position in positions)
