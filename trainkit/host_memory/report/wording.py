"""A cause as a finding: who holds what, where it stops, and what to change."""

from trainkit.host_memory.diagnosis import edits
from trainkit.host_memory.diagnosis.code import Code
from trainkit.host_memory.diagnosis.process import LEAST_LEAK_PER_STEP, Cause
from trainkit.host_memory.diagnosis.unheld import NO_KERNEL_CACHE
from trainkit.host_memory.diagnosis.verdict import Diagnosis
from trainkit.report import Finding, Fix
from trainkit.report.catalog import remedy
from trainkit.report.patches import with_patch
from trainkit.units import format_bytes, name_ranks, plural

_EXPAND = remedy("expandable-segments")
# By finding id: what is going on, then the fix's id and what to do where no edit fits.
_WORDS = {
    "copy-on-access": (
        "{who} is {items} Python objects, and reading them has copied {held}",
        "pack-into-arrays",
        "Keep the records in NumPy arrays or tensors, with strings as one byte array and offsets.",
    ),
    "growing-cache": (
        "{who} has cached {items} entries, {held}",
        "bound-the-cache",
        "Give the cache a size limit, and key it only by what repeats: cache before the random part.",
    ),
    "growing-collection": (
        "{who} {holds}",
        "keep-less",
        "Empty it at the end of each epoch, cap it, or keep only what is computed from it.",
    ),
    "pinned-views": (
        "{who} holds {items} slices, {visible} in all, that pin {held} of whole tensors",
        "clone-the-slice",
        "Copy the slice before keeping it: `.clone()` for a tensor, `.copy()` for an array.",
    ),
    "kept-graph": (
        "{who} keeps the autograd graphs of {items} steps, {held}",
        "detach",
        "Keep the number and not its history: `.item()`, `.detach()`, or update it under `torch.no_grad()`.",
    ),
    "kept-worker-batches": (
        "{who} keeps {batches} from the workers, each with an open file, in {held} of shared memory",
        "clone-the-batch",
        "`.clone()` what you keep from a batch, which frees its shared memory, and empty the collection each epoch.",
    ),
    "pinned-memory": (
        "{who} holds {held} of pinned memory, which cannot be swapped out",
        "unpin",
        "Keep a `.clone()` of a pinned batch and not the batch, and pin only a few sizes: PyTorch keeps each block.",
    ),
    "piled-up-hooks": (
        "{who} has piled up {items} entries, all of which still run",
        "register-once",
        "Register it once, before the loop, or remove it after each use.",
    ),
    "open-figures": (
        "{items} matplotlib figures are open, {held}",
        "close-the-figure",
        "Call `plt.close(fig)` after saving it, or build a `matplotlib.figure.Figure` without pyplot.",
    ),
    "open-files": (
        "{who} keeps files open",
        "close-the-file",
        "Open each file in a `with` block, or keep only a few recent ones open.",
    ),
    "abandoned-threads": (
        "{items} threads are still running {who}, and keep {held} alive",
        "end-the-thread",
        "Start one thread and reuse it, or give each a stop event and join it in a `finally`.",
    ),
    "abandoned-workers": (
        "{who} keeps old worker processes alive, {held}",
        "drop-the-iterator",
        "Keep one iterator or pool and reuse it, or let go of the old one so that its workers exit.",
    ),
    "cycled-loader": (
        "`itertools.cycle` in {who} has saved {items} batches to replay, {held}",
        "loop-the-loader",
        "Restart the loader instead, which also reshuffles: `while True: yield from loader`.",
    ),
    "kernel-cache": (
        "{library} keeps a compiled kernel for each new input shape, {held} so far",
        "limit-kernel-cache",
        "Round sizes to a few buckets, or set {cache_off}.",
    ),
    "heap-fragmentation": (
        "{pins} {held} of freed memory from being reused",
        "keep-no-small-tensors",
        "Keep Python numbers (`.item()`) or fill one preallocated tensor. `MALLOC_MMAP_THRESHOLD_=65536` also helps.",
    ),
    "filling-buffer": (
        "{who} was allocated empty, and {held} of it has been written so far",
        "size-the-buffer",
        "Make sure that the whole buffer fits: the system gives it memory only as it is written.",
    ),
    "native-leak": (
        "{caller} allocates memory that none of your objects owns, {held} so far",
        "free-it",
        "Free or close what that call returns. If the fault is a library's, upgrade it.",
    ),
    "garbage-cycles": (
        "Reference cycles held {held} that was no longer in use",
        "break-the-cycle",
        "Break the cycle, with `weakref` or by clearing the back reference, or call `gc.collect()` now and then.",
    ),
    "gpu-cache-growth": (
        "PyTorch's GPU cache grew to {held}, and no tensors are being kept",
        "expandable-segments",
        f"{_EXPAND.summary} Use `{_EXPAND.edit}`, or round input sizes to a few buckets.",
    ),
    "unnamed-growth": (
        "Memory grew by {held}, and no holder was found",
        "narrow-it-down",
        "Watch for longer, or without `step`, to see whether the loader or the step is responsible.",
    ),
}
MECHANISMS = tuple(_WORDS)
_WITHOUT_HOLDER = {
    "copy-on-access": "The workers are copying pages that they inherited: {held} so far",
    "abandoned-workers": "Child processes{origin} are never ended, and hold {held}",
    "kept-worker-batches": "Shared memory grows, as when batches from workers are kept",
    "open-files": "Open files pile up",
}


def finding(cause: Cause, code: Code, first_run: edits.FirstRun, ranks: int = 1) -> Finding:
    _, fix_id, advice = _WORDS[cause.mechanism]
    headline = _headline(cause)
    if cause.processes > 1:
        headline += f" in each of {cause.processes} workers"
    phase = f"It grows during {cause.phase} only." if cause.phase else ""
    detail = " ".join(filter(None, (phase, _outlook(cause, ranks), cause.evidence, _reached_as(cause))))
    fixes = [as_fix(change, code) for change in edits.changes(cause, code, first_run)]
    if cause.holder and cause.holder.metric and cause.mechanism == "growing-collection" and not cause.cap:
        fix_id, advice = "reset-the-metric", f"Call `{cause.holder.metric}.reset()` after each epoch."
    elif cause.cap and cause.mechanism in ("growing-collection", "growing-cache"):
        fix_id, advice = "lower-the-cap", f"Lower the cap of {cause.cap:,}."
    elif cause.items_swell and cause.mechanism == "growing-collection" and cause.growth == "bounded":
        fix_id, advice = "copy-the-record", "Unless it is meant as a cache, write into a copy of each record."
    fixes = fixes or [Fix(fix_id, summary=advice)]
    first = fixes[0]
    if cause.mechanism == "kernel-cache":
        first.summary, first.outcome = advice.format(**_parts(cause)), "works"
        first.detail = "Run with the cache off. Each step then compiles its kernels again."
    if first.id == "clone-the-slice" and cause.holder and cause.ceiling_bytes and cause.holder.bytes:
        left = format_bytes(cause.ceiling_bytes * cause.holder.visible_bytes / cause.holder.bytes)
        first.detail = f"The copies will still come to {left}{_in_each(cause)} (modelled)."
    facts = {
        "growth": cause.growth,
        "where": cause.where,
        "items": cause.holder.items if cause.holder and cause.holder.kind != "array" else None,
        "held_bytes": whole(cause.held_bytes),
        "bytes_per_step": whole(cause.bytes_per_step),
        "processes": cause.processes,
        "phase": cause.phase,
        "ranks": sorted(rank for rank in cause.ranks if rank is not None) or None,
        "on_gpu": cause.is_on_gpu or None,
        "ceiling_bytes_per_process": whole(cause.ceiling_bytes),
    }
    facts = {key: value for key, value in facts.items() if value is not None}
    return Finding(cause.mechanism, headline + of_ranks(cause), detail, cause.names, cause.locations, facts, fixes)


def _headline(cause: Cause) -> str:
    template = _WORDS[cause.mechanism][0]
    return (template if cause.holder else _WITHOUT_HOLDER.get(cause.mechanism, template)).format(**_parts(cause))


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def _in_each(cause: Cause) -> str:
    return " in each worker" if cause.where == "workers" else ""


def pace(bytes_per_step: float | None, bytes_per_second: float | None) -> str:
    if bytes_per_step:
        return f"{format_bytes(bytes_per_step)} a step"
    return f"{format_bytes(bytes_per_second)} a second" if bytes_per_second else ""


def of_ranks(cause: Cause) -> str:
    numbers = [rank for rank in cause.ranks if rank is not None]
    return f", on {name_ranks(numbers)}" if numbers else ""


def as_fix(change: edits.Change, code: Code) -> Fix:
    """`code` is the source as the user has it."""
    variables = " ".join(f"{name}={value}" for name, value in change.env.items())
    summary = change.summary + (f" Start the job as `{variables} python ...`." if variables else "")
    edit = "\n".join(f"+ {statement}  # after each epoch" for statement in change.after_epoch.splitlines())
    fix = Fix(change.id, summary=summary, edit=edit, facts={"environment": dict(change.env)} if change.env else {})
    return with_patch(
        fix, {name: code.sources.get(name, text) for name, text in change.sources.items()}, change.sources
    )


def what_is_left(cause: Cause) -> str:
    if cause.growth == "bounded" and cause.ceiling_bytes:
        basis = "modelled" if cause.projected else "measured"
        who = f"`{cause.names[0]}`" if cause.names else "memory"
        return f"{who} still grows to {format_bytes(cause.ceiling_bytes)}{_in_each(cause)} ({basis})."
    return f"{_headline(cause)}, and gains {format_bytes(cause.bytes_per_step)} a step."


def what_remains(after: Diagnosis) -> str:
    """Of a run in which the growth is gone."""
    if after.causes and after.causes[0].mechanism == "garbage-cycles":
        return f"only {format_bytes(after.causes[0].held_bytes)} was left, for the garbage collector."
    if after.causes:
        return f"it stopped at {format_bytes(after.causes[0].ceiling_bytes)}{_in_each(after.causes[0])}."
    rates = [(s.rate * s.bytes_each, s.holder.label) for s in after.harmless if s.course == "steady"]
    rate, label = max(rates, default=(0, ""))
    if rate >= LEAST_LEAK_PER_STEP:
        return f"memory was flat, but for the {format_bytes(rate)} a step that `{label}` is meant to keep."
    return "memory was flat."


def whole(size: float | None) -> int | None:
    return None if size is None else round(size)


def _parts(cause: Cause) -> dict[str, str]:
    holder, held = cause.holder, format_bytes(cause.held_bytes) if cause.held_bytes else "of unknown size"
    if holder and "cuda" in holder.traits:
        held += " (on the GPU)"
    if holder is None:
        caller = f"A call in `{cause.names[0]}`" if cause.names else "Something"
        on_gpu = any("CUDNN" in name for name in cause.names)
        variables = [f"`{name}={value}`" for name, value in NO_KERNEL_CACHE.items() if ("CUDNN" in name) == on_gpu]
        return {
            "library": "cuDNN" if on_gpu else "oneDNN",
            "cache_off": " and ".join(variables),
            "who": f"`{cause.names[0]}`" if cause.names else "Something",
            "held": held,
            "origin": f" from `{cause.names[0]}`" if cause.names else "",
            "pins": "Holes in the heap keep",
            "caller": caller,
        }
    who = f"`{holder.label}`"
    return {
        "who": who,
        "held": held,
        "items": f"{holder.items:,}",
        "batches": plural(holder.items, "batch", "batches"),
        "holds": f"has grown to {held}" if holder.kind == "array" else f"holds {plural(holder.items, 'item')}, {held}",
        "visible": format_bytes(holder.visible_bytes),
        "pins": f"The {holder.items:,} small items in {who} keep",
    }


def _outlook(cause: Cause, ranks: int) -> str:
    rate = f"It grows by {pace(cause.bytes_per_step, cause.bytes_per_second)}".removesuffix(" by ")
    if cause.growth == "leak":
        return f"{rate}, and {cause.reason}."
    if cause.growth == "undecided":
        return f"{rate}. Whether it stops is not known: {cause.reason}."
    reason = _capitalised(cause.reason)
    if cause.ceiling_bytes is None:
        return f"{reason}."
    ranks *= len(cause.ranks)
    factors = [plural(count, noun) for count, noun in ((cause.processes, "worker"), (ranks, "rank")) if count > 1]
    size = format_bytes(cause.ceiling_bytes)
    if factors:
        size = f"{' × '.join((size, *factors))} = {format_bytes(cause.ceiling_bytes * cause.processes * ranks)}"
    return f"{reason}. The ceiling is {size} ({'modelled' if cause.projected else 'measured'})."


def _reached_as(cause: Cause) -> str:
    holder = cause.holder
    has_longer_name = holder and holder.kind != "thread" and holder.path != holder.label
    return f"It is reached as `{holder.path}`." if holder and has_longer_name else ""
