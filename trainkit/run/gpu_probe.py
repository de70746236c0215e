"""Tries this machine's GPUs for code that asks for them by name, and so cannot be handed another device."""

import os
from collections.abc import Mapping
from importlib import import_module

from trainkit.exhibits import Note
from trainkit.inject import inside
from trainkit.report import Report
from trainkit.run import gpu_meter
from trainkit.run.handle import Run
from trainkit.run.records import Job, JobRecord
from trainkit.run.session import Session

_PATIENT_SECONDS = 120  # NCCL may hang where it cannot start
_hangs: dict[object, str] = {}  # kept, so that the next run does not wait again


def why_not_on_gpus(outer: Session, ranks: int, picks_its_own: bool, env: Mapping[str, str] | None = None) -> str:
    """Why the job must go to the CPU though there are GPUs, or nothing.

    A job that `picks_its_own` takes the GPU of its rank, and NCCL. Any other can be given a spare GPU, and gloo.
    """
    if len(gpu_meter.cards()) < (ranks if picks_its_own else 1):
        return ""
    question = ranks, picks_its_own, tuple(sorted({**os.environ, **(env or {})}.items()))
    if question in _hangs:
        return _hangs[question]
    outer.status("trying the GPUs")
    record = run_apart(
        outer, Job(_placed, ranks=ranks, env=dict(env or {}), timeout=_PATIENT_SECONDS, sample_seconds=None)
    )
    if record is None:
        return ""
    reason = _reason(record, record.environment.get("fell back to", "").partition("since ")[2], picks_its_own)
    _hangs.update({question: reason} if record.ending == "timeout" else {})
    return reason


def run_apart(outer: Session, job: Job) -> JobRecord | None:
    """Run a job in a session of its own, so that none of the user's code is loaded."""
    records: list[JobRecord] = []

    def work(session: Session) -> Report:
        records.append(session.run(job, shown=False))
        return Report("launch", "healthy", "")

    Run(work, verb="launch").wait_within(outer)
    return next(iter(records), None)


def with_fallback(report: Report, reason: str) -> Report:
    if reason:
        report.environment["fell back to"] = f"the CPU, since {reason}"
        report.exhibits.insert(0, Note(f"It fell back to the CPU, since {reason}. That is no fault of your code."))
    return report


def _placed(_: object) -> tuple[int | None, int]:
    return inside.device().index, import_module("torch").cuda.device_count()


def _reason(record: JobRecord, problem: str, picks_its_own: bool) -> str:
    if record.ending == "timeout":
        return f"the GPUs gave no answer in {_PATIENT_SECONDS} s"
    if record.ending == "exited" and not record.succeeded:  # a broken driver or NCCL may abort, and raise nothing
        return "a process that only tried the GPUs died"
    if record.device == "cpu":
        return problem
    if not (picks_its_own and record.succeeded):
        return ""
    cards, visible = [rank.result[0] for rank in record.ranks], record.ranks[0].result[1]
    if visible < len(cards):
        return ""  # it goes to the CPU as on any machine with too few
    passed_over = [f"GPU {rank} is busy or cannot be used" for rank, card in enumerate(cards) if card != rank]
    return next(iter(passed_over), problem if len(cards) > 1 else "")
