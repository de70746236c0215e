"""Messages of the CUDA and ROCm allocators and runtimes."""

from trainkit.exhibits import Color, Lane, Lanes, Mark, Span
from trainkit.logs.rules import context as versions
from trainkit.logs.rules import rule
from trainkit.logs.rules.context import Context
from trainkit.logs.rules.excerpts import LAST_FRAME, SENTENCE, WHOLE_TRACEBACK, Excerpt
from trainkit.logs.rules.oom_figures import SIZE, OomFigures, divide, is_crowded, read_figures, stacked
from trainkit.logs.rules.rule import Judgement, Rule, Severity
from trainkit.logs.rules.tracebacks import has_frames
from trainkit.logs.shortage import Cause, Occupancy, cause_of, finding_id
from trainkit.report import Finding, Fix
from trainkit.report.catalog import remedy
from trainkit.units import format_bytes as size

CAPACITY, OTHER_PROCESS = "cuda-oom-capacity", "cuda-oom-other-process"
OOM_IDS = (CAPACITY, OTHER_PROCESS, "cuda-oom-fragmentation")
# `Tried to allocate 2.00 GiB (GPU 0;`, `Tried to allocate 20.00 MiB. GPU 0 has`
_WITH_FIGURES = rf"Tried to allocate ({SIZE}[.(]? GPU|more than 1EB)"
_OBJECT_COLLECTIVE = "in (all_gather_object|gather_object|broadcast_object_list)"
# `optim/adam.py", line 9, in _init_group`, `in _multi_tensor_adam`, `torch.zeros_like(p, ...)`
_IN_OPTIMIZER = r"optim/?\w{1,20}\.py.{0,30}? in (\w{1,20}\.)?(_init_group|_(multi|single)_tensor)|zeros_like\(p[,.)]"
_MOVING_WEIGHTS = r"module\.py.{0,30}? in (\w{1,20}\.)?_apply"  # `module.py", line 9, in _apply`, as under `.to()`
LARGE_REQUEST_SHARE = 0.25  # of the card
LOOSE_CAP_SHARE = 0.9  # lifting a cap above this would win little
MOST_PIDS = 8
_FIGURES = ("requested", "total", "free", "allocated", "reserved")


def _is_one_request(card: Occupancy) -> bool:
    return card.requested > max(card.allocated, LARGE_REQUEST_SHARE * card.total)


def _where_it_ran_out(finding: Finding, seen: Excerpt) -> None:
    """Weights and the optimizer's state take the same room at any batch size."""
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
    finding.detail = f"{figures}. {finding.detail} It ran out where a smaller batch is unlikely to help."
    finding.fixes = [fix]


def _allocator_fixes(seen: Excerpt, context: Context) -> list[Fix]:
    """Only the settings that this torch has. With no version given, the message's wording dates it."""
    named = seen.after.find("(PYTORCH_(?:CUDA_|HIP_)?ALLOC_CONF)")
    is_rocm = seen.before.find("HIP out of memory.$") or seen.after.find("^HIP")
    family = named[1].removeprefix("pytorch").removesuffix("allocconf") if named else "hip" if is_rocm else "cuda"
    variable = "_".join(filter(None, ("PYTORCH", family.upper(), "ALLOC_CONF")))
    is_old = bool(seen.after.find("total capacity;"))  # the wording up to 2.0
    has_split = bool(named) or not is_old or bool(context.torch and context.has(versions.MAX_SPLIT_SIZE))
    can_expand = "no-expandable" not in context.clues
    is_recent = context.has(versions.EXPANDABLE_SEGMENTS)
    fixes = []
    if can_expand and is_recent and (seen.after.find("expandable_segments") or not (is_old or is_rocm)):
        fixes.append(remedy("expandable-segments"))
    elif has_split and context.has(versions.MAX_SPLIT_SIZE):
        fixes.append(remedy("max-split-size"))
    for fix in fixes:
        fix.edit = fix.edit.replace("PYTORCH_CUDA_ALLOC_CONF", variable)
    fixes.append(remedy("steady-shapes"))
    if can_expand and not is_rocm and (is_old or not is_recent):
        fixes.append(rule.upgrade_torch(versions.EXPANDABLE_SEGMENTS, "for `expandable_segments:True`"))
    return [*fixes, remedy("need-less")]


def _fixes(card: Occupancy, cause: Cause, seen: Excerpt, context: Context) -> list[Fix]:
    match cause:
        case "fragmentation":
            return _allocator_fixes(seen, context)
        case "other-process":
            return [remedy("free-the-card")]
        case "too-big":
            return [remedy("check-shape"), remedy("need-less")]
        case "capped" if (card.allowed or 0) > LOOSE_CAP_SHARE * card.total:
            return [remedy("need-less"), remedy("raise-cap")]
        case "capped":
            return [remedy("raise-cap"), remedy("need-less")]
        case "not-torch":
            return [remedy("limit-other-library")]
        case "refused":
            return [remedy("free-the-card"), remedy("need-less")]
        case "full":
            return [remedy("split-the-tensor"), remedy("need-less")] if _is_one_request(card) else [remedy("need-less")]


def _explain(card: Occupancy, cause: Cause) -> tuple[str, str]:
    """The headline and the reasoning."""
    asked, tensors, unused, total = size(card.requested), size(card.allocated), size(card.unused), size(card.total)
    no_flags = "No allocator setting will help, whatever the message suggests."
    if cause == "too-big":
        return f"One request for {asked} is larger than the whole {total} card", no_flags
    if cause == "capped":
        detail = f"Tensors hold {tensors} and {asked} more was asked for, while {size(card.free)} of the card is free."
        return f"The process reached its own cap of {size(card.allowed)}", detail
    if cause == "fragmentation":
        detail = f"Tensors hold only {tensors} of {total}. The request would fit if the unused pieces could be joined."
        return f"PyTorch holds {unused} unused, but no piece of it fits a request for {asked}", detail
    if cause == "other-process":
        held = size(card.others + card.unattributed)
        detail = rule.sentences(
            f"This job's tensors hold {tensors}, and it asked for {asked} with {size(card.free)} free.",
            f"The message lists process {', '.join(map(str, card.other_pids[:MOST_PIDS]))}." if card.other_pids else "",
            ""
            if card.own_overhead
            else "The rest is far more than a CUDA context takes. The message does not name "
            "its holder, which could also be another library in this process.",
            no_flags,
        )
        return f"{held} of the {total} card is held outside this job's PyTorch", detail
    if cause == "not-torch":
        detail = f"Tensors hold only {tensors}. Look for TensorFlow, JAX, a decoder or NCCL buffers. {no_flags}"
        return f"This process holds {size(card.own_overhead)} of the card outside PyTorch's allocator", detail
    if cause == "refused":
        detail = (
            "The figures do not explain the failure. Another process may have let go of memory a moment later, or the "
            "driver met another limit, such as host memory or the page file on Windows and WSL."
        )
        return f"The driver refused {asked} although {size(card.free)} was free", detail
    if _is_one_request(card):
        detail = f"Tensors hold only {tensors}, and {size(card.free)} was free. {no_flags}"
        return f"One request for {asked} does not fit beside the rest on the {total} card", detail
    unused_is_small = card.unused and card.allocated + card.requested <= card.total
    overflows, has_others = card.allocated > card.total, card.others > card.requested
    detail = rule.sentences(
        f"Only {size(card.free)} was free.",
        "More is allocated than the card has, so the driver was already using host memory." if overflows else "",
        f"Other processes hold {size(card.others)}, which is not the main cause." if has_others else "",
        f"PyTorch's unused {unused} is too little for allocator settings to be the cure."
        if unused_is_small
        else no_flags,
    )
    return f"The card is full: tensors hold {tensors} of {total}, and {asked} more was asked for", detail


def _picture(card: Occupancy) -> Lanes:
    parts: list[tuple[str, int, Color]] = [
        ("tensors", card.allocated, "blue"),
        ("reserved but unused", card.unused, "orange"),
        ("this process, outside PyTorch", card.own_overhead, "teal"),
        ("other processes", card.others, "purple"),
        ("driver or other processes" if card.own_overhead else "context or other processes", card.unattributed, "grey"),
        ("free", card.free, "pale"),
    ]
    spans, legend = stacked(parts)
    request = Span(sum(span.size for span in spans) - card.free, card.requested, "request", size(card.requested))
    legend["request"] = "red"
    marks = [Mark(card.total, "capacity")] + ([Mark(card.allowed, "cap")] if card.allowed else [])
    lanes = [Lane("card", spans), Lane("request", [request])]
    return Lanes("The card, from the message's figures", lanes, legend, "recorded", marks=marks)


def _without_cause(seen: Excerpt) -> list[Fix]:
    """A job that got as far as a step had room for its weights, which a card that others had filled seldom leaves."""
    if seen.above.find(_IN_OPTIMIZER, within=-LAST_FRAME):
        return [remedy("smaller-optimizer"), remedy("free-the-card")]
    fixes = [remedy("free-the-card"), remedy("need-less")]
    return fixes[::-1] if seen.above.find("in (forward|backward)") else fixes


def _without_figures(figures: OomFigures, seen: Excerpt) -> Finding:
    if 0 < (figures.total or 0) < (figures.requested or 0) or seen.after.find("more than 1EB", within=SENTENCE):
        headline = "One request is larger than the whole card"
        return Finding(CAPACITY, headline, facts={"cause": "too-big"}, fixes=[remedy("check-shape")])
    if seen.after.find("would exceed per_process_memory_fraction", within=SENTENCE):
        fixes = [remedy("raise-cap"), remedy("need-less")]
        return Finding(CAPACITY, "The process reached its own cap", facts={"cause": "capped"}, fixes=fixes)
    if is_crowded(figures):
        headline, detail = "Other processes hold much of the card", "The message is cut short, but it lists them."
        return Finding(
            OTHER_PROCESS, headline, detail, facts={"cause": "other-process"}, fixes=[remedy("free-the-card")]
        )
    detail = "Figures are missing, so this could be a full card, fragmentation or another process."
    asked = f" at a request for {size(figures.requested)}" if figures.requested else ""
    headline = f"The GPU ran out of memory{asked}, and the message does not say why"
    return Finding(CAPACITY, headline, detail, facts={"cause": None}, fixes=_without_cause(seen))


def allocator_oom(seen: Excerpt, context: Context) -> Judgement | None:
    if seen.before.find("(XPU|NPU|MLU|MUSA|MTIA) out of memory.$"):
        return None  # other devices word it alike, and need other advice
    if seen.after.find(f"^(CUDA|HIP) out of memory.+?({_WITH_FIGURES}|would exceed allowed memory)"):
        return None  # a title, above the message itself
    figures = read_figures(seen.after)
    # Cut short before the reserved figure, a message would make PyTorch's own cache look like another process.
    is_whole = figures.reserved is not None or seen.after.find("^Allocation on device")
    if card := divide(figures) if is_whole else None:
        cause = cause_of(card)
        fixes = _fixes(card, cause, seen, context)
        finding = Finding(finding_id(cause), *_explain(card, cause), facts={"cause": cause}, fixes=fixes)
        finding.exhibits.append(_picture(card))
        if cause == "full" and not _is_one_request(card):
            _where_it_ran_out(finding, seen)
    else:
        finding = _without_figures(figures, seen)
    finding.facts |= {f"{name}_bytes": getattr(figures, name) for name in _FIGURES}
    # An object collective reads its size from a peer, and gets noise from one that has died or is in another call.
    is_noise = finding.facts["cause"] == "too-big" and seen.above.find(_OBJECT_COLLECTIVE, within=-LAST_FRAME)
    return Judgement(finding, Severity.SYMPTOM if is_noise else Severity.ERROR, yields_to=() if card else OOM_IDS)


def driver_oom(seen: Excerpt, context: Context) -> Judgement:
    if seen.above.find("_cuda_setDevice|_cuda_init|cudaMemGetInfo|mem_get_info", within=-LAST_FRAME):
        detail = "The process failed as it opened the card, before it had any tensors there."
        finding = Finding(
            OTHER_PROCESS, "The card was probably full before this job began", detail, fixes=[remedy("free-the-card")]
        )
    else:
        detail = (
            "This comes from the driver, not PyTorch's allocator, so it has no figures. At the start of a job "
            "it usually means that another process holds the card. Later it means a full card or too much pinning."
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
