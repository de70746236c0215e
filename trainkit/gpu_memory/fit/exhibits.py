"""The tables and pictures of `fit`'s report."""

from bisect import bisect_right
from dataclasses import replace

from trainkit.exhibits import Color, Curves, Lane, Lanes, Line, Mark, Span, Table, Tone
from trainkit.gpu_memory.fit.diagnosis.accounting import Breakdown
from trainkit.gpu_memory.fit.diagnosis.safety import CAUSES, Budget
from trainkit.gpu_memory.fit.records import file_and_line
from trainkit.gpu_memory.segments import segment_map
from trainkit.run.history import memory_lines
from trainkit.units import format_bytes

TOP = 8
_CARD_IN_VIEW = 3  # a GPU is drawn if it is less than this many times the peak
_MOST_STEP_MARKS = 20
_IN_USE: dict[str, Color] = {
    "parameters": "blue",
    "gradients": "teal",
    "optimizer state": "purple",
    "activations": "green",
    "temporaries": "yellow",
}
_COLORS: dict[str, Color] = _IN_USE | {
    "cached": "pale",
    "stranded": "orange",
    "further cache": "brown",
    "context": "grey",
}
_MEANINGS = {
    "parameters": "weights, buffers, and what else is there before the first pass",
    "gradients": "including DDP's communication buffers",
    "optimizer state": "such as Adam's two moments",
    "activations": "the batch, and what is kept for backward",
    "temporaries": "short-lived results, and cuBLAS workspaces",
    "cached": "free and reusable; `empty_cache` returns it",
    "stranded": "free, but in segments that are partly in use",
    "further cache": "the extra cache when reserved memory has its own peak, at another moment",
}


def ledger_bar(breakdown: Breakdown) -> Lanes:
    spans, position = [], 0
    for name, size in breakdown.ledger.items():
        if size:
            spans.append(Span(position, size, name, format_bytes(size)))
            position += size
    marks = _card_mark(breakdown, position)
    legend = {span.kind: _COLORS[span.kind] for span in spans}
    return Lanes("Where the memory goes", [Lane("", spans)], legend, breakdown.basis, marks=marks)


def _card_mark(breakdown: Breakdown, peak: int) -> list[Mark]:
    capacity = breakdown.settings.capacity
    return [Mark(capacity, f"{format_bytes(capacity)} GPU")] if capacity and capacity < _CARD_IN_VIEW * peak else []


def ledger_table(breakdown: Breakdown) -> Table:
    ledger, total = breakdown.ledger, sum(breakdown.ledger.values())
    context = "measured by NVML" if breakdown.context_is_measured else "assumed. The option `context` changes it"
    meanings = _MEANINGS | {"context": f"CUDA itself and its libraries' code: {context}"}
    rows = [[name, format_bytes(size), f"{size / total:.0%}", meanings[name]] for name, size in ledger.items()]
    rows.append(["total", format_bytes(total), "100%", "the most that nvidia-smi shows for the process"])
    allocated = sum(ledger[name] for name in _IN_USE)
    caption = (
        f"The first five lines are `max_memory_allocated()`, {format_bytes(allocated)}. "
        f"All but the context are `max_memory_reserved()`, {format_bytes(total - ledger['context'])}."
    )
    title = f"Memory at the peak, {breakdown.when(breakdown.peak.event)}"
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
    lanes = segment_map(breakdown.peak.segments, "The allocator's segments at the peak", breakdown.basis, _IN_USE)
    return replace(lanes, folded=True)


def budget_table(budget: Budget) -> Table:
    rows = [[CAUSES[cause][0], format_bytes(size), CAUSES[cause][1]] for cause, size in budget.parts.items()]
    total = sum(budget.parts.values())
    rows.append(["total", format_bytes(total), "reserved, on a GPU that is not full"])
    caption = ""
    if budget.safe_reserved < total:
        caption = f"A full GPU makes PyTorch release its cache, so {format_bytes(budget.safe_reserved)} is enough."
    return Table("What to plan for", ["", "size", "why"], rows, "modelled", caption=caption)


def holders(breakdown: Breakdown) -> list[Table]:
    when = f"These are the sizes when the passes use the most memory, {breakdown.when(breakdown.busiest.event)}."
    lines = [
        [
            file_and_line(site),
            f"`{site.code:.90}`" if site.code else "",
            format_bytes(size),
            f"{count:,}",
        ]
        for site, size, count in breakdown.by_line()[:TOP]
    ]
    modules = [
        [f"`{path}`" if path else "the model's own forward", format_bytes(passing), format_bytes(lasting)]
        for path, passing, lasting in breakdown.by_module()[:TOP]
    ]
    columns = ["module", "activations and temporaries", "weights, gradients and state"]
    starred = when + " A `*` stands for every numbered layer."
    tables = [
        Table(
            "The lines that hold the most", ["line", "code", "size", "tensors"], lines, breakdown.basis, caption=when
        ),
        Table(
            "The modules that hold the most", columns, modules, breakdown.basis, caption=starred, folded=len(lines) > 3
        ),
    ]
    return [table for table in tables if table.rows]
