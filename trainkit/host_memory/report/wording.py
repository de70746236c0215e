"""The text of each finding: which object holds the memory, where the growth stops, and what to change."""

from trainkit.host_memory.diagnosis import edits
from trainkit.host_memory.diagnosis.code import Code
from trainkit.host_memory.diagnosis.growth import LEAST_LEAK_PER_STEP, Cause
from trainkit.host_memory.diagnosis.verdict import Diagnosis
from trainkit.host_memory.diagnosis.without_holder import NO_KERNEL_CACHE
from trainkit.host_memory.following import Watched
from trainkit.report import Finding, Fix, catalog
from trainkit.report.patches import with_patch
from trainkit.units import format_bytes, name_ranks, plural

GROWTH = {
    "leak": "memory keeps growing",
    "bounded": "memory grows up to a limit",
    "flat": "memory does not grow",
    "undecided": "the run was too short to tell",
}
# For each finding id: the headline, and the id of the fix that its page in report/findings describes.
_WORDS = {
    "copy-on-access": ("{who} has {items} Python objects, and reading them has copied {held}", "pack-into-arrays"),
    "growing-cache": ("{who} has cached {items} entries, which use {held}", "bound-the-cache"),
    "growing-collection": ("{who} {holds}", "keep-less"),
    "pinned-views": (
        "{who} holds {items} slices of {visible} in total, which keep {held} of larger tensors alive",
        "clone-the-slice",
    ),
    "kept-graph": ("{who} keeps the autograd graphs of {items} steps, which use {held}", "detach"),
    "kept-worker-batches": (
        "{who} keeps {batches} from the workers, which use {held} of shared memory and one open file each",
        "clone-the-batch",
    ),
    "pinned-memory": ("{who} holds {held} of pinned memory, which cannot be swapped out", "unpin"),
    "piled-up-hooks": ("{who} has {items} hooks or handlers, and all of them still run", "register-once"),
    "open-figures": ("{items} matplotlib figures are open, which use {held}", "close-the-figure"),
    "open-files": ("{who} keeps files open", "close-the-file"),
    "abandoned-threads": ("{items} threads are still running {who}, and keep {held} alive", "end-the-thread"),
    "abandoned-workers": ("{who} keeps old worker processes alive, which use {held}", "drop-the-iterator"),
    "cycled-loader": (
        "`itertools.cycle` in {who} has saved {items} batches to repeat them, which use {held}",
        "loop-the-loader",
    ),
    "kernel-cache": (
        "{library} keeps a compiled kernel for each new input shape, and these use {held} so far",
        "limit-kernel-cache",
    ),
    "heap-fragmentation": (
        "Small allocations for {who} prevent the reuse of {held} of freed memory",
        "keep-no-small-tensors",
    ),
    "filling-buffer": ("{who} was allocated empty, and {held} of it has been written so far", "size-the-buffer"),
    "native-leak": ("{caller} allocates memory that none of your objects owns, {held} so far", "free-it"),
    "garbage-cycles": ("Reference cycles held {held} that was no longer in use", "break-the-cycle"),
    "gpu-cache-growth": ("PyTorch's GPU cache grew to {held}, and no tensors are being kept", "expandable-segments"),
    "unnamed-growth": ("Memory grew by {held}, and trainkit found no variable that holds it", "narrow-it-down"),
}
MECHANISMS = tuple(_WORDS)
_WITHOUT_HOLDER = {
    "copy-on-access": "The workers are copying pages that they inherited: {held} so far",
    "abandoned-workers": "Child processes{origin} are never ended, and hold {held}",
    "kept-worker-batches": "Shared memory grows, as when batches from workers are kept",
    "open-files": "The number of open files keeps growing",
    "heap-fragmentation": "The heap has {held} of freed memory that cannot be reused",
}


def finding(cause: Cause, code: Code, watched: Watched, ranks: int) -> Finding:
    headline = _headline(cause)
    if cause.processes > 1:
        headline += f" in each of {cause.processes} workers"
    phase = f"It grows only during {cause.phase}." if cause.phase else ""
    detail = " ".join(filter(None, (phase, _outlook(cause, ranks), cause.evidence, _full_name(cause))))
    fixes = [as_fix(change, code) for change in edits.changes(cause, code, watched)] or [advice(cause)]
    if fixes[0].id == "clone-the-slice" and cause.holder and cause.ceiling_bytes and cause.holder.bytes:
        left = format_bytes(cause.ceiling_bytes * cause.holder.visible_bytes / cause.holder.bytes)
        fixes[0].detail = f"The copies will still need about {left}{_in_each(cause)}."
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


def advice(cause: Cause) -> Fix:
    """The fix in words, for a cause that no edit fixes."""
    _, fix_id = _WORDS[cause.mechanism]
    if cause.mechanism == "kernel-cache":
        off = [f"`{name}={value}`" for name, value in NO_KERNEL_CACHE.items() if ("CUDNN" in name) == _is_cudnn(cause)]
        detail = "The growth stopped in a run without the cache. Each step then compiles its kernels again."
        return Fix(fix_id, "works", f"Pad the inputs to a few sizes, or set {' and '.join(off)}.", detail)
    if cause.cap and cause.mechanism in ("growing-collection", "growing-cache"):
        return Fix("lower-the-cap", summary=f"Lower the limit of {cause.cap:,} items.")
    if cause.holder and cause.holder.metric and cause.mechanism == "growing-collection":
        return Fix("reset-the-metric", summary=f"Call `{cause.holder.metric}.reset()` after each epoch.")
    if cause.items_grow and cause.mechanism == "growing-collection" and cause.growth == "bounded":
        return Fix("copy-the-record", summary="If this is not meant to be a cache, write into a copy of each record.")
    return Fix(fix_id, summary=catalog.entries()[cause.mechanism].sections["The fix"])


def _headline(cause: Cause) -> str:
    template, holder, name = _WORDS[cause.mechanism][0], cause.holder, next(iter(cause.names), "")
    held = format_bytes(cause.held_bytes) if cause.held_bytes else "an unknown amount"
    if holder is None:
        return _WITHOUT_HOLDER.get(cause.mechanism, template).format(
            library="cuDNN" if _is_cudnn(cause) else "oneDNN",
            who=f"`{name}`" if name else "Something",
            caller=f"A call in `{name}`" if name else "Something",
            origin=f" from `{name}`" if name else "",
            held=held,
        )
    held += " (on the GPU)" if "cuda" in holder.traits else ""
    return template.format(
        who=f"`{holder.label}`",
        held=held,
        items=f"{holder.items:,}",
        batches=plural(holder.items, "batch", "batches"),
        holds=f"has grown to {held}" if holder.kind == "array" else f"holds {held} in {plural(holder.items, 'item')}",
        visible=format_bytes(holder.visible_bytes),
    )


def _is_cudnn(cause: Cause) -> bool:
    return any("CUDNN" in name for name in cause.names)


def _in_each(cause: Cause) -> str:
    return " in each worker" if cause.where == "workers" else ""


def by_rate(bytes_per_step: float | None, bytes_per_second: float | None = None) -> str:
    """The words that follow "grows". They are empty if no rate is known."""
    if bytes_per_step:
        return f" by {format_bytes(bytes_per_step)} per step"
    return f" by {format_bytes(bytes_per_second)} per second" if bytes_per_second else ""


def of_ranks(cause: Cause) -> str:
    numbers = [rank for rank in cause.ranks if rank is not None]
    return f", on {name_ranks(numbers)}" if numbers else ""


def as_fix(change: edits.Change, code: Code) -> Fix:
    """`code` is the user's source without any edit."""
    variables = " ".join(f"{name}={value}" for name, value in change.env.items())
    summary = change.summary + (f" To prevent heap fragmentation, run `{variables} python ...`." if variables else "")
    if change.after_epoch:  # the source has no loop over epochs, so the patch cannot include this
        statements = " and ".join(f"`{statement}`" for statement in change.after_epoch.splitlines())
        summary += f" Add {statements} to your own loop over epochs."
    fix = Fix(change.id, summary=summary, facts={"environment": dict(change.env)} if change.env else {})
    return with_patch(
        fix, {name: code.sources.get(name, text) for name, text in change.sources.items()}, change.sources
    )


def what_is_left(cause: Cause) -> str:
    """Describe the growth in a trial whose fix was not enough."""
    who = f"`{cause.names[0]}`" if cause.names else "Memory"
    if cause.growth == "bounded" and cause.ceiling_bytes:
        return f"{who} still grows to {_ceiling(cause)}{_in_each(cause)}."
    return f"{_headline(cause)}. It still grows{by_rate(cause.bytes_per_step)}."


def what_remains(after: Diagnosis) -> str:
    """Describe the memory in a trial whose fix works."""
    if after.causes and after.causes[0].mechanism == "garbage-cycles":
        return f"only {format_bytes(after.causes[0].held_bytes)} was left, which the garbage collector frees."
    if after.causes:
        return f"the growth has a limit of {_ceiling(after.causes[0])}{_in_each(after.causes[0])}."
    rates = [(each.bytes_per_step, each.holder.label) for each in after.harmless if each.course == "steady"]
    rate, label = max(rates, default=(0, ""))
    if rate >= LEAST_LEAK_PER_STEP:
        return f"`{label}` grew by only {format_bytes(rate)} per step."
    return "memory did not grow."


def _ceiling(cause: Cause) -> str:
    return "about " * cause.projected + format_bytes(cause.ceiling_bytes)


def whole(size: float | None) -> int | None:
    return None if size is None else round(size)


def _outlook(cause: Cause, ranks: int) -> str:
    rate, reason = by_rate(cause.bytes_per_step, cause.bytes_per_second), cause.reason[:1].upper() + cause.reason[1:]
    if cause.growth == "leak" and rate:
        return f"It grows{rate}, and {cause.reason}."
    if cause.growth == "undecided":
        return f"It grows{rate}. It is not known whether this stops, because {cause.reason}."
    if cause.ceiling_bytes is None:
        return f"{reason}."
    ranks *= len(cause.ranks)
    factors = [plural(count, noun) for count, noun in ((cause.processes, "worker"), (ranks, "rank")) if count > 1]
    size = format_bytes(cause.ceiling_bytes)
    if factors:
        size = f"{' × '.join((size, *factors))} = {format_bytes(cause.ceiling_bytes * cause.processes * ranks)}"
    return f"{reason}. The limit is {size} ({'estimated' if cause.projected else 'measured'})."


def _full_name(cause: Cause) -> str:
    holder = cause.holder
    has_longer_name = holder and holder.kind != "thread" and holder.path != holder.label
    return f"Its full name is `{holder.path}`." if holder and has_longer_name else ""
