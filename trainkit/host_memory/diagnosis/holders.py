"""Judges each holder that grew: does it matter, by what mechanism, and where will it stop?"""

import re
from dataclasses import replace
from itertools import pairwise

from trainkit.host_memory.diagnosis.code import Code, called_name
from trainkit.host_memory.diagnosis.process import (
    LEAST_BOUNDED,
    LEAST_LEAK,
    LEAST_LEAK_PER_STEP,
    MANY_ITEMS,
    Cause,
    Growth,
    Process,
    trend,
)
from trainkit.host_memory.diagnosis.suspects import Suspect
from trainkit.host_memory.records import Holder, Trait
from trainkit.inject.frames import is_user_file
from trainkit.units import KiB, MiB

_BY_TRAIT: dict[Trait, str] = {
    "hook": "piled-up-hooks",
    "handler": "piled-up-hooks",
    "figure": "open-figures",
    "iterator": "abandoned-workers",
    "graph": "kept-graph",
    "shared": "kept-worker-batches",
    "pinned": "pinned-memory",
}
# These use up something besides bytes, so this many more of them are a leak whatever they weigh.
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
_FAST_PER_STEP = 16 * KiB  # this matters before it has added up to `LEAST_LEAK`
_AT_ITS_LIMIT = 1.02  # a limit of no more than this times the peak has been reached
_PASSES_TO_REPEAT = 1.5  # over the data, before a cache can show that it hits


def without_bystanders(found: list[Suspect], code: Code) -> list[Suspect]:
    """The graphs that `loss` has had stay alive if a list or a total keeps them, which is no fault of `loss`."""
    with_graphs = [suspect for suspect in found if "graph" in suspect.holder.traits]
    bystanders = [s for s in with_graphs if s.holder.kind == "graph" and not code.builds_on_itself(s.holder)]
    return found if len(bystanders) == len(with_graphs) else [s for s in found if s not in bystanders]


def with_hidden_bytes(found: list[Suspect], process: Process) -> list[Suspect]:
    """Charges what the process gained, beyond what could be weighed, to the holder that could not be."""
    opaque = [s for s in found if "opaque" in s.holder.traits and s.course != "sawtooth" and not s.in_bytes]
    opaque += [s for s in found if s.holder.kind == "thread" and s.course == "steady"]
    if not opaque:
        return found
    chosen = max(
        opaque, key=lambda suspect: (suspect.course != "stopped", "graph" in suspect.holder.traits, suspect.added)
    )
    live, steps = process.live, chosen.amounts[-1][0] - chosen.amounts[0][0]
    if _mechanism(chosen, process) in ("abandoned-threads", "abandoned-workers"):
        totals = ((census.step, census.tree.total_bytes) for census in process.censuses if census.tree)
        live = trend(totals, LEAST_LEAK) if process.where == "main" else live
    if chosen.course == "stopped":
        gained = live.gain if live.shape == "levelled" and chosen.added >= MANY_ITEMS else 0
    else:
        gained = live.rate * steps if live.shape in ("rising", "slowing") or live.rise > live.fall else 0
    others = sum(s.grown_bytes for s in found if s is not chosen and s.course not in ("sawtooth", "stopped"))
    heavier = replace(chosen, bytes_each=max(chosen.bytes_each, (gained - others) / chosen.added))
    return [heavier if suspect is chosen else suspect for suspect in found]


def judge(suspect: Suspect, process: Process, code: Code) -> Cause | None:
    """None if the holder is harmless, or if the process's own counters do not bear its growth out."""
    mechanism = _mechanism(suspect, process)
    resets = process.lifetime is not None
    if suspect.course == "sawtooth" and mechanism == "kept-graph":
        return _graphs_kept_for_a_while(suspect, process, code)
    if (suspect.course == "sawtooth" and not resets) or not _is_borne_out(suspect, mechanism, process):
        return None
    rate = suspect.rate * suspect.bytes_each
    too_many = suspect.added >= _TOO_MANY.get(mechanism, float("inf"))
    if suspect.grown_bytes < _LEAST_GROWN and not too_many:
        return None
    growth, reason, limit = outlook(suspect, process, code)
    held = suspect.peak * suspect.bytes_each
    cause = Cause(
        mechanism,
        growth,
        process.where,
        reason,
        held or None,
        rate or None,
        processes=process.copies,
        holder=suspect.holder,
        numbers=process.censuses[-1].numbers,
        items_swell=suspect.in_bytes,
        phase=suspect.phase,
    )
    if suspect.holder.kind != "cycle" and not suspect.in_bytes:
        cause.cap = suspect.holder.cap or code.cap(suspect.holder, cause.numbers)
    if limit is not None:
        cause.ceiling_bytes, cause.projected = (
            max(held, limit * suspect.bytes_each),
            limit > _AT_ITS_LIMIT * suspect.peak,
        )
        matters = (limit - suspect.amounts[0][1]) * suspect.bytes_each * process.copies >= LEAST_BOUNDED
    else:
        is_large = suspect.grown_bytes * process.copies >= LEAST_LEAK or (
            rate >= _FAST_PER_STEP and suspect.added >= MANY_ITEMS
        )
        matters = (is_large and rate >= LEAST_LEAK_PER_STEP) or (too_many and suspect.course == "steady")
    return locate(cause, suspect.holder, code) if matters else None


def is_too_early_for(suspect: Suspect, process: Process) -> bool:
    """Whether a holder that does not matter yet would, at its pace, in a run of ordinary length."""
    is_fast = suspect.course == "steady" and suspect.rate * suspect.bytes_each >= _FAST_PER_STEP
    return is_fast and suspect.added < MANY_ITEMS and process.log.steps * process.copies < _FEWEST_STEPS_WITHOUT_EPOCHS


def _graphs_kept_for_a_while(suspect: Suspect, process: Process, code: Code) -> Cause | None:
    """Validation without `no_grad` keeps every batch's activations until it ends. The low points hide that."""
    live = [census.gauge.live_bytes for census in process.censuses]
    counts = [amount for _, amount in suspect.amounts]
    rises = [
        (after - before, items - fewer)
        for (before, after), (fewer, items) in zip(pairwise(live), pairwise(counts), strict=True)
        if items - fewer >= _TOO_MANY["kept-graph"]
    ]
    size, items = max(rises, default=(0, 1))
    if size < _LEAST_GRAPHS_IN_AN_EPOCH:
        return None
    held, reason = size / items * suspect.peak, "they are let go from time to time"
    cause = Cause("kept-graph", "bounded", process.where, reason, held, size / items, held, holder=suspect.holder)
    return locate(replace(cause, phase=suspect.phase), suspect.holder, code)


def locate(cause: Cause, holder: Holder, code: Code) -> Cause:
    cause.names = list(dict.fromkeys((holder.label, holder.path) if holder.kind != "thread" else (holder.label,)))
    if holder.line:
        cause.locations.append(code.location(*holder.line, "each one is stuck here"))
    if site := code.calling(_MADE_BY[cause.mechanism]) if cause.mechanism in _MADE_BY else None:
        cause.names.append(called_name(site))
        cause.locations.append(code.location(site.file, site.node.lineno, "made here"))
    elif not holder.line and (site := code.filling(holder)):
        cause.locations.append(code.location(site.file, site.node.lineno, "grows here"))
        if caller := code.caller(holder, site):
            place = code.location(caller.file, caller.node.lineno, "called here")
            cause.locations.insert(1 if is_user_file(site.file) else 0, place)
    is_generic = site is None or re.search(r"^step$|__\w+__|<", site.function)  # Pool.__call__, <lambda>
    if site and site.in_loop and holder.kind != "lru_cache" and not is_generic:
        cause.names.append(site.function)
    cause.names = list(dict.fromkeys(cause.names))
    return cause


def _mechanism(suspect: Suspect, process: Process) -> str:
    holder = suspect.holder
    if holder.kind in ("thread", "cycle"):
        return "abandoned-threads" if holder.kind == "thread" else "cycled-loader"
    for trait, mechanism in _BY_TRAIT.items():
        if trait in holder.traits:
            return mechanism
    if "file" in holder.traits and process.descriptors.shape == "rising":
        return "open-files"
    if "array" in holder.traits and suspect.peak * suspect.bytes_each >= 2 * holder.visible_bytes:
        return "pinned-views" if "opaque" not in holder.traits or "slice" in holder.traits else _plain(holder)
    return _plain(holder)


def _plain(holder: Holder) -> str:
    return "growing-cache" if holder.kind in ("mapping", "lru_cache") else "growing-collection"


def _is_borne_out(suspect: Suspect, mechanism: str, process: Process) -> bool:
    """Sizes from a sample can mislead, and a list that is full at every census may be emptied between them."""
    if mechanism in _OFF_THE_HEAP or "shared" in suspect.holder.traits:
        return (
            suspect.course != "stopped"
            or mechanism == "pinned-memory"
            or process.descriptors.middle_gain >= suspect.added / 4
        )
    if suspect.grown_bytes < LEAST_LEAK or process.lifetime is not None:
        return True
    if suspect.course == "stopped":
        return process.live.middle_gain >= suspect.grown_bytes / 5
    return process.live.gain >= suspect.grown_bytes / 8


def outlook(suspect: Suspect, process: Process, code: Code) -> tuple[Growth, str, float | None]:
    """The verdict on one holder, the reason, and the amount at which it stops."""
    holder, lifetime = suspect.holder, process.lifetime
    limits = _caps(suspect, process, code)
    if suspect.course == "stopped":
        at_cap = [(amount, reason) for amount, reason in limits if amount <= _AT_ITS_LIMIT * suspect.peak + 1]
        limits = at_cap or [(suspect.peak, "it has stopped growing")]
    elif suspect.limit is not None and not limits:
        limits.append((suspect.limit, "new keys are getting rarer, so it levels off"))
    if lifetime is not None:
        reason = "it is dropped when the workers are replaced, after each epoch"
        limits.append((suspect.peak + suspect.rate * (lifetime - process.log.steps), reason))
    batches_left = process.censuses[-1].batches_left
    in_first_epoch = suspect.course == "steady" and not _has_outlived_an_epoch(suspect, process)
    if batches_left is not None and in_first_epoch and (line := code.renewed_each_epoch(holder)):
        limit = suspect.peak + _latest_pace(suspect) * batches_left
        limits.append((limit, f"line {line} starts it afresh for each epoch"))
    if limits:
        amount, reason = min(limits, key=lambda limit: limit[0])
        return "bounded", reason, amount
    if suspect.course != "steady":
        return "undecided", "it grew unevenly, and may be slowing", None
    if site := code.emptying(holder):
        return "undecided", f"line {site.node.lineno} takes items out, but has not kept up in this run", None
    loader, start = process.loader, process.recording.start
    if (
        loader
        and loader.batches
        and start
        and start.limits
        and holder.kind == "mapping"
        and _is_in_dataset(holder, process)
    ):
        after_an_epoch = suspect.rate * loader.batches / process.copies
        if process.passes < 1 and after_an_epoch * suspect.bytes_each * process.copies > start.limits.usable_bytes:
            return "bounded", "at this rate it holds this much when the first epoch ends", after_an_epoch
    has_slots = suspect.in_bytes and holder.kind == "sequence"  # [None] * len(dataset)
    if (
        (has_slots or holder.kind in ("mapping", "lru_cache"))
        and not holder.float_keys
        and process.passes < _PASSES_TO_REPEAT
        and not _is_keyed_by_step(holder, process)
    ):
        return "undecided", "a cache stops once it has every key, and the data has not been seen twice yet", None
    if len(process.recording.epochs) < 2 and process.log.steps < _FEWEST_STEPS_WITHOUT_EPOCHS / process.copies:
        return "undecided", "the run was too short to tell", None
    awaits = process.validations < 2 if suspect.phase == "validation" else process.awaits_epochs
    if awaits and code.may_empty(holder):
        return "undecided", "it may be reset when an epoch ends, and too few have", None
    in_first_pass = len(process.recording.epochs) < 2 and (process.awaits_epochs or _is_in_dataset(holder, process))
    if in_first_pass and not holder.float_keys and holder.kind == "sequence" and code.fills_conditionally(holder):
        return "undecided", "it may be filled only in the first epoch, and the second has not ended", None
    if holder.float_keys:
        return "leak", "its keys hold a float that never comes up twice, so it never hits", None
    return "leak", "nothing limits it", None


def _has_outlived_an_epoch(suspect: Suspect, process: Process) -> bool:
    if suspect.phase == "validation":
        return process.validations >= 2
    return any(epoch.step < process.censuses[-1].step for epoch in process.recording.epochs)


def _latest_pace(suspect: Suspect) -> float:
    (start, before), (end, after) = suspect.amounts[-2:]
    return (after - before) / (end - start)


def _is_keyed_by_step(holder: Holder, process: Process) -> bool:
    """As `history[step] = ...` is."""
    is_count = holder.largest_index is not None and holder.largest_index <= process.log.steps + 1
    return is_count and holder.kind == "mapping" and not _is_in_dataset(holder, process)


def _is_in_dataset(holder: Holder, process: Process) -> bool:
    return process.where == "workers" or holder.path.startswith(("loader.", "iter(loader)")) or holder.in_dataset


def _caps(suspect: Suspect, process: Process, code: Code) -> list[tuple[float, str]]:
    holder, loader = suspect.holder, process.loader
    samples = loader.samples if loader else None
    if suspect.in_bytes:
        # A slot for each sample, filled on first use, unless the slots themselves keep growing.
        sizes = [each.heaviest_item_bytes for c in process.censuses if (each := c.holders.get(holder.path))]
        filled = [size for size in sizes if size > sizes[-1] / 20]
        if holder.items == samples and len(filled) > 1 and filled[-1] <= 1.5 * filled[0]:
            return [(holder.items * holder.heaviest_item_bytes, f"it stops when it holds all {samples:,} samples")]
        return []
    if holder.cap is not None:
        what = {"sequence": "the deque's cap of", "queue": "the queue's size of", "lru_cache": "its maxsize of"}
        if holder.kind == "cycle":
            return [(holder.cap, f"it stops at one whole epoch of {holder.cap:,} batches")]
        return [(holder.cap, f"it stops at {what[holder.kind]} {holder.cap:,}")]
    if cap := code.cap(holder, process.censuses[-1].numbers):
        return [(cap, f"your code caps it at {cap:,}")]
    if not samples or holder.largest_index is None or max(holder.largest_index + 1, holder.items) > samples:
        return []
    # Whole-number keys may be a sample's index or a running count. A count has no gaps, and outlasts a pass.
    in_dataset = _is_in_dataset(holder, process) or holder.kind == "lru_cache"
    is_index = in_dataset and (process.passes < _PASSES_TO_REPEAT or holder.largest_index > 1.1 * holder.items)
    if is_index or suspect.course in ("saturating", "stopped"):
        return [(samples, f"it stops when it holds all {samples:,} samples")]
    return []
