"""`launch`: run a function on real torch.distributed ranks in the background."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from trainkit.errors import BadInput, require_callable, require_choice, require_count, require_env, require_seconds
from trainkit.exhibits import Exhibit, Listing, Note
from trainkit.logs import crashes
from trainkit.report import Finding, Report
from trainkit.run.handle import Run
from trainkit.run.records import KEPT_OUTPUT_BYTES, Job, JobRecord
from trainkit.run.session import Session
from trainkit.units import format_bytes, format_seconds, name_ranks, parse_size, plural

MOST_RANKS = 64
UNFOLDED_OUTPUT_LINES = 12


def launch(
    fn: Callable[..., Any],
    *args: Any,
    ranks: int = 1,
    device: str = "auto",
    timeout: float | None = 1800,
    memory_limit: int | str | None = None,
    env: Mapping[str, str] | None = None,
) -> Run:
    """Call `fn(*args)` on each rank, with the process group ready and torchrun's variables set.

    `device` is "auto", "cpu" or "cuda"; `tk.device()` gives a rank its own. `timeout` is in seconds, or None.
    `memory_limit` covers all ranks and their workers, and defaults to 90% of what the machine or cgroup has left.
    `env` adds environment variables. A failure of `fn` is a finding in the report, not an exception here.
    """
    require_callable("fn", fn)
    _require_arguments(fn, args)
    require_choice("device", device, ("auto", "cpu", "cuda"))
    job = Job(
        fn=_call,
        exits_as_script=True,
        ranks=require_count("ranks", ranks, most=MOST_RANKS),
        device=device,
        env=require_env(env),
        timeout=None if timeout is None else require_seconds("timeout", timeout),
        memory_limit=None if memory_limit is None else parse_size(memory_limit, "memory_limit"),
    )
    return Run(partial(_run_and_report, job), verb="launch", ship={"fn": fn, "args": args})


def _require_arguments(fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except (ValueError, TypeError):  # some builtins have none
        return
    try:
        signature.bind(*args)
    except TypeError as error:
        name = getattr(fn, "__name__", "fn")
        raise BadInput(
            f"launch cannot call {name} with {plural(len(args), 'argument')}: {error}. "
            "launch does not pass the rank. To get it, call torch.distributed.get_rank()."
        ) from None


def _call(shipped: dict[str, Any]) -> Any:
    return shipped["fn"](*shipped["args"])


def _run_and_report(job: Job, session: Session) -> Report:
    record = session.run(job)
    findings = crashes.diagnose(record)
    session.failed = bool(findings)
    report = Report("launch", crashes.verdict_for(findings), _summary(record, findings), findings=findings)
    report.results = [rank.result for rank in record.ranks]
    report.exhibits = [*session.history.exhibits(), *_outputs(record)]
    if fallback := session.environment.get("fell back to"):
        report.exhibits.insert(0, Note(f"It fell back to {fallback}. That is no fault of your code."))
    report.facts = {
        "ranks": job.ranks,
        "backend": record.backend,
        "device": record.device,
        "seconds": record.seconds,
        "peak_host_bytes": record.peak_host_bytes,
        "memory_limit_bytes": record.memory_limit,
    }
    if record.ranks[0].pid is None:
        report.facts["seconds"] = None
    report.unknown = {
        key: "the run was too short to measure this" for key, value in report.facts.items() if value is None
    }
    if record.ending == "stopped" and not findings and not record.succeeded:
        report.verdict = "inconclusive"
        report.exhibits += crashes.whereabouts(record.ranks)[1]
    return report


def unfinished(session: Session, record: JobRecord, verb: str, summary: str) -> Report:
    """The report of a job that gave no result: why it died, or nothing if it was stopped."""
    findings = crashes.diagnose(record)
    session.failed = bool(findings)
    return Report(verb, crashes.verdict_for(findings) if findings else "inconclusive", summary, findings=findings)


def _summary(record: JobRecord, findings: list[Finding]) -> str:
    ranks = plural(len(record.ranks), "rank")
    if record.backend is None:
        return f"{'Stopped' if record.ending == 'stopped' else 'Ended'} before {ranks} had started."
    if record.device == "cpu":
        where = "gloo on CPU"
    else:
        where = "NCCL, a GPU for each rank" if record.backend == "nccl" else "gloo with CUDA tensors"
    how = "finished in" if record.succeeded else "failed after" if findings else "stopped after"
    return f"{ranks} ({where}) {how} {format_seconds(record.seconds)}."


def _outputs(record: JobRecord) -> list[Exhibit]:
    ranks_by_output: dict[tuple[str, int], list[int]] = {}
    for rank in record.ranks:
        if rank.output.strip():
            ranks_by_output.setdefault((rank.output, rank.output_bytes), []).append(rank.rank)
    listings: list[Exhibit] = []
    for (output, size), ranks in ranks_by_output.items():
        title = f"Output of {name_ranks(ranks)}"
        if size > KEPT_OUTPUT_BYTES:
            title += f" (the last {format_bytes(KEPT_OUTPUT_BYTES)} of {format_bytes(size)})"
        is_long = output.count("\n") > UNFOLDED_OUTPUT_LINES or len(output) > 200 * UNFOLDED_OUTPUT_LINES
        listings.append(Listing(output, title, folded=is_long))
    return listings
