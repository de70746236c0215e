"""The findings for a job that does not fit or whose memory grows, with their fixes."""

from dataclasses import replace

from trainkit.exhibits import Listing
from trainkit.gpu_memory.allocator import cause_alone
from trainkit.gpu_memory.fit.diagnosis.accounting import (
    CAUSES,
    Breakdown,
    Budget,
    fits,
    fixed_bytes,
    growth_in,
    is_state_too_large,
)
from trainkit.gpu_memory.fit.records import Observations, location_of
from trainkit.inject.frames import Frame
from trainkit.inject.tracing.records import Trace
from trainkit.logs import rules
from trainkit.logs.shortage import finding_id
from trainkit.report import Finding, Fix
from trainkit.report.catalog import remedy
from trainkit.units import format_bytes, plural


def shortage_finding(observed: Observations, breakdown: Breakdown, budget: Budget, reserved: int) -> Finding | None:
    settings, measurement = observed.settings, observed.measurement
    if settings.capacity is None:
        return None
    if measurement and measurement.error:
        finding = ran_out(measurement.error)
        finding.detail += " The model predicted that it would fit, so the figures below leave something out."
        return finding
    if measurement and reserved + settings.context > settings.capacity:
        shown = f"nvidia-smi shows {format_bytes(reserved + settings.context)}"
        finding = Finding("cuda-oom-capacity", f"{shown}, and the GPU has {format_bytes(settings.capacity)}")
    elif breakdown.on_card.failure and not measurement:
        finding = _too_large(breakdown)
    elif not budget.fits:
        causes = sorted((cause for cause in budget.parts if cause != "traced"), key=lambda cause: -budget.parts[cause])
        needed, card = format_bytes(budget.safe_reserved + settings.context), format_bytes(settings.capacity)
        finding = Finding(
            "fit-close",
            f"The traced steps fit, but the real job may need {needed} of {card}",
            "The extra memory is for " + " and ".join(_cause_in_words(cause, budget) for cause in causes[:2]) + ".",
        )
    else:
        return None
    finding.fixes = _fixes(observed, breakdown.trace)
    for holder, (size, site) in holders_at_peak(breakdown).items():
        cause, fix = holder_in_words(holder, size, breakdown.trace)
        is_decisive = fits(_without(breakdown.trace, holder), settings) or 2 * size > breakdown.shown.peak_allocated
        if is_decisive or holder != "validation":
            finding.detail = f"{cause} {finding.detail}"
            finding.fixes.insert(0 if is_decisive else len(finding.fixes), fix)
            finding.locations[:0] = [location_of(site, "this memory is kept")] if site else []
    return finding


def holders_at_peak(breakdown: Breakdown) -> dict[str, tuple[int, Frame | None]]:
    """The memory that training does not need, by what keeps it."""
    found: dict[str, tuple[int, Frame | None]] = {}
    for number, block in breakdown.peak.blocks.items():
        if holder := (allocation := breakdown.trace.allocations[number]).holder:
            found[holder] = found.get(holder, (0,))[0] + block.size, allocation.site
    return found


def holder_in_words(holder: str, size: int, trace: Trace) -> tuple[str, Fix]:
    held = format_bytes(size)
    if holder == "checkpoint":
        advice = 'Load it with `map_location="cpu"`, or `del` it after `load_state_dict`.'
        return f"A loaded checkpoint stays on the GPU, and takes {held}.", Fix("drop-checkpoint", summary=advice)
    if holder == "other ranks":
        cause = (
            f"The checkpoint was saved from `cuda:0`, so every rank loads its copy onto GPU 0. That takes {held} there."
        )
        return cause, Fix("map-location", summary='Pass `map_location="cpu"` to `torch.load`.')
    advice = "Validate under `torch.no_grad()`, and store `.item()` or `.cpu()` of each result instead of the tensor."
    if trace.uses_trainer:
        advice = (
            "Pass `preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1)` to Trainer, and adapt "
            "`compute_metrics`. Or set `eval_accumulation_steps`, which moves the logits to host memory."
        )
    return f"Validation keeps the results of all its batches on the GPU: {held}.", Fix("keep-less", summary=advice)


def _without(trace: Trace, holder: str) -> Trace:
    allocations = [replace(each, size=1) if each.holder == holder else each for each in trace.allocations]
    to_come = {
        cause: size for cause, size in trace.still_to_come.items() if holder != "validation" or cause != "joining"
    }
    return replace(trace, allocations=allocations, still_to_come=to_come)


def epoch_growth_finding(breakdown: Breakdown, budget: Budget) -> Finding | None:
    """Memory that every epoch keeps is a fault if the last epoch does not fit, or if it is most of the memory."""
    trace, settings = breakdown.trace, breakdown.settings
    if (kept := trace.kept_each_epoch) is None:
        return None
    total = kept.size * kept.epochs
    if budget.fits or (budget.fits is None and total < 2 * breakdown.shown.peak_allocated):
        return None
    if settings.capacity and total < settings.capacity / 10:
        return None
    return Finding(
        "cuda-memory-growth",
        f"Each epoch leaves {format_bytes(kept.size)} on the GPU",
        f"After all {kept.epochs:,} epochs that is {format_bytes(total)} (modelled).",
        locations=[location_of(kept.site, "this tensor is never released")] if kept.site else [],
        facts={"bytes_per_epoch": kept.size, "epochs": kept.epochs},
        fixes=[remedy("release-tensors")],
    )


def _too_large(breakdown: Breakdown) -> Finding:
    settings, failure, trace = breakdown.settings, breakdown.on_card.failure, breakdown.trace
    assert failure is not None and settings.capacity is not None
    card, needed = format_bytes(settings.capacity), breakdown.shown.peak_allocated + settings.context
    event = len(breakdown.on_card.allocated)
    request = trace.allocations[trace.events[event] or 0]
    cause = cause_alone(failure, settings.context, breakdown.shown.peak_allocated)
    headline = f"The tensors and CUDA itself need {format_bytes(needed)}, and the GPU has {card}"
    detail = f"A request for {format_bytes(failure.requested)} fails {breakdown.when(event)}"
    if breakdown.shown.peak_allocated <= failure.limit:
        detail += f", while {format_bytes(failure.reserved - failure.allocated)} is free in smaller pieces"
        is_fragmented = cause == "fragmentation"
        headline += ", but its free memory is fragmented" if is_fragmented else ", which leaves too little free memory"
    elif needed <= settings.capacity:
        headline = f"Tensors need more than the {format_bytes(failure.limit)} that the allocator options allow"
    finding = Finding(finding_id(cause), f"{headline} (modelled)", detail + ".")
    if is_state_too_large(trace, settings):
        finding.detail += f" Parameters, gradients and optimizer state alone take {format_bytes(fixed_bytes(trace))}."
    finding.locations = [location_of(request.site, "the request that fails")] if request.site else []
    finding.facts = {"requested_bytes": failure.requested, "total_bytes": settings.capacity, "needed_bytes": needed}
    finding.facts |= {"allocated_bytes": failure.allocated, "reserved_bytes": failure.reserved}
    return finding


def ran_out(message: str) -> Finding:
    """PyTorch's message is read as `explain` would read it."""
    finding = next(iter(rules.recognise(message)), None) or Finding("cuda-oom-capacity", "It ran out of memory")
    finding.exhibits.append(Listing(message, "PyTorch's message"))
    return finding


def growth_finding(trace: Trace) -> Finding | None:
    growth = growth_in(trace)
    if growth is None or not growth.kept:
        return None
    kept = sorted((trace.allocations[number] for number in growth.kept), key=lambda allocation: -allocation.size)
    sites = dict.fromkeys(allocation.site for allocation in kept if allocation.site)
    return Finding(
        "cuda-memory-growth",
        f"Each step leaves {format_bytes(growth.per_step)} on the GPU",
        f"Memory was still growing after {plural(len(trace.step_ends()), 'step')}. If nothing releases these tensors, "
        "a longer run needs more than the peak in this report.",
        locations=[location_of(site, "made here, and still held after the step") for site in list(sites)[:3]],
        facts={"bytes_per_step": growth.per_step},
        fixes=[remedy("release-tensors")],
    )


def _fixes(observed: Observations, trace: Trace) -> list[Fix]:
    """Changes that the model says would fit come first. None was run on a GPU, so all are untested."""
    settings = observed.settings
    helpful = [fix for fix in observed.remedies if fix.facts["fits"]]
    unhelpful = [fix for fix in observed.remedies if not fix.facts["fits"]]
    if size := observed.largest and observed.largest.size:
        summary = f"Use batches of {size:,} at most, and accumulate gradients to keep the same effective batch size."
        detail = "Modelled: it then fits."
        if trace.has_loader and "no-validation" not in trace.caveats:
            detail += " The validation batches were reduced in the same proportion."
        if not settings.loop and not trace.settings.get("accumulates"):
            detail += " Accumulation keeps the gradients during each forward pass, so run `fit` again after you add it."
        helpful.append(Fix("smaller-batch", "untested", summary, detail, facts={"fits": True, "batch_size": size}))
    if is_state_too_large(trace, settings):
        summary = "Use less memory for each parameter: LoRA, 16-bit weights, an 8-bit optimizer, or sharding."
        detail = "A smaller batch or checkpointing cannot help."
        if settings.loop:
            detail += ' To see what would, try `weights="bfloat16"`, `optimizer="AdamW8bit"`, or `cards` and `shard`.'
        helpful.append(Fix("less-state", "untested", summary, detail))
    return helpful + sorted(unhelpful, key=lambda fix: fix.facts["peak_allocated_bytes"])


def _cause_in_words(cause: str, budget: Budget) -> str:
    return f"{CAUSES[cause][0]} ({format_bytes(budget.parts[cause])}: {CAUSES[cause][1]})"
