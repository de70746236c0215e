"""Reports how a watched job ended: why it failed or where it was stuck, and what the observers could not see."""

import os
import shutil
import signal
import tempfile
from contextlib import suppress
from dataclasses import replace

import trainkit
from trainkit.errors import BadInput
from trainkit.exhibits import Listing, Note
from trainkit.host_memory.following import Watched
from trainkit.inject.exits import Waiting
from trainkit.inject.frames import Crash
from trainkit.logs import crashes, rules
from trainkit.logs.missing import for_lack_of_a_gpu, needs_a_gpu
from trainkit.report import Finding, Fix, Location, Report
from trainkit.run.records import JobRecord, RankRecord
from trainkit.run.stalls import NoProgress
from trainkit.units import format_seconds, name_ranks, plural

# Memory growth can cause these failures. Any other failure is reported as a separate problem.
CONSEQUENCES = ("memory-limit", "shm-exhausted", "fd-exhausted", "host-oom-kill")
_NOT_ITS_OWN_FAILURES = ("timeout", "memory-limit", "machine-limit", "internal-error")
_ECHOED_LINES = 3
_EVEN_BATCHES = "Give every rank the same number of batches, or run the loop under `model.join()`."
_OUTPUT_NOT_READ = (
    "trainkit could not read the job's error messages, because they went to a terminal or a pipe. "
    "Give a copy of them to `trainkit explain`, or add `> train.log 2>&1` next time."
)
_FROM_OUTSIDE = (
    "The job could only be watched from outside, because none of its processes loaded both torch and trainkit. "
    "trainkit is loaded through `PYTHONPATH`. If your script sets that variable, keep the old value, as in "
    "`PYTHONPATH=src:$PYTHONPATH`. trainkit is also not loaded under `python -I`, in a container or on another host."
)


def is_failure(finding: Finding) -> bool:
    """Whether the finding is about how the job ended, and not about its growth."""
    return "growth" not in finding.facts


def failures(watched: Watched) -> list[Finding]:
    record, recording = watched.record, watched.recording
    if record is None or record.ending is None or (watched.is_real and record.ending == "timeout"):
        return []  # reaching `seconds` is not a failure of the command
    if watched.is_real and record.ending == "stopped":  # it may have continued after Ctrl-C, and then raised
        raised = _raised(watched, record, with_lost_peers=False)
        return [finding for finding in raised if finding.id != "stopped-from-outside"]
    found = _of_command(watched, record) if record.job.command else crashes.diagnose(record)
    errors = [*watched.crashes.values(), *(rank.crash for rank in record.ranks if rank.crash)]
    if watched.is_on_cpu and found and found[0].id == "user-error" and any(map(needs_a_gpu, errors)):
        found[0] = for_lack_of_a_gpu(found[0])
    if record.ending == "timeout":
        found[-1].detail = "The job may hang, or it may only need more time. Raise `seconds` to find out."
        if recording.start is None:
            found[-1].headline = f"The job had taken no step after {format_seconds(record.job.timeout)}"
        found = exhaustion(record.ranks[0].output) or found
    return found


def exhaustion(output: str) -> list[Finding]:
    """A worker that cannot send a batch only prints the error, and the main process then waits forever."""
    return [finding for finding in rules.recognise(output) if finding.id in ("fd-exhausted", "shm-exhausted")][:1]


def _of_command(watched: Watched, record: JobRecord) -> list[Finding]:
    """Find the cause in the command's output. If that cannot be read or has none, use the journals."""
    if record.succeeded or record.ending != "exited":
        return crashes.diagnose(record)
    output = watched.output.text() or record.ranks[0].output
    for text in (output, "\n".join(watched.exit_messages.values())):
        found = _as_logged(watched, record, text)
        if found[0].id != "process-died" or found[0].exhibits:  # an exhibit quotes the line that gave the cause
            return found
        if raised := _raised(watched, record, with_lost_peers=False):
            return raised
    return _raised(watched, record, with_lost_peers=True) or found


def _as_logged(watched: Watched, record: JobRecord, output: str) -> list[Finding]:
    ranks = [replace(record.ranks[0], output=output)]
    return crashes.diagnose(replace(record, ranks=ranks, device="cpu"))


def _raised(watched: Watched, record: JobRecord, with_lost_peers: bool) -> list[Finding]:
    """The exceptions in the journals, if the command's exit code can be the result of one."""

    def counts(pid: int, crash: Crash) -> bool:
        return (pid in watched.recordings or not watched.ranks) and (with_lost_peers or not crash.lost_peer)

    code = record.ranks[0].exit_code or 0
    if code <= 0 and code != -signal.SIGABRT:  # gloo and NCCL may abort while Python exits
        return []
    numbers = watched.rank_numbers
    raised = [(pid, crash) for pid, crash in watched.crashes.items() if counts(pid, crash)]
    ranks = [RankRecord(numbers.get(pid, 0), pid, "failed", crash=crash) for pid, crash in raised]
    return crashes.diagnose(replace(record, ranks=ranks, device="cpu"))


def conclude(report: Report, watched: Watched) -> Report:
    """Add the job's ending to a report on its memory. A failure or a hang comes first."""
    if watched.is_real and watched.record and watched.record.ending in ("timeout", "stopped"):
        report.summary += " The command was then ended."
    found = failures(watched)
    for finding in found[:1]:
        _add_replay(report, finding, watched)
    if watched.stall and watched.record and not found:
        found = exhaustion(watched.record.ranks[0].output)
    if watched.stall and not any(finding.id in CONSEQUENCES for finding in found):
        found.insert(0 if watched.stall.is_deadlock else len(found), stuck(watched.stall))
    if found:
        _put_first(report, found, watched)
    is_unexplained = any(each.id == "stuck" or (each.id == "process-died" and not each.exhibits) for each in found)
    if is_unexplained and watched.shares_terminal and not watched.output.has_errors:
        found[0].detail = f"{found[0].detail} {_OUTPUT_NOT_READ}".strip()
    report.exhibits += [Note(text) for text in _notes(watched)]
    report.exhibits += [Listing(error, "trainkit's error", folded=True) for error in watched.errors[:1]]
    if watched.record:
        output = watched.record.ranks[0].output.strip()
        if watched.shares_terminal and not any(finding.id == "process-died" for finding in found):
            output = "\n".join(line[-200:] for line in output.split("\n")[-_ECHOED_LINES:])
        report.exhibits += [Listing(output, "Output", folded=True)] if output else []
        if watched.record.job.command:
            report.facts["exit_code"] = watched.record.ranks[0].exit_code
    report.facts["stuck"] = watched.stall is not None
    return report


def _is_consequence(failure: Finding, causes: list[Finding]) -> bool:
    on_gpu = any(cause.facts.get("on_gpu") and cause.id != "gpu-cache-growth" for cause in causes)
    return bool(causes) and (failure.id in CONSEQUENCES or (on_gpu and failure.id.startswith("cuda-oom")))


def _put_first(report: Report, found: list[Finding], watched: Watched) -> None:
    causes, first = report.findings, found[0]
    if _is_consequence(first, causes):
        report.findings = causes + found
        report.summary += " The job then failed because of this growth."
        return
    is_only_slow = first.id == "stuck" and not (watched.stall and watched.stall.is_idle)
    report.findings = causes + found if is_only_slow else found + causes
    if not causes and not is_only_slow:
        report.facts["growth"] = "undecided"
        report.exhibits = [each for each in report.exhibits if not isinstance(each, Note)]  # notes on harmless growth
    steps = watched.recording.main.steps
    when = f"after {plural(steps, 'step')}" if steps else "before its first step" if watched.recordings else ""
    if "stuck_seconds" in first.facts:
        event = "made no progress" if is_only_slow else "got stuck"
    else:
        event = "was ended" if first.id in _NOT_ITS_OWN_FAILURES else "failed"
    opening = f"The job {event} {when}".strip() + f": {first.headline.removesuffix('.')}."
    report.summary = f"{opening} {report.summary}" if causes else opening


def stuck(stall: NoProgress) -> Finding:
    alike: dict[object, list[tuple[int | None, Waiting]]] = {}
    for rank, place in sorted(stall.places, key=lambda pair: pair[0] or 0):
        alike.setdefault((tuple(place.stack), place.position), []).append((rank, place))
    waited = format_seconds(stall.seconds)
    if stall.is_deadlock:
        finding = Finding("ddp-rank-mismatch", f"The ranks have waited for each other for {waited}")
        if crashes.has_left_the_loop([place.position for _, place in stall.places]):
            finding.detail, advice = crashes.LEFT_THE_LOOP
            finding.fixes = [Fix("shared-decision", summary=advice)]
        elif len({place.position.batches for _, place in stall.places}) > 1:
            finding.detail = "They have read different numbers of batches, so one may be in a step that another skips."
            finding.fixes = [Fix("even-batches", summary=_EVEN_BATCHES)]
    else:
        finding = Finding("stuck", f"The job has {'done nothing' if stall.is_idle else 'taken no step'} for {waited}")
        finding.detail = (
            "It may be waiting for input or the network." if stall.is_idle else "It is busy, so it may only be slow."
        )
    for group in alike.values():
        numbers, place = [rank for rank, _ in group if rank is not None], group[0][1]
        who = name_ranks(numbers) if numbers else "the job"
        lines = [frame for frame in place.stack if frame.is_user][-1:] or place.stack[-1:]
        finding.locations += [Location(at.file, at.line, at.code, f"{who} {_state(place)}") for at in lines]
        stack = "\n".join(f'  File "{f.file}", line {f.line}, in {f.function}' for f in place.stack)
        finding.exhibits += [Listing(stack, f"Stack of {who}", folded=True)] if len(alike) <= 2 else []
    finding.facts = {"stuck_seconds": round(stall.seconds, 1), "ranks": [rank for rank, _ in stall.places]}
    return finding


def _state(place: Waiting) -> str:
    position, inner = place.position, [f"is in `{frame.function}`" for frame in place.stack[-1:] if not frame.is_user]
    parts = [place.doing or "".join(inner) or "is here"]
    if position.batches:
        parts.append(f"after {plural(position.batches, 'batch', 'batches')} of this epoch")
    if position.last_collective:
        parts.append(f"last collective {position.last_collective}")
    return ", ".join(parts)


def stall_notice(stall: NoProgress) -> str:
    """The message that is printed while a stuck job is still running."""
    finding = stuck(stall)
    places = (f"\n  {at.file}, line {at.line}: {at.note}\n      {at.code}" for at in finding.locations)
    return f"{finding.headline}. trainkit does not stop the job. Press Ctrl-C to stop it.{''.join(places)}"


def _add_replay(report: Report, failure: Finding, watched: Watched) -> None:
    """Move the snapshot out of the run's folder, which will be removed, and add the result of replaying it."""
    if not watched.snapshots or "oom" not in failure.id:
        return
    with suppress(OSError):
        descriptor, kept = tempfile.mkstemp(".pickle", "trainkit-out-of-memory-")
        os.close(descriptor)
        shutil.copyfile(watched.snapshots[0], kept)
        report.facts["snapshot"] = kept
        try:
            replayed = trainkit.replay(kept)
        except BadInput as error:
            return failure.exhibits.append(Note(str(error), "The snapshot could not be replayed"))
        report.facts["replay"] = {"summary": replayed.summary, "findings": [each.id for each in replayed.findings]}
        answers = " ".join(f"{each.headline}." for each in replayed.findings)
        text = f"{replayed.summary} {answers} For the details, run `trainkit replay {kept}`."
        failure.exhibits += [
            Note(text, "Replay of the memory snapshot"),
            *(replace(each, folded=True) for each in replayed.exhibits[:1]),
        ]
        for each in (each for each in replayed.findings if each.id.startswith("cuda-oom")):
            failure.id, failure.headline = each.id, each.headline
            failure.detail, failure.fixes = each.detail, each.fixes


def _notes(watched: Watched) -> list[str]:
    notes = list(watched.notes)
    if watched.record and watched.record.too_old:
        notes.append(
            f"{watched.record.too_old} is too old for trainkit to inspect, so the job was watched from outside."
        )
    elif watched.is_real and watched.record and not (watched.record.torch_version or watched.errors or watched.crashes):
        notes.append(_FROM_OUTSIDE)
    if watched.errors:
        error = watched.errors[0].strip().splitlines()[-1]
        notes.append(f"trainkit stopped measuring inside the job after an error ({error}). The job was not affected.")
    return notes
