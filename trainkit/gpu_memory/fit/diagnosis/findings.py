"""`fit`'s findings: a job that does not fit or that grows, and why a job could not be traced."""

import re
from dataclasses import replace

from trainkit.errors import first_line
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
from trainkit.gpu_memory.fit.records import FIGURES, ChildRun, Observations, Obstacle, file_and_line, location_of
from trainkit.inject.frames import Crash, Frame
from trainkit.inject.tracing.records import Trace, WrongDevice
from trainkit.logs import crashes, refusals, rules
from trainkit.logs.missing import missing_input, needs_a_gpu
from trainkit.logs.shortage import finding_id
from trainkit.report import Finding, Fix, Question, Report
from trainkit.report.catalog import remedy
from trainkit.units import format_bytes, plural

# "a and b must have same reduction dim", "shape '[2, 3]' is invalid for input of size 8", "to have 3 channels"
_SHAPES_DISAGREE = re.compile(
    r"same reduction dim|cannot be multiplied|is invalid for input of size|must match|to match target|broadcast"
    r"|to have \d+ channels|[Dd]imension out of range|normalized_shape|[Ss]ize mismatch|same number of dimensions"
    r"|[Ee]xpected .{0,60}(size|shape|\dD)|[Ii]nvalid channel dimensions|too many indices|too small"
)
_GPU_PACKAGES = re.compile(
    r"(?i)\b(apex|deepspeed|flash.attn|xformers|triton|transformer.engine|unsloth|liger.kernel)\b"
)
_NOT_OF_TRACING = ("NameError", "ImportError", "ModuleNotFoundError", "SyntaxError", "FileNotFoundError")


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


def needs_confirming(child: ChildRun) -> bool:
    """Whether the job raised something that may be the tracing's fault."""
    return bool(child.crash and not child.latest("blind") and not _is_the_jobs_own(child.crash))


def without_trace(observed: Observations, traced: ChildRun, real: ChildRun | None) -> Report:
    """`real` is the same job on real tensors, if it needed confirming and the host had room."""
    if traced.told.get("wrong_device"):
        return without_figures(failures_in(traced))
    if why := traced.latest("blind"):
        headline = "trainkit could not start tracing in the job's Python"
        return without_figures([Finding("fit-untraceable", headline, exhibits=[Listing(why, "Why")])], True)
    if obstacle := traced.latest("obstacle"):
        return _needs_values(obstacle, observed.tried_on_host)
    findings = findings_of(traced)
    if not (findings or traced.record.ending == "stopped" and not traced.latest("trace")):
        return _no_training(bool(traced.record.torch_version), traced.latest("trace"))
    if traced.crash is None or not needs_confirming(traced):
        return without_figures(findings)
    if real is None:
        return _untraceable(findings[0], "It was not run on real tensors, which may not fit in this machine's RAM.")
    again = findings_of(real)
    if _fails_alike(traced.crash, real.crash) and again[0].locations == findings[0].locations:
        return without_figures(again)
    if "done" in real.told or real.record.succeeded:
        return _untraceable(findings[0], "That was not seen again on real tensors on the CPU.")
    return _untraceable(findings[0], "A run on real tensors on the CPU did not get that far.")


def findings_of(child: ChildRun) -> list[Finding]:
    record = child.record
    if child.crash:  # it may be that of a process which the job started
        record = replace(record, ranks=[replace(record.ranks[0], crash=child.crash, state="failed")], device="cpu")
    return crashes.diagnose(record)


def failures_in(child: ChildRun) -> list[Finding]:
    """The errors of the job's own that a trace met. One that the tracing may have caused is not among them."""
    found = [_device_finding(wrong) for wrong in child.told.get("wrong_device", ())[:1]]
    if (crash := child.crash) and child.latest("trace") and crash.frames and "done" not in child.told:
        is_own = crash.frames[-1].is_user and crashes.is_sure_despite_skipping(crash)
        found += [each for each in findings_of(child)[:1] if is_own and crashes.verdict_for([each]) == "faulty"]
    return found


def _device_finding(wrong: WrongDevice) -> Finding:
    advice = (
        "Move the CPU tensor with `.to(device)`. In a module, create it on the input's device, or store it with "
        "`register_buffer`. A loss with `weight=` needs `.to(device)` too."
    )
    fix = Fix("move-to-device", summary=advice)
    if "NumPy" in wrong.problem:
        fix = Fix("move-to-cpu", summary="Call `.cpu()` before `.numpy()`.")
    detail, locations = "This works on a CPU, and raises an error on every GPU.", [*map(location_of, wrong.frames[:2])]
    return Finding("device-mismatch", wrong.problem, detail, locations=locations, fixes=[fix])


def cut_short(child: ChildRun) -> str:
    """Why a script that gave a trace did not go as far as it should have."""
    if obstacle := child.latest("obstacle"):
        what, frames = f"it reached {obstacle.reader}", obstacle.frames
    elif crash := child.crash:
        what, frames = f"it raised {crash.type}: {first_line(crash.message)}", user_frames_of(crash)
    elif "done" in child.told or child.record.succeeded:
        return ""
    else:
        findings = crashes.diagnose(child.record)
        return f"it ended early: {findings[0].headline}" if findings else "it was stopped"
    return what.removesuffix(".") + "".join(f" ({file_and_line(frame)})" for frame in frames[:1])


def user_frames_of(crash: Crash | None) -> list[Frame]:
    """Innermost first."""
    return [frame for frame in reversed(crash.frames) if frame.is_user] if crash else []


def _fails_alike(traced: Crash, real: Crash | None) -> bool:
    """Code that only a GPU can run fails on the CPU too, for a reason of its own."""
    if real is None or _GPU_PACKAGES.search(traced.message) or needs_a_gpu(real):
        return False
    return real.message == traced.message or _is_shape_error(real) or real.frames[-1].is_user


def is_about_meta(crash: Crash) -> bool:
    """Such as "Cannot copy out of meta tensor": the job read something that the trace had left without values."""
    return re.search(r"\b[Mm]eta\b", crash.message) is not None


def _is_shape_error(crash: Crash) -> bool:
    """Shapes are traced exactly, so a mismatch between them is the same on any device."""
    return bool(_SHAPES_DISAGREE.search(crash.message[:500])) and not is_about_meta(crash)


def _is_the_jobs_own(crash: Crash) -> bool:
    """Whether it would fail in the same way on a GPU. Any other error counts only if real tensors give it too."""
    if crash.bad_input:
        return True
    if missing_input(crash) and not _GPU_PACKAGES.search(crash.message):
        return True
    if _GPU_PACKAGES.search(crash.message) or re.search(r"(?i)\b(meta|fake)\b", crash.message) or needs_a_gpu(crash):
        return False
    return crash.type in _NOT_OF_TRACING or _is_shape_error(crash)


def deepspeed() -> Report:
    detail = (
        "Its ZeRO stages 1 and 3 divide memory much as ZeroRedundancyOptimizer and FSDP2 do. For an estimate, give "
        '`fit` the model and a batch, with `cards` and `shard="optimizer"` or `shard="full"`.'
    )
    headline = "DeepSpeed is not supported: trainkit cannot model its memory"
    return without_figures([Finding("fit-untraceable", headline, detail)], True)


def _no_training(has_torch: bool, trace: Trace | None) -> Report:
    if not has_torch:
        headline = "No process of the job imported torch where trainkit could see it"
    elif trace and trace.step_ends():
        headline = "The model was never moved to the GPU, so there is no GPU memory to estimate"
    else:
        headline = f"The job ended before its first {'optimizer step' if trace else 'backward pass'}"
    return without_figures([Finding("fit-no-training", headline)], True)


def without_figures(findings: list[Finding], is_ours: bool = False) -> Report:
    questions = [Question("GPU memory", "not checked", "the job could not be traced" if findings else "stopped")]
    if findings and not is_ours:
        questions = crashes.questions_after(findings[0], "GPU memory")
    unknown = dict.fromkeys((*FIGURES, "fits"), "the steps did not run to their end")
    summary = "" if findings else "Stopped before the steps had run."
    report = Report("fit", "inconclusive", summary, "modelled", findings, dict.fromkeys(unknown), unknown=unknown)
    return report.answering(questions)


def _untraceable(cause: Finding, on_real_tensors: str) -> Report:
    if cause.id in refusals.IDS:
        return without_figures([cause])
    detail = f"Under the trace it raised: {cause.headline.removesuffix('.')}. {on_real_tensors}"
    headline = "The job could not be traced, and the cause may be trainkit's tracing"
    return without_figures([replace(cause, id="fit-untraceable", headline=headline, detail=detail, fixes=[])], True)


def _needs_values(obstacle: Obstacle, tried_on_host: bool) -> Report:
    detail = f"The trace reached {obstacle.reader}. Computing the forward passes on the CPU instead "
    if tried_on_host:
        detail += "did not get to the end."
    else:
        detail += f"would take {format_bytes(2 * obstacle.host_bytes)} or more of this machine's memory."
    locations = [location_of(frame) for frame in obstacle.frames[:2]]
    headline = "The step needs tensors' values, not only their shapes"
    return without_figures([Finding("fit-needs-values", headline, detail, locations=locations)], True)
