"""Builds `fit`'s report: the figures, their tables and pictures, and what was traced, assumed or left out."""

from bisect import bisect_right
from dataclasses import replace
from typing import Any, get_args

from trainkit.exhibits import Color, Curves, Exhibit, Lane, Lanes, Line, Mark, Note, Span, Table, Tone
from trainkit.gpu_memory.fit.diagnosis.accounting import (
    CAUSES,
    Breakdown,
    Budget,
    Usage,
    budget_for,
    is_state_too_large,
    phase_at,
)
from trainkit.gpu_memory.fit.diagnosis.exploring import EXPANDABLE, with_expandable_segments
from trainkit.gpu_memory.fit.diagnosis.findings import (
    epoch_growth_finding,
    growth_finding,
    holder_in_words,
    holders_at_peak,
    ran_out,
    shortage_finding,
)
from trainkit.gpu_memory.fit.records import FIGURES, MODELLED_TORCH, Largest, Observations, Settings, file_and_line
from trainkit.gpu_memory.segments import segment_map
from trainkit.inject.loop.options import SHARDINGS
from trainkit.inject.tracing.records import Chip, Kind, Trace
from trainkit.logs import crashes
from trainkit.report import Finding, Question, Report
from trainkit.run.history import memory_lines
from trainkit.units import MiB, format_bytes

# The figures are not of the job as it would run, so these stand right after the answer.
_FIRST_WARNINGS = {
    "compile": "`torch.compile` is not modelled: these are eager mode's figures, which are usually higher.",
    "data-parallel": "DataParallel is not modelled: the whole batch is counted on one GPU.",
    "no-validation": "No validation pass ran, so the estimate covers only training.",
}
# What a passed check says nothing about. Each is named only where it applies.
_LEFT_OUT = {
    "compile": "`torch.compile`",
    "no-validation": "the validation pass",
    "later-stages": "later stages of the script",
    "made-up": "your real input",
    "unseen-batches": "a rare batch that is larger than those seen",
    "values": "shapes that depend on trained weights",
    "other-ranks": "ranks that need more than rank 0",
    "data-parallel": "DataParallel's copies",
    "other-programs": "other programs on the GPU, such as a desktop",
    "conf": "the job's allocator options",
    "other-torch": f"kernels that differ from those of torch {MODELLED_TORCH}",
}
# These change what the figures mean, so they are shown unfolded.
_WARNINGS: dict[str, str] = {
    "sequence-first": "Some layers take the sequence first. If your batches do too, pass `batch_dim=1`.",
    "to-cpu": "The step names the device 'cpu' in `.to` or `autocast`. That was taken to mean the GPU.",
    "host-operands": (
        "Some tensors are on the CPU and are used with the model's. They are not counted. If they are also "
        "on the CPU in your real job, it will raise a device error."
    ),
    "cudnn-rnn": "RNNs were traced with torch's own cells. A GPU would use cuDNN's, whose buffers have other sizes.",
    "cudnn-benchmark": "`cudnn.benchmark` is on, so cuDNN tries large workspaces while the GPU has room. Reserved "
    "memory can then be far above the figure to plan for. PyTorch skips the workspaces that do not fit.",
    "validation-keeps": "The validation loop keeps tensors from each batch. Those of the skipped batches are counted.",
    "looked-ahead": (
        "The batches differ in shape. trainkit loaded up to 500 batches from the whole epoch. It traced each one that "
        "is larger than all before it, in the real order."
    ),
    "conf": "The job's `PYTORCH_CUDA_ALLOC_CONF` has options that are not modelled, so the defaults were used.",
    "validation-graphs": "Validation runs with gradients on, so it keeps activations. Put it under `torch.no_grad()`.",
}
_LARGEST_USUAL_BATCH = 8192  # a larger answer is only in the facts
_RUNAWAY = 1.25  # reserved over allocated
_MISPREDICTED, _NOISE = 1.1, 64 * MiB  # measured over predicted, and the least difference that counts
_MOST_ROWS = 8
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


def report_on(observed: Observations) -> Report:
    settings, measurement = observed.settings, observed.measurement
    measured = measurement if measurement and not measurement.error else None
    trace = measured.trace if measured else observed.trace
    if trace is None:
        assert measurement is not None
        return _ran_out(observed, measurement.error)
    breakdown = Breakdown(trace, settings)
    peaks = breakdown.shown.peak_allocated, breakdown.shown.peak_reserved
    if measured:
        # The ledger is rebuilt from the recorded events, and counts as measured only if it comes out the same.
        breakdown.basis = "measured" if peaks == (measured.peak_allocated, measured.peak_reserved) else "modelled"
        peaks = measured.peak_allocated, measured.peak_reserved

    growth, budget = growth_finding(trace), budget_for(trace, settings)
    shortage = shortage_finding(observed, breakdown, budget, peaks[1])
    fits = None if settings.capacity is None else shortage is None
    findings = [finding for finding in (epoch_growth_finding(breakdown, budget), shortage, growth) if finding]
    findings.sort(key=lambda finding: finding.id == "fit-close")
    if findings and "bytes_per_epoch" in findings[0].facts:  # then it is not close, and a smaller batch does not help
        findings = [finding for finding in findings if finding.id != "fit-close"]
    report = Report("fit", "inconclusive", "", "measured" if measured else "modelled", observed.failures + findings)
    facts = report.facts = _facts(observed, breakdown, peaks)
    largest = _largest(observed, facts, fits)
    facts |= {"fits": fits, "largest_batch": largest.size, "safe_reserved_bytes": max(budget.safe_reserved, peaks[1])}
    report.basis_of = {"largest_batch": "modelled", "safe_reserved_bytes": "modelled", "ledger": breakdown.basis}
    report.basis_of["context_bytes"] = "measured" if observed.is_context_measured else "modelled"
    if measured:
        report.basis_of |= {"predicted": "modelled", "peak_smi_bytes": report.basis_of["context_bytes"]}
    reasons = dict.fromkeys(("fits", "gpu_bytes", "largest_batch"), largest.reason)
    reasons |= {"batch_size": "the batch has no dimension that counts samples"}
    report.unknown = {key: reason for key, reason in reasons.items() if facts[key] is None}
    report.summary = " ".join(_summary(observed, breakdown, report))
    report.exhibits = _exhibits(observed, breakdown, budget, facts)
    failures = [crashes.questions_after(failure)[0] for failure in observed.failures[:1]]
    unknown = Question("Devices", "not checked", "a tensor on the CPU is used with the model. Test the whole script")
    devices = [unknown] if "host-operands" in trace.caveats else []
    return report.answering([*failures, _question(observed, trace, findings, facts), *devices])


def _question(observed: Observations, trace: Trace, findings: list[Finding], facts: dict[str, Any]) -> Question:
    settings = observed.settings
    topic = "GPU memory" + (f" on {settings.card}" if settings.capacity else "")
    needs = f"needs {format_bytes(_needed(facts))}"
    needs += f" of {format_bytes(settings.capacity)}" if settings.capacity else ""
    needs += " for the made-up input" * observed.is_input_made_up
    needs += " (estimated from a sample of the batches)" if "looked-ahead" in trace.caveats else " (estimated)"
    rests_on_a_guess = observed.is_input_made_up and facts["fits"] is False and not is_state_too_large(trace, settings)
    if findings and (findings[0].id == "fit-close" or rests_on_a_guess):
        return Question(topic, "not checked", f"may not fit: {needs}")
    if findings:
        return Question(topic, "failed", "it keeps growing" if findings[0].id == "cuda-memory-growth" else needs)
    if observed.cut_short:
        return Question(topic, "not checked", "the trace ended early")
    return Question(topic, "passed", needs, _left_out(observed, trace))


def _left_out(observed: Observations, trace: Trace) -> list[str]:
    chip, is_traced = observed.settings.chip, trace is observed.trace
    applies = {
        "made-up": observed.is_input_made_up,
        "unseen-batches": (trace.shapes_change or "looked-ahead" in trace.caveats) and not trace.saw_every_batch,
        "values": observed.depends_on_values,
        "other-ranks": trace.settings.get("cards", 1) > 1,
        "other-programs": observed.is_gpu_shared or (chip is not None and "RTX" in chip.name),
    }
    parts = [part for caveat, part in _LEFT_OUT.items() if caveat in trace.caveats or applies.get(caveat)]
    unmodelled = trace.unmodelled | ({"NCCL"} if "nccl" in trace.caveats else set())
    unmodelled |= {"cuDNN"} if is_traced and "cudnn-rnn" in trace.caveats else set()
    return parts + ([f"the exact temporary memory of {', '.join(sorted(unmodelled))}"] if unmodelled else [])


def _needed(facts: dict[str, Any]) -> int:
    """The one figure to compare with the size of a GPU."""
    return int(facts["safe_reserved_bytes"] + facts["context_bytes"])


def _largest(observed: Observations, facts: dict[str, Any], fits: bool | None) -> Largest:
    largest = observed.largest or Largest(None, "the search is still running")
    predicted = facts.get("predicted", facts)["peak_allocated_bytes"]
    is_mispredicted = facts["peak_allocated_bytes"] > max(_MISPREDICTED * predicted, predicted + _NOISE)
    ran_out = observed.measurement and observed.measurement.error
    if largest.size is not None and (
        is_mispredicted or ran_out or (facts["batch_size"] and fits is not (largest.size >= facts["batch_size"]))
    ):
        return Largest(None, "the measurement contradicts the model that the search relies on")
    return largest


def _facts(observed: Observations, breakdown: Breakdown, peaks: tuple[int, int]) -> dict[str, Any]:
    settings = observed.settings
    facts = {
        "peak_allocated_bytes": peaks[0],
        "peak_reserved_bytes": peaks[1],
        "peak_smi_bytes": peaks[1] + settings.context,
        "context_bytes": settings.context,
        "gpu_bytes": settings.capacity,
        "ledger": breakdown.ledger,
        "batch_size": breakdown.trace.batch_size,
        "steps": len(breakdown.trace.step_ends()),
        "settings": _settings_of(breakdown.trace, settings),
        "peak_phase": phase_at(breakdown.trace, breakdown.peak.last_event).stage,
        "shapes_change": breakdown.trace.shapes_change,
        "method": "cuda" if breakdown.trace is not observed.trace else "cpu" if observed.obstacle else "shapes",
    }
    if facts["method"] == "cuda" and observed.trace:
        predicted = Breakdown(observed.trace, settings).shown
        facts["predicted"] = {
            "peak_allocated_bytes": predicted.peak_allocated,
            "peak_reserved_bytes": predicted.peak_reserved,
        }
    return facts


def _summary(observed: Observations, breakdown: Breakdown, report: Report) -> list[str]:
    holders = () if report.findings else holders_at_peak(breakdown).items()
    wasted = [
        (holder_in_words(name, size, breakdown.trace), site) for name, (size, site) in holders if name != "validation"
    ]
    return [
        _answer(observed, report),
        *(text for caveat, text in _FIRST_WARNINGS.items() if caveat in breakdown.trace.caveats),
        *([f"The trace ends where {observed.cut_short}."] if observed.cut_short else []),
        *(f"{cause} {fix.summary}" + (f" See {file_and_line(site)}." if site else "") for (cause, fix), site in wasted),
        _in_words(report.facts["settings"]),
    ]


def _settings_of(trace: Trace, settings: Settings) -> dict[str, Any]:
    """What was traced, as it goes into the report's facts."""
    found: dict[str, Any] = {"batch_size": trace.batch_size, "steps": len(trace.step_ends()), "conf": settings.conf}
    if loop := settings.loop:
        found |= {name: getattr(loop, name) for name in ("weights", "checkpoint", "shard", "accumulate")}
        found |= {"accumulates": False} | ({"optimizer": loop.optimizer} if isinstance(loop.optimizer, str) else {})
    found |= {"gpu": settings.chip and settings.chip.name, "compute_capability": _capability(settings)}
    return {"autocast": None, "ddp": False} | trace.settings | found


def _capability(settings: Settings) -> str:
    return ".".join(map(str, (settings.chip or Chip()).capability))


def _in_words(found: dict[str, Any]) -> str:
    def count(number: int) -> str:
        return f"{number / 1e9:.1f}B" if number >= 1e9 else f"{number / 1e6:.1f}M" if number >= 1e6 else f"{number:,}"

    total, trained = found.get("parameters", 0), found.get("trainable_parameters", 0)
    size = f"{count(total)} parameters" + (f", {count(trained)} trained" if trained < total else "")
    spread = SHARDINGS.get(found.get("shard") or "") or ("DDP" if found.get("ddp") else "")
    parts = [
        found["batch_size"] and f"batch {found['batch_size']:,}",
        found.get("weights") and f"{found['weights']} weights",
        f"{found['autocast']} autocast" if found.get("autocast") else "no autocast",
        found.get("optimizer"),
        found.get("checkpoint") and "checkpointing",
        found.get("accumulate", 1) > 1 and f"{found['accumulate']:,} passes a step",
        found.get("accumulates") and "gradient accumulation",
        spread,
        found.get("cards", 1) > 1 and f"one rank of {found['cards']:,}",
        found["conf"] and f"`{found['conf']}`",
    ]
    model = f"`{found['model']}` ({size})" if found.get("model") else "the script"
    return f"The estimate is for {model}: {', '.join(filter(None, parts))}."


def _assumptions(observed: Observations, trace: Trace) -> list[Note]:
    settings, traced = observed.settings, trace is observed.trace
    warnings = [
        text for caveat, text in _WARNINGS.items() if caveat in trace.caveats and (traced or caveat != "cudnn-rnn")
    ]
    warnings += observed.notes
    if traced and (obstacle := observed.obstacle):
        where = "".join(f" at {file_and_line(frame)}" for frame in obstacle.frames[:1])
        warnings.append(
            f"The step reaches {obstacle.reader}{where}, so its forward passes ran on the CPU, with the initial "
            "weights. Other data or trained weights may give other shapes."
        )

    method = ["Each step moves a batch to the GPU, and runs `step`, backward, the optimizer and `zero_grad`."]
    if not settings.loop:
        method = [
            "The job ran as written, in a temporary copy, with its long loops shortened. "
            "Every loss and metric had the value 1, which decided the branches that depend on them.",
        ]
    if traced:
        method.append(
            f"Nothing was measured, because {observed.not_measured or 'the measurement ran out of memory'}. "
            f"Allocations follow torch {MODELLED_TORCH}'s kernels at compute capability {_capability(settings)}. "
            "Left out: cuFFT's and cuSOLVER's workspaces, and other processes, such as a desktop."
        )
        if settings.chip is None:
            warnings.append(
                "PyTorch can use less than a GPU's advertised memory. GPUs older than the A100 also need far more for "
                'attention in bfloat16. Name yours, as in `gpu="T4"`.'
            )
    if trace.settings.get("ddp"):
        method.append("DDP is represented by its gradient buckets.")
    if settings.batch_size or (observed.largest and observed.largest.size):
        method += ["Every loader's batches were scaled in proportion."] if trace.has_loader else []
        method.append(f"To try other batch sizes, trainkit resizes dimension {settings.batch_dim} (`batch_dim`).")
    notes = [Note(" ".join(warnings), "Keep in mind")] if warnings else []
    return [*notes, Note(" ".join(method), "How this was calculated", folded=True)]


def _three_figures(observed: Observations, breakdown: Breakdown, facts: dict[str, Any]) -> Note:
    allocated, reserved, shown = (format_bytes(facts[f"peak_{key}_bytes"]) for key in ("allocated", "reserved", "smi"))
    measurement = observed.measurement
    where = f"Measured on {measurement.device}" if measurement and facts["method"] == "cuda" else "Modelled"
    text = (
        f"Tensors take {allocated} at the peak, {breakdown.when(breakdown.peak.last_event)}. That is what a log of "
        f"`max_memory_allocated()` shows. PyTorch also keeps freed memory as a cache, so it reserves {reserved}. "
        f"nvidia-smi adds CUDA's own memory, and shows {shown}. ({where}.)"
    )
    return Note(text, "Why nvidia-smi shows more than your log")


def _answer(observed: Observations, report: Report) -> str:
    settings, facts, ids = observed.settings, report.facts, [finding.id for finding in report.findings]
    grows = ", and its memory keeps growing" if "cuda-memory-growth" in ids else ""
    needs = f"needs about {format_bytes(_needed(facts))}" + (" for this input" if observed.is_input_made_up else "")
    if facts["fits"] is None:
        return f"The job {needs} of GPU memory{grows}."
    of_all = f" of its {format_bytes(settings.capacity)}" if settings.chip and settings.chip.name else ""
    lead = "Fits" if facts["fits"] else "May not fit" if "fit-close" in ids else "Does not fit"
    answer, size = f"{lead} {settings.card}: it {needs}{of_all}{grows}.", facts["largest_batch"]
    if size is None or grows or size > _LARGEST_USUAL_BATCH:
        return answer
    return f"{answer} The largest batch that fits is {size:,}." if size else f"{answer} No batch size fits."


def _ran_out(observed: Observations, message: str) -> Report:
    unknown = dict.fromkeys(FIGURES, "the steps did not finish")
    facts = dict.fromkeys(unknown) | {"fits": False, "gpu_bytes": observed.settings.capacity}
    summary = f"Does not fit {observed.settings.card}: the steps ran out of memory when they were measured."
    return Report("fit", "faulty", summary, findings=[ran_out(message)], facts=facts, unknown=unknown).answering(
        [Question(f"GPU memory on {observed.settings.card}", "failed", "it ran out of memory (measured)")]
    )


def _exhibits(observed: Observations, breakdown: Breakdown, budget: Budget, facts: dict[str, Any]) -> list[Exhibit]:
    return [
        _three_figures(observed, breakdown, facts),
        _budget_table(budget),
        _ledger_bar(breakdown),
        _ledger_table(breakdown, observed.is_context_measured),
        _curve(breakdown),
        *_large_cache(breakdown),
        *_holders(breakdown),
        _peak_map(breakdown),
        *_assumptions(observed, breakdown.trace),
    ]


def _large_cache(breakdown: Breakdown) -> list[Note]:
    shown, expanding = breakdown.shown, with_expandable_segments(breakdown.settings)
    if not expanding or breakdown.on_card.failure or shown.peak_reserved <= _RUNAWAY * shown.peak_allocated:
        return []
    reserved = Usage(breakdown.trace, expanding).peak_reserved
    text = (
        f"{'When shapes change,' if breakdown.trace.shapes_change else 'Here'} freed blocks are the wrong size for "
        f"later requests, so the allocator takes more. With `PYTORCH_CUDA_ALLOC_CONF={EXPANDABLE}` the modelled peak "
        f"is {format_bytes(reserved)} reserved."
    )
    return [Note(text, "Reserved is far above allocated")] if _RUNAWAY * reserved < shown.peak_reserved else []


def _ledger_bar(breakdown: Breakdown) -> Lanes:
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


def _ledger_table(breakdown: Breakdown, is_context_measured: bool) -> Table:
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


def _curve(breakdown: Breakdown) -> Curves:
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


def _peak_map(breakdown: Breakdown) -> Lanes:
    segments = breakdown.peak.allocator.segments()
    return replace(segment_map(segments, "The allocator's segments at the peak", breakdown.basis, _IN_USE), folded=True)


def _budget_table(budget: Budget) -> Table:
    rows = [[CAUSES[cause][0], format_bytes(size), CAUSES[cause][1]] for cause, size in budget.parts.items()]
    total = sum(budget.parts.values())
    rows.append(["total", format_bytes(total), "reserved, on a GPU that is not full"])
    caption = ""
    if budget.safe_reserved < total:
        caption = f"A full GPU makes PyTorch release its cache, so {format_bytes(budget.safe_reserved)} is enough."
    return Table("What to plan for", ["", "size", "why"], rows, "modelled", caption=caption)


def _holders(breakdown: Breakdown) -> list[Table]:
    when = f"These are the sizes when the passes use the most memory, {breakdown.when(breakdown.busiest.last_event)}."
    lines = [
        [file_and_line(site), f"`{site.code:.90}`" if site.code else "", format_bytes(size), f"{count:,}"]
        for site, size, count in breakdown.by_line()[:_MOST_ROWS]
    ]
    modules = [
        [f"`{path}`" if path else "the model's own forward", format_bytes(passing), format_bytes(lasting)]
        for path, passing, lasting in breakdown.by_module()[:_MOST_ROWS]
    ]
    columns = ["module", "activations and temporaries", "weights, gradients and state"]
    starred = when + " A `*` stands for every numbered layer."
    basis = breakdown.basis
    tables = [
        Table("The lines that hold the most", ["line", "code", "size", "tensors"], lines, basis, caption=when),
        Table("The modules that hold the most", columns, modules, basis, caption=starred, folded=len(lines) > 3),
    ]
    return [table for table in tables if table.rows]
