"""One trace's accounts at its peak, and the tables and pictures that show them."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from trainkit.allocator.segment_map import segment_map
from trainkit.allocator.segments import bytes_in
from trainkit.observers.frames import Frame
from trainkit.observers.tracing.records import Kind, Trace
from trainkit.report.exhibits import Basis, Color, Curves, Lane, Lanes, Line, Mark, Span, Table, Tone
from trainkit.units import format_bytes
from trainkit.verbs.fit.accounting import Moment, Replay, kinds, moment, phase_at, replay
from trainkit.verbs.fit.records import Settings
from trainkit.verbs.fit.safety import Plan

TOP = 8
_POINTS = 400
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
    "gradients": "with DDP's buckets, if any",
    "optimizer state": "such as Adam's two moments",
    "activations": "the batch, and what is kept for backward",
    "temporaries": "short-lived results, and cuBLAS workspaces",
    "cached": "free and reusable; `empty_cache` returns it",
    "stranded": "free, but in segments that are partly in use",
    "further cache": "what reserved memory gains at its own peak, which is at another moment",
}
_CAUSES = {
    "traced": ("the steps", "the most that is reserved as they ran here"),
    "loop": ("your loop", "if it keeps the model's output, calls `zero_grad` late, or accumulates"),
    "cudnn": ("cuDNN", "room for each convolution to copy its input, weight and output"),
    "placement": ("placement", "one large block may land in a segment of its own, if requests come in another order"),
    "attention": ("attention", "another card or release may pick a kernel whose result has to be copied, and kept"),
    "cublas": ("cuBLAS", "its larger workspaces from compute capability 9.0, since the card is not named"),
    "nccl": ("NCCL", "its buffers, which lie outside PyTorch's allocator"),
    "queue": ("a queue", "what a `deque` of tensors gains until it reaches its `maxlen`"),
    "joining": ("validation's results", "room to join what the validation loop keeps, as `torch.cat` does"),
    "prefetch": ("Trainer's batches", "it moves all the batches of one step to the card at once"),
    "epoch": ("the rest of an epoch", "what the training loop would keep from the steps that were skipped"),
}


@dataclass
class Accounts:
    """A job that does not fit is shown as it would run on a card that is large enough."""

    trace: Trace
    settings: Settings
    basis: Basis
    context_is_measured: bool = False

    @cached_property
    def on_card(self) -> Replay:
        return replay(self.trace, self.settings)

    @cached_property
    def _shown_settings(self) -> Settings:
        return replace(self.settings, capacity=None) if self.on_card.failure else self.settings

    @cached_property
    def shown(self) -> Replay:
        return replay(self.trace, self._shown_settings) if self.on_card.failure else self.on_card

    @cached_property
    def kinds(self) -> list[Kind]:
        return kinds(self.trace)

    @cached_property
    def peak(self) -> Moment:
        return moment(self.trace, self._shown_settings, self.shown.fullest, self.kinds)

    @cached_property
    def ledger(self) -> dict[str, int]:
        """Taken when most is allocated. It adds up to the most that nvidia-smi would show."""
        lines = dict.fromkeys(_IN_USE, 0)
        for index, size in self.peak.blocks.items():
            lines[self.kinds[index]] += size
        lines |= {
            "cached": bytes_in(self.peak.segments, "cached"),
            "stranded": bytes_in(self.peak.segments, "stranded"),
        }
        if further := self.shown.peak_reserved - self.shown.reserved[self.peak.event]:
            lines["further cache"] = further
        return lines | {"context": self.settings.context}

    @cached_property
    def busiest(self) -> Moment:
        """When most is allocated during a forward or backward pass, which is when modules and lines hold memory."""
        events = (event for phase, span in self.trace.spans() if phase.stage != "optimizer" for event in span)
        event = max(events, key=lambda event: (self.shown.allocated[event], event))
        return self.peak if event == self.peak.event else moment(self.trace, self._shown_settings, event, self.kinds)

    def when(self, event: int) -> str:
        phase = phase_at(self.trace, event)
        if phase.stage == "set-up":
            return "while the model moves to the card"
        if phase.stage == "validation":
            return "during validation"
        return (
            f"in step {phase.step + 1}'s {'optimizer update' if phase.stage == 'optimizer' else phase.stage + ' pass'}"
        )

    def by_module(self) -> list[tuple[str, int, int]]:
        """(path, what its passes hold, what its weights hold), with numbered siblings added together."""
        passing: Counter[str] = Counter()
        lasting: Counter[str] = Counter()
        for index, size in self.busiest.blocks.items():
            if (module := self.trace.allocations[index].module) is not None:
                path = re.sub(r"(?<![^.])\d+(?=\.)", "*", module)
                (passing if self.kinds[index] in ("activations", "temporaries") else lasting)[path] += size
        return [(path, passing[path], lasting[path]) for path, _ in (passing + lasting).most_common()]

    def by_line(self) -> list[tuple[Frame, int, int]]:
        """(line, bytes, tensors)"""
        sizes: dict[Frame, list[int]] = defaultdict(list)
        for index, size in self.busiest.blocks.items():
            if site := self.trace.allocations[index].site:
                sizes[replace(site, function="")].append(size)
        return sorted(((site, sum(held), len(held)) for site, held in sizes.items()), key=lambda row: -row[1])


def ledger_bar(accounts: Accounts) -> Lanes:
    spans, position = [], 0
    for name, size in accounts.ledger.items():
        if size:
            spans.append(Span(position, size, name, format_bytes(size)))
            position += size
    capacity = accounts.settings.capacity
    marks = [Mark(capacity, f"{format_bytes(capacity)} card")] if capacity and capacity < 3 * position else []
    legend = {span.kind: _COLORS[span.kind] for span in spans}
    return Lanes("Where the memory goes", [Lane("", spans)], legend, accounts.basis, marks=marks)


def ledger_table(accounts: Accounts) -> Table:
    ledger, total = accounts.ledger, sum(accounts.ledger.values())
    context = "measured by NVML" if accounts.context_is_measured else "assumed; `context` sets it"
    meanings = _MEANINGS | {"context": f"CUDA itself and its libraries' code: {context}"}
    rows = [[name, format_bytes(size), f"{size / total:.0%}", meanings[name]] for name, size in ledger.items()]
    rows.append(["total", format_bytes(total), "100%", "the most that nvidia-smi shows for the process"])
    allocated = sum(ledger[name] for name in _IN_USE)
    caption = (
        f"The first five lines are `max_memory_allocated()`, {format_bytes(allocated)}. "
        f"All but the context are `max_memory_reserved()`, {format_bytes(total - ledger['context'])}."
    )
    title = f"The ledger at the peak, {accounts.when(accounts.peak.event)}"
    if accounts.on_card.failure:
        title += ", on a card that is large enough"
    tones: list[Tone] = ["quiet" if not size else "" for size in (*ledger.values(), total)]
    return Table(title, ["", "size", "share", "what it is"], rows, accounts.basis, tones, caption)


def curve(accounts: Accounts) -> Curves:
    trace, shown = accounts.trace, accounts.shown
    starts = sorted({phase.step: phase.start for phase in reversed(trace.phases[1:])}.values())
    x: list[float] = []
    events = []
    for step, (start, end) in enumerate(zip(starts, [*starts[1:], len(trace.events)], strict=True)):
        stride = max(1, (end - start) // max(2, _POINTS // len(starts)))
        for first in range(start, end, stride):
            # Keeping each stretch's least and most keeps every peak.
            stretch, height = range(first, min(first + stride, end)), shown.allocated.__getitem__
            for event in sorted({min(stretch, key=height), max(stretch, key=height)}):
                x.append(round(step + (event - start) / (end - start), 5))
                events.append(event)
    context, capacity = accounts.settings.context, accounts.settings.capacity
    lines = [
        Line("nvidia-smi", x, [shown.reserved[event] + context for event in events], "grey", dashed=True),
        Line("reserved", x, [shown.reserved[event] for event in events], "orange"),
        Line("allocated", x, [shown.allocated[event] for event in events], "blue"),
    ]
    near = capacity is not None and capacity < 3 * (shown.peak_reserved + context)
    levels = [Mark(capacity, f"{format_bytes(capacity)} card")] if capacity and near else []
    marks = [Mark(step) for step in range(1, len(starts))] if len(starts) <= 20 else []
    caption = "Within a step, the axis counts allocations and frees, not time."
    return Curves("Memory over the steps", lines, accounts.basis, "steps", marks=marks, levels=levels, caption=caption)


def peak_map(accounts: Accounts) -> Lanes:
    lanes = segment_map(accounts.peak.segments, "The allocator's segments at the peak", accounts.basis, _IN_USE)
    return replace(lanes, folded=True)


def cause_in_words(cause: str, plan: Plan) -> str:
    return f"{_CAUSES[cause][0]} ({format_bytes(plan.parts[cause])}: {_CAUSES[cause][1]})"


def plan_table(plan: Plan) -> Table:
    rows = [[_CAUSES[cause][0], format_bytes(size), _CAUSES[cause][1]] for cause, size in plan.parts.items()]
    total = sum(plan.parts.values())
    rows.append(["total", format_bytes(total), "reserved, on a card with room to spare"])
    caption = ""
    if plan.safe_reserved < total:
        caption = f"A full card gives back its cache and tries again, so {format_bytes(plan.safe_reserved)} is enough."
    return Table("What to plan for", ["", "size", "why"], rows, "modelled", caption=caption)


def holders(accounts: Accounts) -> list[Table]:
    when = f"At the fullest point of the passes, {accounts.when(accounts.busiest.event)}."
    lines = [
        [
            f"{short_path(site.file)}:{site.line}",
            f"`{site.code:.90}`" if site.code else "",
            format_bytes(size),
            f"{count:,}",
        ]
        for site, size, count in accounts.by_line()[:TOP]
    ]
    modules = [
        [f"`{path}`" if path else "the model's own forward", format_bytes(passing), format_bytes(lasting)]
        for path, passing, lasting in accounts.by_module()[:TOP]
    ]
    columns = ["module", "activations and temporaries", "weights, gradients and state"]
    starred = when + " A `*` stands for every numbered layer."
    tables = [
        Table("The lines that hold the most", ["line", "code", "size", "tensors"], lines, accounts.basis, caption=when),
        Table(
            "The modules that hold the most", columns, modules, accounts.basis, caption=starred, folded=len(lines) > 3
        ),
    ]
    return [table for table in tables if table.rows]


def short_path(file: str) -> str:
    return re.split(r"[/\\]", file)[-1]
