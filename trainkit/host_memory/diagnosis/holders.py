"""Decides for each holder that grew whether it matters, which finding it is, and where its growth will stop."""

import re
from dataclasses import replace
from itertools import pairwise

from trainkit.host_memory.diagnosis.code import Code, called_name
from trainkit.host_memory.diagnosis.growth import (
    LEAST_BOUNDED,
    LEAST_LEAK,
    LEAST_LEAK_PER_STEP,
    MANY_ITEMS,
    Cause,
    Growth,
    Process,
    Suspect,
    candidates,
    trend,
)
from trainkit.host_memory.records import Holder, Kind, Trait
from trainkit.inject.frames import is_user_file
from trainkit.units import KiB, MiB

_BY_KIND: dict[Kind, str] = {"thread": "abandoned-threads", "cycle": "cycled-loader", "array": "growing-collection"}
_BY_TRAIT: dict[Trait, str] = {
    "hook": "piled-up-hooks",
    "handler": "piled-up-hooks",
    "figure": "open-figures",
    "iterator": "abandoned-workers",
    "graph": "kept-graph",
    "shared": "kept-worker-batches",
    "pinned": "pinned-memory",
}
# These use up more than memory. So this many new items are a leak, however small they are.
_TOO_MANY = {
    **dict.fromkeys(("abandoned-threads", "abandoned-workers", "open-figures"), 2),
    **dict.fromkeys(("piled-up-hooks", "kept-graph", "kept-worker-batches", "open-files"), MANY_ITEMS),
}
_MADE_BY = {
    "abandoned-threads": r"Thread|.*Executor|BackgroundGenerator",
    "cycled-loader": "cycle",
    "open-figures": "figure|subplots",
    "piled-up-hooks": r"register_\w*hook|addHandler",
}
_OFF_THE_HEAP = ("abandoned-threads", "abandoned-workers", "kept-worker-batches", "pinned-memory")
_LEAST_GRAPHS_IN_AN_EPOCH = 32 * MiB
_FEWEST_STEPS_WITHOUT_EPOCHS = 100
_LEAST_GROWN = MiB / 4
_FAST_PER_STEP = 16 * KiB  # growth at this rate matters even before it reaches `LEAST_LEAK`
_AT_ITS_LIMIT = 1.02  # a limit of no more than this times the peak has been reached
_PASSES_TO_REPEAT = 1.5  # passes over the data, before it is known whether a cache's keys repeat


def suspects(process: Process, code: Code) -> list[Suspect]:
    """The holders that grew in this process."""
    return _with_hidden_bytes(_without_graph_sources(candidates(process), code), process)


def _without_graph_sources(found: list[Suspect], code: Code) -> list[Suspect]:
    """Drop a variable such as `loss`, whose old graphs are alive only because a list or a total keeps them."""
    with_graphs = [candidate for candidate in found if "graph" in candidate.holder.traits]
    sources = [each for each in with_graphs if each.holder.kind == "graph" and not code.builds_on_itself(each.holder)]
    return found if len(sources) == len(with_graphs) else [each for each in found if each not in sources]


def _with_hidden_bytes(found: list[Suspect], process: Process) -> list[Suspect]:
    """Assign the growth that no measured holder explains to a holder whose size cannot be measured."""
    opaque = [
        each for each in found if "opaque" in each.holder.traits and each.course != "sawtooth" and not each.in_bytes
    ]
    opaque += [each for each in found if each.holder.kind == "thread" and each.course == "steady"]
    if not opaque:
        return found
    chosen = max(
        opaque,
        key=lambda candidate: (candidate.course != "stopped", "graph" in candidate.holder.traits, candidate.added),
    )
    live, steps = process.live, chosen.amounts[-1][0] - chosen.amounts[0][0]
    if _mechanism(chosen, process) in ("abandoned-threads", "abandoned-workers"):
        totals = ((scan.step, scan.tree.total_bytes) for scan in process.scans if scan.tree)
        live = trend(totals, LEAST_LEAK) if process.where == "main" else live
    if chosen.course == "stopped":
        gained = live.gain if live.shape == "levelled" and chosen.additions >= MANY_ITEMS else 0
    else:
        gained = live.rate * steps if live.shape in ("rising", "slowing") or live.rise > live.fall else 0
    others = sum(
        each.grown_bytes for each in found if each is not chosen and each.course not in ("sawtooth", "stopped")
    )
    heavier = replace(chosen, bytes_each=max(chosen.bytes_each, (gained - others) / chosen.added))
    return [heavier if candidate is chosen else candidate for candidate in found]


def judge(candidate: Suspect, process: Process, code: Code) -> Cause | None:
    """Return None if the holder is harmless, or if the process's counters do not confirm its growth."""
    mechanism = _mechanism(candidate, process)
    if candidate.course == "sawtooth" and mechanism == "kept-graph":
        return _graphs_kept_for_a_while(candidate, process, code)
    is_emptied = candidate.course == "sawtooth" and process.lifetime is None
    if is_emptied or not _is_confirmed(candidate, mechanism, process):
        return None
    too_many = candidate.additions >= _TOO_MANY.get(mechanism, float("inf"))
    if candidate.grown_bytes < _LEAST_GROWN and not too_many:
        return None
    growth, reason, limit = outlook(candidate, process, code)
    held, rate = candidate.held_bytes, candidate.bytes_per_step
    cause = Cause(mechanism, growth, process.where, reason, held or None, rate or None, holder=candidate.holder)
    cause.processes, cause.numbers = process.copies, process.scans[-1].numbers
    cause.items_grow, cause.phase = candidate.in_bytes, candidate.phase
    if candidate.holder.kind != "cycle" and not candidate.in_bytes:
        cause.cap = candidate.holder.cap or code.cap(candidate.holder, cause.numbers)
    if limit is not None:
        cause.ceiling_bytes = max(held, limit * candidate.bytes_each)
        cause.projected = limit > _AT_ITS_LIMIT * candidate.peak
        matters = (limit - candidate.amounts[0][1]) * candidate.bytes_each * process.copies >= LEAST_BOUNDED
    else:
        is_large = candidate.grown_bytes * process.copies >= LEAST_LEAK and rate >= LEAST_LEAK_PER_STEP
        is_fast = rate >= _FAST_PER_STEP and candidate.additions >= MANY_ITEMS
        matters = is_large or is_fast or (too_many and candidate.course == "steady")
    return locate(cause, candidate.holder, code) if matters else None


def is_too_early_for(candidate: Suspect, process: Process) -> bool:
    """Whether a holder that is still small grows fast enough to matter in a longer run."""
    is_fast = candidate.course == "steady" and candidate.bytes_per_step >= _FAST_PER_STEP
    return is_fast and candidate.additions < MANY_ITEMS and process.job_steps < _FEWEST_STEPS_WITHOUT_EPOCHS


def _graphs_kept_for_a_while(candidate: Suspect, process: Process, code: Code) -> Cause | None:
    """Validation without `no_grad` keeps each batch's activations until it ends. The floor does not show that."""
    live = [scan.gauge.live_bytes for scan in process.scans]
    counts = [amount for _, amount in candidate.amounts]
    rises = [
        (after - before, items - fewer)
        for (before, after), (fewer, items) in zip(pairwise(live), pairwise(counts), strict=True)
        if items - fewer >= _TOO_MANY["kept-graph"]
    ]
    size, items = max(rises, default=(0, 1))
    if size < _LEAST_GRAPHS_IN_AN_EPOCH:
        return None
    held, reason = size / items * candidate.peak, "the graphs are freed from time to time"
    cause = Cause("kept-graph", "bounded", process.where, reason, held, size / items, held, holder=candidate.holder)
    return locate(replace(cause, phase=candidate.phase), candidate.holder, code)


def locate(cause: Cause, holder: Holder, code: Code) -> Cause:
    cause.names = [holder.label] if holder.kind == "thread" else [holder.label, holder.path]
    if holder.line:
        cause.locations.append(code.location(*holder.line, "each thread waits here"))
    if site := code.calling(_MADE_BY[cause.mechanism]) if cause.mechanism in _MADE_BY else None:
        cause.names.append(called_name(site))
        cause.locations.append(code.location_of(site, "created here"))
    elif not holder.line and (site := code.filling(holder)):
        cause.locations.append(code.location_of(site, "grows here"))
        if caller := code.caller(holder, site):
            cause.locations.insert(1 if is_user_file(site.file) else 0, code.location_of(caller, "called here"))
    is_generic = site is None or re.search(r"^step$|__\w+__|<", site.function)  # Pool.__call__, <lambda>
    if site and site.in_loop and holder.kind != "lru_cache" and not is_generic:
        cause.names.append(site.function)
    cause.names = list(dict.fromkeys(cause.names))
    return cause


def _mechanism(candidate: Suspect, process: Process) -> str:
    holder = candidate.holder
    if holder.kind in _BY_KIND:
        return _BY_KIND[holder.kind]
    for trait, mechanism in _BY_TRAIT.items():
        if trait in holder.traits:
            return mechanism
    if "file" in holder.traits and process.descriptors.shape == "rising":
        return "open-files"
    has_known_size = "opaque" not in holder.traits or "slice" in holder.traits
    if "array" in holder.traits and has_known_size and candidate.held_bytes >= 2 * holder.visible_bytes:
        return "pinned-views"
    return "growing-cache" if holder.kind in ("mapping", "lru_cache") else "growing-collection"


def _is_confirmed(candidate: Suspect, mechanism: str, process: Process) -> bool:
    """A size from a sample can be wrong, and a list that is full at every scan may be emptied between scans."""
    if mechanism in _OFF_THE_HEAP or "shared" in candidate.holder.traits:
        has_its_files = process.descriptors.middle_gain >= candidate.additions / 4
        return candidate.course != "stopped" or mechanism == "pinned-memory" or has_its_files
    is_hard_to_see = candidate.grown_bytes < LEAST_LEAK or process.lifetime is not None
    if is_hard_to_see and candidate.holder.kind != "array":  # one array may only be the current batch
        return True
    if candidate.course == "stopped":
        return process.live.middle_gain >= candidate.grown_bytes / 5
    return process.live.gain >= candidate.grown_bytes / 8


def outlook(candidate: Suspect, process: Process, code: Code) -> tuple[Growth, str, float | None]:
    """Return the kind of growth, the reason, and the amount at which the holder stops growing."""
    holder, lifetime = candidate.holder, process.lifetime
    limits = _caps(candidate, process, code)
    if candidate.course == "stopped":
        at_cap = [(amount, reason) for amount, reason in limits if amount <= _AT_ITS_LIMIT * candidate.peak + 1]
        limits = at_cap or [(candidate.peak, "it has stopped growing")]
    elif candidate.limit is not None and not limits:
        limits.append((candidate.limit, "it gets fewer and fewer new keys, so it will stop growing"))
    if lifetime is not None:
        reason = "it is freed after each epoch, when the workers are replaced"
        limits.append((candidate.peak + candidate.rate * (lifetime - process.log.steps), reason))
    batches_left = process.scans[-1].batches_left
    in_first_epoch = candidate.course == "steady" and not _has_outlived_an_epoch(candidate, process)
    if batches_left is not None and in_first_epoch and (line := code.renewed_each_epoch(holder)):
        limit = candidate.peak + _latest_rate(candidate) * batches_left
        limits.append((limit, f"line {line} creates it again in each epoch"))
    if limits:
        amount, reason = min(limits, key=lambda limit: limit[0])
        return "bounded", reason, amount
    if candidate.course != "steady":
        return "undecided", "it grew unevenly, and may be slowing down", None
    if site := code.emptying(holder):
        return "undecided", f"line {site.node.lineno} removes items, but it did not stop the growth in this run", None
    if after_an_epoch := _too_much_in_one_epoch(candidate, process):
        return "bounded", "this cache keeps growing until the first epoch ends", after_an_epoch
    if doubt := _why_it_may_stop(candidate, process, code):
        return "undecided", doubt, None
    if holder.float_keys:
        return "leak", "no entry is used twice, because each key contains a different float", None
    return "leak", "nothing limits it", None


def _too_much_in_one_epoch(candidate: Suspect, process: Process) -> float | None:
    """The size of a dataset's cache after the first epoch, if that does not fit. Later epochs then do not matter."""
    batches, start = process.loader and process.loader.batches, process.recording.start
    is_cache = candidate.holder.kind == "mapping" and _is_in_dataset(candidate.holder, process)
    if not (is_cache and process.passes < 1 and batches and start and start.limits):
        return None
    fits = candidate.bytes_per_step * batches <= start.limits.usable_bytes
    return None if fits else candidate.rate * batches / process.copies


def _why_it_may_stop(candidate: Suspect, process: Process, code: Code) -> str:
    """Why steady growth is not yet known to be a leak. This is empty if it is one."""
    holder, recording = candidate.holder, process.recording
    has_slots = candidate.in_bytes and holder.kind == "sequence"  # [None] * len(dataset)
    is_cache = (has_slots or holder.kind in ("mapping", "lru_cache")) and not _is_keyed_by_step(holder, process)
    if is_cache and not holder.float_keys and process.passes < _PASSES_TO_REPEAT:
        return "a cache stops growing when it has every key, and the data was not read twice"
    if len(recording.epochs) < 2 and process.job_steps < _FEWEST_STEPS_WITHOUT_EPOCHS:
        return "the run was too short to tell"
    awaits = process.validations < 2 if candidate.phase == "validation" else recording.awaits_epochs
    if awaits and code.may_empty(holder):
        return "it may be emptied after each epoch, and too few epochs have ended"
    in_first_pass = len(recording.epochs) < 2 and (recording.has_epochs or _is_in_dataset(holder, process))
    if in_first_pass and holder.kind == "sequence" and code.fills_conditionally(holder):
        return "it may be filled only in the first epoch, and the second has not ended"
    return ""


def _has_outlived_an_epoch(candidate: Suspect, process: Process) -> bool:
    if candidate.phase == "validation":
        return process.validations >= 2
    return any(epoch.step < process.scans[-1].step for epoch in process.recording.epochs)


def _latest_rate(candidate: Suspect) -> float:
    (start, before), (end, after) = candidate.amounts[-2:]
    return (after - before) / (end - start)


def _is_keyed_by_step(holder: Holder, process: Process) -> bool:
    """Whether its keys are step numbers, as in `history[step] = ...`."""
    is_count = holder.largest_index is not None and holder.largest_index <= process.log.steps + 1
    return is_count and holder.kind == "mapping" and not _is_in_dataset(holder, process)


def _is_in_dataset(holder: Holder, process: Process) -> bool:
    return process.where == "workers" or holder.path.startswith(("loader.", "iter(loader)")) or holder.in_dataset


def _caps(candidate: Suspect, process: Process, code: Code) -> list[tuple[float, str]]:
    holder, loader = candidate.holder, process.loader
    samples = loader.samples if loader else None
    if candidate.in_bytes:
        # A list with one slot for each sample stops when all are filled, unless each slot keeps growing.
        sizes = [each.heaviest_item_bytes for c in process.scans if (each := c.holders.get(holder.path))]
        filled = [size for size in sizes if size > sizes[-1] / 20]
        if holder.items == samples and len(filled) > 1 and filled[-1] <= 1.5 * filled[0]:
            return [(holder.items * holder.heaviest_item_bytes, f"it stops when it holds all {samples:,} samples")]
        return []
    if holder.cap is not None:
        if holder.kind == "cycle":
            return [(holder.cap, f"it stops at one whole epoch of {holder.cap:,} batches")]
        setting = "maxlen" if holder.kind == "sequence" else "maxsize"
        return [(holder.cap, f"it stops at its {setting} of {holder.cap:,}")]
    if cap := code.cap(holder, process.scans[-1].numbers):
        return [(cap, f"your code limits it to {cap:,} items")]
    if not samples or holder.largest_index is None or max(holder.largest_index + 1, holder.items) > samples:
        return []
    # Integer keys may be sample indices or a counter. A counter has no gaps, and continues after an epoch.
    in_dataset = _is_in_dataset(holder, process) or holder.kind == "lru_cache"
    is_index = in_dataset and (process.passes < _PASSES_TO_REPEAT or holder.largest_index > 1.1 * holder.items)
    if is_index or candidate.course in ("saturating", "stopped"):
        return [(samples, f"it stops when it holds all {samples:,} samples")]
    return []
