"""Rules for the CUDA and ROCm messages: out of memory, and CUDA in a forked process."""

from trainkit.exhibits import Color, Lane, Lanes, Mark, Span
from trainkit.logs.rules import rule
from trainkit.logs.rules.context import EXPANDABLE_SEGMENTS, MAX_SPLIT_SIZE, Context
from trainkit.logs.rules.excerpts import LAST_FRAME, SENTENCE, WHOLE_TRACEBACK, Excerpt
from trainkit.logs.rules.oom_figures import SIZE, OomFigures, divide, is_crowded, read_figures, stacked
from trainkit.logs.rules.rule import Judgement, Rule, Severity
from trainkit.logs.rules.tracebacks import has_frames
from trainkit.logs.shortage import Cause, Occupancy, cause_of, finding_id
from trainkit.report import Finding, Fix
from trainkit.report.catalog import remedy
from trainkit.units import format_bytes

CAPACITY, OTHER_PROCESS = "cuda-oom-capacity", "cuda-oom-other-process"
OOM_IDS = (CAPACITY, OTHER_PROCESS, "cuda-oom-fragmentation")
# `Tried to allocate 2.00 GiB (GPU 0;`, `Tried to allocate 20.00 MiB. GPU 0 has`
_WITH_FIGURES = rf"Tried to allocate ({SIZE}[.(]? GPU|more than 1EB)"
_OBJECT_COLLECTIVE = "in (all_gather_object|gather_object|broadcast_object_list)"
# `optim/adam.py", line 9, in _init_group`, `in _multi_tensor_adam`, `torch.zeros_like(p, ...)`
_IN_OPTIMIZER = r"optim/?\w{1,20}\.py.{0,30}? in (\w{1,20}\.)?(_init_group|_(multi|single)_tensor)|zeros_like\(p[,.)]"
_MOVING_WEIGHTS = r"module\.py.{0,30}? in (\w{1,20}\.)?_apply"  # `module.py", line 9, in _apply`, as under `.to()`
LARGE_REQUEST_SHARE = 0.25  # of the GPU
LOOSE_CAP_SHARE = 0.9  # removing a limit above this share would free little
MOST_PIDS = 8
_FIGURES = ("requested", "total", "free", "allocated", "reserved")


def allocator_oom(seen: Excerpt, context: Context) -> Judgement | None:
    if seen.before.find("(XPU|NPU|MLU|MUSA|MTIA) out of memory.$"):
        return None  # other devices word it alike, and need other advice
    if seen.after.find(f"^(CUDA|HIP) out of memory.+?({_WITH_FIGURES}|would exceed allowed memory)"):
        return None  # a title, above the message itself
    figures = read_figures(seen.after)
    # Cut short before the reserved figure, a message would make PyTorch's own cache look like another process.
    is_whole = figures.reserved is not None or seen.after.find("^Allocation on device")
    if gpu := divide(figures) if is_whole else None:
        cause = cause_of(gpu)
        fixes = _fixes(gpu, cause, seen, context)
        finding = Finding(finding_id(cause), *_explain(gpu, cause), facts={"cause": cause}, fixes=fixes)
        finding.exhibits.append(_picture(gpu))
        if cause == "full" and not _is_one_request(gpu) and not gpu.has_much_outside:
            _where_it_ran_out(finding, seen)
    else:
        finding = _without_figures(figures, seen)
    finding.facts |= {f"{name}_bytes": getattr(figures, name) for name in _FIGURES}
    # An object collective reads its size from a peer, and gets noise from one that has died or is in another call.
    is_noise = finding.facts["cause"] == "too-big" and seen.above.find(_OBJECT_COLLECTIVE, within=-LAST_FRAME)
    return Judgement(finding, Severity.SYMPTOM if is_noise else Severity.ERROR, yields_to=() if gpu else OOM_IDS)


def _explain(gpu: Occupancy, cause: Cause) -> tuple[str, str]:
    """The headline and the reasoning."""
    asked, tensors, unused, total = (
        format_bytes(gpu.requested),
        format_bytes(gpu.allocated),
        format_bytes(gpu.unused),
        format_bytes(gpu.total),
    )
    usage = f"This job's tensors use {tensors}. It requested {asked} more, and {format_bytes(gpu.free)} was free."
    no_settings = "The message may suggest an allocator setting, but none will help here."
    outside = f"{format_bytes(gpu.outside)} of the {total} GPU is in use outside this job's PyTorch allocator"
    if cause == "too-big":
        return f"One request for {asked} is larger than the whole {total} GPU", no_settings
    if cause == "capped":
        return f"The process reached its own memory limit of {format_bytes(gpu.allowed)}", usage
    if cause == "fragmentation":
        detail = f"Tensors use only {tensors} of {total}. The request would fit if the unused memory were one block."
        return f"PyTorch has {unused} of unused memory, but no single block is large enough for {asked}", detail
    if cause == "other-process":
        pids = ", ".join(map(str, gpu.other_pids[:MOST_PIDS]))
        users = f"Other processes use {format_bytes(gpu.others)} (process ids: {pids})." if pids and gpu.others else ""
        unknown = (
            "The message does not say what uses the rest, which is more than a CUDA context needs. "
            "It may be another process, or another library in this process."
        )
        return outside, rule.sentences(usage, users or unknown, no_settings)
    if cause == "not-torch":
        own = f"This process uses {format_bytes(gpu.own_overhead)} for something else."
        return outside, f"{usage} {own} Look for TensorFlow, JAX, a video decoder or NCCL buffers. {no_settings}"
    if cause == "refused":
        detail = (
            "The figures do not explain the failure. Another process may have freed memory a moment later. Or the "
            "driver reached another limit, such as host memory or the page file on Windows and WSL."
        )
        return f"The driver refused {asked} although {format_bytes(gpu.free)} was free", detail
    could_fit = gpu.allocated + gpu.requested <= gpu.total
    if gpu.has_much_outside and (could_fit or not _is_one_request(gpu)):
        why = "The CUDA context, a desktop or another process uses the rest."
        return outside, rule.sentences(usage, why, "" if could_fit else "The job would not fit on an empty GPU either.")
    if _is_one_request(gpu):
        return f"One request for {asked} is too large for what is left of the {total} GPU", f"{usage} {no_settings}"
    overflows, has_others = gpu.allocated > gpu.total, gpu.others > gpu.requested
    detail = rule.sentences(
        f"Only {format_bytes(gpu.free)} was free.",
        "More is allocated than the GPU has, so the driver was already using host memory." if overflows else "",
        f"Other processes use {format_bytes(gpu.others)}, which is not the main cause." if has_others else "",
        f"Only {unused} is reserved but unused, so allocator settings will not help much."
        if gpu.unused and could_fit
        else no_settings,
    )
    return f"The GPU is full: tensors use {tensors} of {total}, and the job requested {asked} more", detail


def _fixes(gpu: Occupancy, cause: Cause, seen: Excerpt, context: Context) -> list[Fix]:
    match cause:
        case "fragmentation":
            return _allocator_fixes(seen, context)
        case "other-process":
            return [remedy("free-the-card")]
        case "too-big":
            return [remedy("check-shape"), remedy("need-less")]
        case "capped" if (gpu.allowed or 0) > LOOSE_CAP_SHARE * gpu.total:
            return [remedy("need-less"), remedy("raise-cap")]
        case "capped":
            return [remedy("raise-cap"), remedy("need-less")]
        case "not-torch":
            return [remedy("limit-other-library")]
        case "refused":
            return [remedy("free-the-card"), remedy("need-less")]
        case "full":
            split = [remedy("split-the-tensor")] if _is_one_request(gpu) else []
            return [*split, remedy("need-less"), *([remedy("free-the-card")] if gpu.has_much_outside else [])]


def _allocator_fixes(seen: Excerpt, context: Context) -> list[Fix]:
    """The settings that this torch has. If its version is unknown, the message's wording shows how old it is."""
    named = seen.after.find("(PYTORCH_(?:CUDA_|HIP_)?ALLOC_CONF)")
    is_rocm = seen.before.find("HIP out of memory.$") or seen.after.find("^HIP")
    family = named[1].removeprefix("pytorch").removesuffix("allocconf") if named else "hip" if is_rocm else "cuda"
    variable = "_".join(filter(None, ("PYTORCH", family.upper(), "ALLOC_CONF")))
    is_old = bool(seen.after.find("total capacity;"))  # the wording up to 2.0
    has_split = bool(named) or not is_old or bool(context.torch and context.has(MAX_SPLIT_SIZE))
    can_expand = "no-expandable" not in context.clues
    is_recent = context.has(EXPANDABLE_SEGMENTS)
    fixes = []
    if can_expand and is_recent and (seen.after.find("expandable_segments") or not (is_old or is_rocm)):
        fixes.append(remedy("expandable-segments"))
    elif has_split and context.has(MAX_SPLIT_SIZE):
        fixes.append(remedy("max-split-size"))
    for fix in fixes:
        fix.edit = fix.edit.replace("PYTORCH_CUDA_ALLOC_CONF", variable)
    fixes.append(remedy("steady-shapes"))
    if can_expand and not is_rocm and (is_old or not is_recent):
        fixes.append(rule.upgrade_torch(EXPANDABLE_SEGMENTS, "for `expandable_segments:True`"))
    return [*fixes, remedy("need-less")]


def _is_one_request(gpu: Occupancy) -> bool:
    return gpu.requested > max(gpu.allocated, LARGE_REQUEST_SHARE * gpu.total)


def _where_it_ran_out(finding: Finding, seen: Excerpt) -> None:
    """Weights and the optimizer's state need the same memory at any batch size."""
    figures = finding.headline
    if seen.above.find(_IN_OPTIMIZER, within=-LAST_FRAME):
        is_first = seen.above.find("in _init_group|zeros_like", within=-LAST_FRAME)
        finding.headline = "The optimizer's state does not fit" if is_first else "The optimizer's step does not fit"
        fix = remedy("smaller-optimizer")
    elif seen.above.find(_MOVING_WEIGHTS, within=-LAST_FRAME):
        finding.headline = "The model's weights do not fit"
        fix = remedy("smaller-weights")
    else:
        return
    finding.detail = (
        f"{figures}. {finding.detail} This memory does not depend on the batch size, so a smaller batch is unlikely "
        "to help."
    )
    finding.fixes = [fix]


def _picture(gpu: Occupancy) -> Lanes:
    parts: list[tuple[str, int, Color]] = [
        ("tensors", gpu.allocated, "blue"),
        ("reserved but unused", gpu.unused, "orange"),
        ("this process, outside PyTorch", gpu.own_overhead, "teal"),
        ("other processes", gpu.others, "purple"),
        ("driver or other processes" if gpu.own_overhead else "context or other processes", gpu.unattributed, "grey"),
        ("free", gpu.free, "pale"),
    ]
    spans, legend = stacked(parts)
    request = Span(sum(span.size for span in spans) - gpu.free, gpu.requested, "request", format_bytes(gpu.requested))
    legend["request"] = "red"
    marks = [Mark(gpu.total, "capacity")] + ([Mark(gpu.allowed, "limit")] if gpu.allowed else [])
    lanes = [Lane("GPU", spans), Lane("request", [request])]
    return Lanes("GPU memory, from the figures in the message", lanes, legend, "recorded", marks=marks)


def _without_figures(figures: OomFigures, seen: Excerpt) -> Finding:
    if 0 < (figures.total or 0) < (figures.requested or 0) or seen.after.find("more than 1EB", within=SENTENCE):
        headline = "One request is larger than the whole GPU"
        return Finding(CAPACITY, headline, facts={"cause": "too-big"}, fixes=[remedy("check-shape")])
    if seen.after.find("would exceed per_process_memory_fraction", within=SENTENCE):
        fixes = [remedy("raise-cap"), remedy("need-less")]
        return Finding(CAPACITY, "The process reached its own memory limit", facts={"cause": "capped"}, fixes=fixes)
    if is_crowded(figures):
        headline = "Other processes use much of the GPU's memory"
        detail = "The message is cut short, but it lists them."
        return Finding(
            OTHER_PROCESS, headline, detail, facts={"cause": "other-process"}, fixes=[remedy("free-the-card")]
        )
    detail = "The message has too few figures. The cause could be a full GPU, fragmentation or another process."
    asked = f" at a request for {format_bytes(figures.requested)}" if figures.requested else ""
    headline = f"The GPU ran out of memory{asked}, and the message does not say why"
    return Finding(CAPACITY, headline, detail, facts={"cause": None}, fixes=_without_cause(seen))


def _without_cause(seen: Excerpt) -> list[Fix]:
    """If the job reached a forward pass, its weights fitted, so other processes probably did not fill the GPU."""
    if seen.above.find(_IN_OPTIMIZER, within=-LAST_FRAME):
        return [remedy("smaller-optimizer"), remedy("free-the-card")]
    fixes = [remedy("free-the-card"), remedy("need-less")]
    return fixes[::-1] if seen.above.find("in (forward|backward)") else fixes


def driver_oom(seen: Excerpt, context: Context) -> Judgement:
    if seen.above.find("_cuda_setDevice|_cuda_init|cudaMemGetInfo|mem_get_info", within=-LAST_FRAME):
        detail = "The process failed when it first used the GPU, before it had any tensors there."
        finding = Finding(
            OTHER_PROCESS, "The GPU was probably full before this job began", detail, fixes=[remedy("free-the-card")]
        )
    else:
        detail = (
            "This message comes from the driver, not from PyTorch's allocator, so it has no figures. At the start of "
            "a job, it usually means that another process uses the GPU. Later, it means a full GPU or too much "
            "pinned memory."
        )
        headline = "The GPU driver ran out of memory, and the message does not say why"
        finding = Finding(CAPACITY, headline, detail, facts={"cause": None}, fixes=_without_cause(seen))
    finding.facts |= {f"{name}_bytes": None for name in _FIGURES}
    return Judgement(finding, yields_to=OOM_IDS)


def _in_loader_worker(seen: Excerpt, context: Context) -> bool:
    if has_frames(seen.above) and not seen.before.find(r"what\(\):$"):
        return bool(
            seen.before.find(
                r"in DataLoader worker process|_utils/?worker\.py|in _worker_loop", within=-WHOLE_TRACEBACK
            )
        )
    # A worker that only frees an inherited CUDA tensor aborts in C++, with no frames of its own.
    return "loader-worker" in context.clues


def forked_after_cuda(seen: Excerpt, context: Context) -> Judgement:
    if _in_loader_worker(seen, context):
        headline = "A forked DataLoader worker used CUDA"
        fixes = [remedy("cpu-workers"), remedy("spawn")]
    else:
        headline = "A process was forked after its parent had used CUDA"
        fixes = [remedy("spawn: parent"), remedy("fork-first")]
    return Judgement(Finding("cuda-fork", headline, fixes=fixes))


def initialization_error(seen: Excerpt, context: Context) -> Judgement | None:
    """Outside a worker, the same words mean a broken driver."""
    is_forked = _in_loader_worker(seen, context) or seen.before.find(
        "Process Fork(PoolWorker|Process)", within=-WHOLE_TRACEBACK
    )
    return forked_after_cuda(seen, context) if is_forked else None


RULES = (
    Rule(_WITH_FIGURES, allocator_oom),
    Rule(rf"CUDA out of memory(?!\. {_WITH_FIGURES})", allocator_oom),
    Rule(rf"HIP out of memory(?!\. {_WITH_FIGURES})", allocator_oom),
    Rule(
        r"Allocation on device (\d{1,3} would exceed allowed memory|(?<=MemoryError: Allocation on device))",
        allocator_oom,
    ),
    Rule("CUDA(?: error| driver error|\\]): out of memory", driver_oom),
    Rule("HIP error: out of memory", driver_oom),
    Rule(r"cuda runtime error \(2\) : out of memory", driver_oom),
    Rule("error=2 : out of memory", driver_oom, is_notice=True),
    Rule(r"Cuda failure 2? out of memory|Failed to CUDA calloc", driver_oom, is_notice=True),
    Rule("Cannot re-?initialize CUDA in forked subprocess", forked_after_cuda),
    Rule("CUDA has been initialized before the notebook_launcher", forked_after_cuda),
    Rule("create new processes if CUDA is already initialized", forked_after_cuda),
    Rule(r"CUDA (runtime )?error( \(3\))? : initialization error", initialization_error),
    Rule(r"\.cpp:\d{1,6}: initialization error", initialization_error),
    Rule("error=3 : initialization error", initialization_error, is_notice=True),
)
