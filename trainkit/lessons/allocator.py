"""Lesson 3's functions: run a workload on a GPU or on the model of its allocator, and compare runs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from trainkit.errors import require_callable
from trainkit.exhibits import Basis, Curves, Exhibit, Lane, Line, Mark, Note, Span, Table, Tone
from trainkit.gpu_memory.gpus import ASSUMED_CONTEXT
from trainkit.gpu_memory.segments import bytes_in, segment_map
from trainkit.gpu_memory.settings import parse_conf
from trainkit.launching import unfinished
from trainkit.lessons.allocator_gpus import LessonGpu, Observation, OutOfRoom, observe_in_rank, observe_model
from trainkit.report import Report, Verdict
from trainkit.run import gpu_meter
from trainkit.run.handle import Run
from trainkit.run.records import Job
from trainkit.run.session import Session
from trainkit.units import GiB, format_bytes, parse_size

SAMPLE_SNAPSHOT = Path(__file__).with_name("allocator_snapshot.pickle.xz")
PLAYGROUND_CARD = 2 * GiB
MOST_MOVES_LISTED = 12
_FREE = "free on the GPU"

Move = tuple[str, str, int]  # "allocate", "free" or "empty_cache", with a tensor's name and size where they apply


def observe(workload: Callable[..., object], *, conf: str = "", card: int | str = "24GiB", **options: Any) -> Run:
    """Call `workload(gpu, **options)` in a child process, with the options in `conf` and a GPU of size `card`."""
    require_callable("workload", workload)
    return _start(partial(workload, **options), conf, parse_size(card, "card"), _steps_report)


def play(moves: Sequence[Move], conf: str = "") -> Report:
    """The playground after some moves. The model answers at once; a GPU needs a child process."""
    workload, describe = partial(_make_moves, list(moves)), partial(_playground_report, moves)
    if gpu_meter.cards():
        return _start(workload, conf, PLAYGROUND_CARD, describe).wait()
    return describe(observe_model(workload, conf, PLAYGROUND_CARD))


def without_failures(moves: Sequence[Move], conf: str) -> list[Move]:
    failed = observe_model(partial(_make_moves, list(moves)), conf, PLAYGROUND_CARD).failed_names
    return [move for move in moves if move[1] not in failed]


def compare(runs: Mapping[str, Report | Run]) -> Table:
    """Runs from `observe`, or their reports, side by side."""
    reports = {label: run.wait() if isinstance(run, Run) else run for label, run in runs.items()}
    rows, first = [], next((each for each in reports.values() if each.facts), next(iter(reports.values())))
    tones: list[Tone] = []
    for label, report in reports.items():
        if not (facts := report.facts):
            rows.append([label, "", "", "", report.findings[0].headline if report.findings else "stopped"])
            tones.append("warn")
            continue
        sizes = (format_bytes(facts[f"peak_{kind}_bytes"]) for kind in ("allocated", "reserved"))
        ending = f"out of memory at step {facts['steps']}" if facts["out_of_memory"] else "finishes"
        rows.append(
            [
                label if report.basis == first.basis else f"{label} ({report.basis})",
                *sizes,
                f"{facts['driver_calls']:,}",
                ending,
            ]
        )
        tones.append("bad" if facts["out_of_memory"] else "")
    columns = ["Run", "Peak allocated", "Peak reserved", "Calls to the driver", "Outcome"]
    return Table("Side by side", columns, rows, first.basis, tones)


def _start(
    workload: Callable[[LessonGpu], object], conf: str, card: int, describe: Callable[[Observation], Report]
) -> Run:
    parse_conf(conf)
    env = {"PYTORCH_CUDA_ALLOC_CONF": conf}
    job = Job(fn=observe_in_rank, args=(conf, card), process_group=False, env=env, timeout=120, sample_seconds=None)

    def drive(session: Session) -> Report:
        record = session.run(job)
        if record.succeeded:
            return describe(record.ranks[0].result)
        summary = "Stopped." if session.stopping.is_set() else "The workload did not finish."
        return unfinished(session, record, "allocator", summary)

    return Run(drive, verb="allocator", ship={"workload": workload})


def _make_moves(moves: list[Move], gpu: LessonGpu) -> None:
    tensors = {}
    for index, (action, name, size) in enumerate(moves):
        if action == "allocate":
            try:
                tensors[name] = gpu.empty(size // 4, name=name)
            except OutOfRoom:
                if index == len(moves) - 1:
                    raise
        elif action == "free":
            tensors.pop(name, None)
        else:
            gpu.empty_cache()
    gpu.show()


def _playground_report(moves: Sequence[Move], seen: Observation) -> Report:
    now = seen.shown
    summary = (
        f"Allocated {format_bytes(now.allocated)}, reserved {format_bytes(now.reserved)}, "
        f"nvidia-smi {format_bytes(now.smi)}."
    )
    picture = segment_map(seen.segments, "Segments", _basis(seen))
    free = seen.card - ASSUMED_CONTEXT // seen.divisor - now.reserved
    picture.lanes.append(Lane(format_bytes(free), [Span(0, free, _FREE)]))
    picture.legend[_FREE] = "green"
    if seen.failed_names and not seen.out_of_memory:
        summary += f" {' and '.join(seen.failed_names)} could not be allocated."
    history = Note("; ".join(_in_words(move, seen) for move in moves[-MOST_MOVES_LISTED:]) or "none", "Steps so far")
    report = _report(seen, f"{_failure(seen)} {summary}".strip(), [picture, history])
    tensors = [piece.label for segment in seen.segments for piece in segment.pieces if piece.label]
    tensors.sort(key=lambda name: (len(name), name))
    report.facts |= {"allocated_bytes": now.allocated, "reserved_bytes": now.reserved, "tensors": tensors}
    report.facts["failed"] = seen.failed_names
    return report


def _in_words(move: Move, seen: Observation) -> str:
    action, name, size = move
    if action == "allocate":
        made = f"`{name} = {format_bytes(size)}`"
        return f"{made} (failed)" if name in seen.failed_names else made
    return f"`del {name}`" if action == "free" else "`empty_cache()`"


def _steps_report(seen: Observation) -> Report:
    steps = [float(step) for step in range(1, len(seen.highs) + 1)]
    lines = [
        Line("nvidia-smi", steps, [high.smi for high in seen.highs], "red"),
        Line("reserved", steps, [high.reserved for high in seen.highs], "orange"),
        Line("allocated", steps, [high.allocated for high in seen.highs], "blue"),
        Line("allocated between steps", steps[: len(seen.between_steps)], [*seen.between_steps], "teal", dashed=True),
    ]
    levels = [Mark(seen.card, "GPU size")] if seen.divisor == 1 else []
    curves = Curves("The highest reading in each step", lines, _basis(seen), x_label="step", levels=levels)
    when = "when the request failed" if seen.out_of_memory else "at the peak of allocated memory"
    picture = segment_map(seen.segments, f"Segments {when}", _basis(seen))
    picture.folded = not seen.out_of_memory
    allocated, reserved = max(high.allocated for high in seen.highs), max(high.reserved for high in seen.highs)
    smi = max((high.smi for high in seen.highs if high.smi is not None), default=None)
    summary = _failure(seen) or (
        f"The log would show {format_bytes(allocated)}. PyTorch reserved {format_bytes(reserved)}, "
        f"and nvidia-smi shows {format_bytes(smi)}."
    )
    report = _report(seen, summary, [curves, picture])
    report.facts |= {
        "peak_allocated_bytes": allocated,
        "peak_reserved_bytes": reserved,
        "peak_nvidia_smi_bytes": smi,
        "allocated_between_steps_bytes": seen.between_steps,
        "steps": len(seen.highs),
        "driver_calls": seen.driver_calls,
    }
    if smi is None:
        report.unknown["peak_nvidia_smi_bytes"] = "NVML gives no figure for this process here, as in many containers"
    return report


def _report(seen: Observation, summary: str, exhibits: list[Exhibit]) -> Report:
    if seen.device is None:
        source = f"Modelled for a GPU of {format_bytes(seen.card)}. CUDA itself uses {format_bytes(ASSUMED_CONTEXT)}."
    else:
        scaled = f", with every size divided by {seen.divisor} to fit it" if seen.divisor > 1 else ""
        source = f"Measured on {seen.device}{scaled}, limited to {format_bytes(seen.card)}."
    facts = {
        "out_of_memory": seen.out_of_memory,
        "failed_request_bytes": seen.failed_request if seen.out_of_memory else 0,
        "stranded_bytes": bytes_in(seen.segments, "stranded"),
    }
    verdict: Verdict = "faulty" if seen.out_of_memory else "healthy"
    return Report("allocator", verdict, f"{summary} {source}", _basis(seen), facts=facts, exhibits=exhibits)


def _failure(seen: Observation) -> str:
    if not seen.out_of_memory:
        return ""
    return (
        f"Out of memory: tried to allocate {format_bytes(seen.failed_request)}, with "
        f"{format_bytes(seen.shown.allocated)} allocated and "
        f"{format_bytes(seen.shown.reserved - seen.shown.allocated)} reserved but unallocated."
    )


def _basis(seen: Observation) -> Basis:
    return "modelled" if seen.device is None else "measured"
