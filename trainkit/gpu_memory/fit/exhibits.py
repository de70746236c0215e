"""The tables and pictures of `fit`'s report."""

from bisect import bisect_right
from dataclasses import replace
from typing import get_args

from trainkit.exhibits import Color, Curves, Lane, Lanes, Line, Mark, Span, Table, Tone
from trainkit.gpu_memory.fit.diagnosis.accounting import CAUSES, Breakdown, Budget
from trainkit.gpu_memory.fit.records import file_and_line
from trainkit.gpu_memory.segments import segment_map
from trainkit.inject.tracing.records import Kind
from trainkit.run.history import memory_lines
from trainkit.units import format_bytes

TOP = 8
_CARD_IN_VIEW = 3  # a GPU is drawn if it is less than this many times the peak
_MOST_STEP_MARKS = 20
# Each line of the breakdown: its colour, and what it is.
_LINES: dict[str, tuple[Color, str]] = {
    "parameters": ("blue", "weights, buffers, and what else is there before the first pass"),
    "gradients": ("teal", "including DDP's communication buffers"),
    "optimizer state": ("purple", "such as Adam's two moments"),
    "activations": ("green", "the batch, and what is kept for backward"),
    "temporaries": ("yellow", "short-lived results, and cuBLAS workspaces"),
    "cached": ("pale", "free and reusable; `empty_cache` returns it"),
    "stranded": ("orange", "free, but in segments that are partly in use"),
    "further cache": ("brown", "the extra cache when reserved memory has its own peak, at another moment"),
    "context": ("grey", "CUDA itself and its libraries' code"),
}
_IN_USE = {kind: _LINES[kind][0] for kind in get_args(Kind)}


def ledger_bar(breakdown: Breakdown) -> Lanes:
    spans, position = [], 0
    for name, size in breakdown.ledger.items():
        if size:
            spans.append(Span(position, size, name, format_bytes(size)))
            position += size
    marks = _card_mark(breakdown, position)
    legend = {span.kind: _LINES[span.kind][0] for span in spans}
    return Lanes("Where the memory goes", [Lane("", spans)], legend, breakdown.basis, marks=marks)


def _card_mark(breakdown: Breakdown, peak: int) -> list[Mark]:
    capacity = breakdown.settings.capacity
    return [Mark(capacity, f"{format_bytes(capacity)} GPU")] if capacity and capacity < _CARD_IN_VIEW * peak else []


def ledger_table(breakdown: Breakdown, is_context_measured: bool) -> Table:
    ledger, total = breakdown.ledger, sum(breakdown.ledger.values())
    rows = [[name, format_bytes(size), f"{size / total:.0%}", _LINES[name][1]] for name, size in ledger.items()]
    rows[-1][-1] += ": measured by NVML" if is_context_measured else ": assumed. The option `context` changes it"
    rows.append(["total", format_bytes(total), "100%", "the most that nvidia-smi shows for the process"])
    allocated = sum(ledger[name] for name in _IN_USE)
    caption = (
        f"The first five lines are `max_memory_allocated()`, {format_bytes(allocated)}. "
        f"All but the context are `max_memory_reserved()`, {format_bytes(total - ledger['context'])}."
    )
    title = f"Memory at the peak, {breakdown.when(breakdown.peak.last_event)}"
    if breakdown.on_card.failure:
        title += ", on a GPU that is large enough"
    tones: list[Tone] = ["quiet" if not size else "" for size in (*ledger.values(), total)]
    return Table(title, ["", "size", "share", "what it is"], rows, breakdown.basis, tones, caption)


def curve(breakdown: Breakdown) -> Curves:
    trace, shown = breakdown.trace, breakdown.shown
    starts = sorted({phase.step: phase.start for phase in reversed(trace.phases[1:])}.values())
    ends, first = [*starts[1:], len(trace.events)], starts[0]

    def in_steps(position: int) -> float:
        step = bisect_right(starts, first + position) - 1
        return round(step + (first + position - starts[step]) / (ends[step] - starts[step]), 5)

    context = breakdown.settings.context
    lines = memory_lines(shown.allocated[first:], shown.reserved[first:], in_steps)
    lines.insert(0, Line("nvidia-smi", lines[0].x, [(y or 0) + context for y in lines[0].y], "grey", dashed=True))
    levels = _card_mark(breakdown, shown.peak_reserved + context)
    marks = [Mark(step) for step in range(1, len(starts))] if len(starts) <= _MOST_STEP_MARKS else []
    caption = "Within a step, the axis counts allocations and frees, not time."
    return Curves("Memory over the steps", lines, breakdown.basis, "steps", marks=marks, levels=levels, caption=caption)


def peak_map(breakdown: Breakdown) -> Lanes:
    segments = breakdown.peak.allocator.segments()
    return replace(segment_map(segments, "The allocator's segments at the peak", breakdown.basis, _IN_USE), folded=True)


def budget_table(budget: Budget) -> Table:
    rows = [[CAUSES[cause][0], format_bytes(size), CAUSES[cause][1]] for cause, size in budget.parts.items()]
    total = sum(budget.parts.values())
    rows.append(["total", format_bytes(total), "reserved, on a GPU that is not full"])
    caption = ""
    if budget.safe_reserved < total:
        caption = f"A full GPU makes PyTorch release its cache, so {format_bytes(budget.safe_reserved)} is enough."
    return Table("What to plan for", ["", "size", "why"], rows, "modelled", caption=caption)


def holders(breakdown: Breakdown) -> list[Table]:
    when = f"These are the sizes when the passes use the most memory, {breakdown.when(breakdown.busiest.last_event)}."
    lines = [
        [file_and_line(site), f"`{site.code:.90}`" if site.code else "", format_bytes(size), f"{count:,}"]
        for site, size, count in breakdown.by_line()[:TOP]
    ]
    modules = [
        [f"`{path}`" if path else "the model's own forward", format_bytes(passing), format_bytes(lasting)]
        for path, passing, lasting in breakdown.by_module()[:TOP]
    ]
    columns = ["module", "activations and temporaries", "weights, gradients and state"]
    starred = when + " A `*` stands for every numbered layer."
    basis = breakdown.basis
    tables = [
        Table("The lines that hold the most", ["line", "code", "size", "tensors"], lines, basis, caption=when),
        Table("The modules that hold the most", columns, modules, basis, caption=starred, folded=len(lines) > 3),
    ]
    return [table for table in tables if table.rows]
