"""A cause as a finding: who holds what, where it stops, and what to change."""

import re

from trainkit.report import Finding, Fix
from trainkit.units import format_bytes, plural
from trainkit.verbs.watch.diagnosis.cause import Cause

# By finding id: what is going on, then the fix's id and what to do.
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
        "Keep a running total instead of every value, or empty it at the end of each epoch.",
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
        "oneDNN compiles and keeps a kernel for each new input shape, {held} so far",
        "limit-kernel-cache",
        "Round sizes to a few buckets, or set `ONEDNN_PRIMITIVE_CACHE_CAPACITY=0` and `LRU_CACHE_CAPACITY=1`.",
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
        "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`, or round input sizes to a few buckets.",
    ),
    "unnamed-growth": (
        "Memory grew by {held}, and no holder was found",
        "narrow-it-down",
        "Watch for longer, or without `step`, to see whether the loader or the step is responsible.",
    ),
}
MECHANISMS = tuple(_WORDS)
_EDITS = {
    "pinned-views": (r"^(.*\.(?:append|add)\()(.*\])(\))$", r"\1\2.clone()\3"),
    "kept-worker-batches": (r"^(.*\.append\()([\w.\[\]'\"]+)(\))$", r"\1\2.clone()\3"),
    "kept-graph": (r"^(.*(?:\+= |\.append\())(\w+)(\)?)$", r"\1\2.detach()\3"),
}


def finding(cause: Cause, ranks: int = 1) -> Finding:
    template, fix_id, advice = _WORDS[cause.mechanism]
    headline = template.format(**_parts(cause))
    if cause.processes > 1:
        headline += f" in each of {cause.processes} workers"
    detail = " ".join(filter(None, (_outlook(cause, ranks), cause.evidence, _reached_as(cause))))
    fix = Fix(fix_id, summary=advice, edit=_edit(cause))
    if cause.mechanism == "kernel-cache":
        fix.outcome, fix.detail = "works", "Run with both variables set. Each step then compiles its kernels again."
    facts = {
        "growth": cause.growth,
        "where": cause.where,
        "items": cause.holder.items if cause.holder and cause.holder.kind != "array" else None,
        "held_bytes": whole(cause.held_bytes),
        "bytes_per_step": whole(cause.bytes_per_step),
        "processes": cause.processes,
        "ceiling_bytes_per_process": whole(cause.ceiling_bytes),
    }
    facts = {key: value for key, value in facts.items() if value is not None}
    return Finding(cause.mechanism, headline, detail, cause.names, cause.locations, facts, [fix])


def whole(size: float | None) -> int | None:
    return None if size is None else round(size)


def _parts(cause: Cause) -> dict[str, str]:
    holder, held = cause.holder, format_bytes(cause.held_bytes) if cause.held_bytes else "of unknown size"
    if holder and "cuda" in holder.traits:
        held += " (on the GPU)"
    if holder is None:
        caller = f"A call in `{cause.names[0]}`" if cause.names else "Something"
        return {
            "who": "Something",
            "held": held,
            "batches": "batches",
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
    rate = f"It grows by {format_bytes(cause.bytes_per_step)} a step" if cause.bytes_per_step else "It grows"
    if cause.growth == "leak":
        return f"{rate}, and {cause.reason}."
    if cause.growth == "undecided":
        return f"{rate}. Whether it stops is not known: {cause.reason}."
    reason = cause.reason[0].upper() + cause.reason[1:]
    if cause.ceiling_bytes is None:
        return f"{reason}."
    factors = [plural(count, noun) for count, noun in ((cause.processes, "worker"), (ranks, "rank")) if count > 1]
    size = format_bytes(cause.ceiling_bytes)
    if factors:
        size = f"{' × '.join((size, *factors))} = {format_bytes(cause.ceiling_bytes * cause.processes * ranks)}"
    return f"{reason}. The ceiling is {size} ({'modelled' if cause.projected else 'measured'})."


def _reached_as(cause: Cause) -> str:
    holder = cause.holder
    return (
        f"It is reached as `{holder.path}`."
        if holder and holder.kind != "thread" and holder.path != holder.label
        else ""
    )


def _edit(cause: Cause) -> str:
    if cause.mechanism not in _EDITS or not cause.locations or not cause.holder or "numpy" in cause.holder.traits:
        return ""
    line = cause.locations[0].code
    edited, count = re.subn(*_EDITS[cause.mechanism], line.partition("  #")[0])
    return f"- {line}\n+ {edited}" if count else ""
