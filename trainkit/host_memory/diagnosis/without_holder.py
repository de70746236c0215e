"""Finds growth that no growing object explains, such as copied pages, native memory and heap fragmentation."""

import ast
import math
from dataclasses import replace

from trainkit.host_memory.diagnosis.code import Code, called_name
from trainkit.host_memory.diagnosis.growth import (
    ENOUGH_EPOCHS,
    LEAST_BOUNDED,
    LEAST_LEAK,
    LEAST_LEAK_PER_STEP,
    MANY_ITEMS,
    Cause,
    Growth,
    Process,
    Suspect,
    Trend,
    processes,
    trend,
)
from trainkit.host_memory.diagnosis.holders import locate, outlook
from trainkit.host_memory.records import HeapRecording, Holder, ProcessLog, TracedLine
from trainkit.units import MiB, format_bytes

_LEAST_COPIED = 10 * MiB  # any forked worker copies a few MiB of the interpreter
_LEAST_UNNAMED = 32 * MiB  # growth that stops below this, and has no holder, is warm-up
_LEAST_FRAGMENTED = 12 * MiB
_EXPLAINED_SHARE = 0.2
_GARBAGE_SHARE = 0.6  # of the growth, that a collection has to free
_FEWEST_STEPS_WITHOUT_EPOCHS = 200
_OWN_DESCRIPTORS = (
    "kept-worker-batches",
    "abandoned-threads",
    "abandoned-workers",
    "open-files",
    "cycled-loader",
    "pinned-memory",
)


def causes_beside(named: list[Cause], found: list[Suspect], process: Process, code: Code) -> list[Cause]:
    """`found` are the holders that grew in this process, and `named` are the causes among them."""
    mechanisms, unnamed = {cause.mechanism for cause in named}, _unexplained(process, found)
    causes = [unnamed, _copy_on_access(process, code), _gpu_cache(process)]
    if "pinned-memory" not in mechanisms:
        causes.append(_pinned_memory(process))
    if unnamed is None and not any(cause.growth == "leak" for cause in named):
        resident = _resident_only(process, found, code)
        causes.append(None if named and resident and resident.holder is None else resident)
    if mechanisms.isdisjoint(_OWN_DESCRIPTORS):
        causes.append(_descriptors(process))
    return [cause for cause in causes if cause]


def copyable(process: Process, code: Code) -> list[Holder]:
    """The large collections of Python objects that a forked worker starts with, the likeliest to be read first."""
    first = next((scan for scan in process.log.scans if scan.holders), None)
    if first is None or process.log.worker is None or not process.log.worker.loader.forks:
        return []
    large = [holder for holder in first.holders.values() if holder.object_bytes >= _LEAST_COPIED]
    large = [h for h in large if not any(other.path.startswith((h.path + "[", h.path + ".")) for other in large)]
    return sorted(large, key=lambda holder: (code.reading(holder) is None, -holder.object_bytes))


def _copy_on_access(process: Process, code: Code) -> Cause | None:
    """If a worker's private memory grows and its RSS does not, it is copying pages that it inherited."""
    measured = [(c.step, c.private_bytes, c.gauge.resident_bytes) for c in process.log.scans if c.private_bytes]
    if len(measured) < 2 or not (holders := copyable(process, code)):
        return None
    _, private_at_start, resident_at_start = measured[0]
    copied = [(step, private - private_at_start - max(0, rss - resident_at_start)) for step, private, rss in measured]
    most = max(size for _, size in copied)
    if most < _LEAST_COPIED:
        return None
    read = [holder for holder in holders if code.reading(holder)] or holders[:1]
    ceiling = max(most, sum(holder.object_bytes for holder in read))
    reason = "it stops when each worker has its own copy"
    if process.lifetime is not None:
        reason += ", and starts again with each epoch's new workers"
    steps = next(step for step, size in copied if size >= 0.9 * most)
    cause = Cause("copy-on-access", "bounded", "workers", reason, most, most / steps, ceiling, ceiling > 1.1 * most)
    cause.processes, cause.holder = process.copies, read[0]
    cause.names = list(dict.fromkeys(name for holder in read[:4] for name in (holder.label, holder.path)))
    sites = filter(None, map(code.reading, read[:4]))
    cause.locations = [code.location_of(site, "read here") for site in sites]
    return cause


def _unexplained(process: Process, found: list[Suspect]) -> Cause | None:
    """Find live memory that no holder explains. A traced run then tells a kernel cache from a native leak."""
    counted = [candidate for candidate in found if candidate.course != "sawtooth"]
    gauges = process.log.gauges
    if gauges[-1].heap_bytes is None:  # only RSS is known, and the allocator may keep what a holder has freed
        counted += [each.without_falls() for each in found if each.course == "sawtooth"]
    rest = trend(
        ((gauge.step, gauge.live_bytes - sum(each.bytes_at(gauge.step) for each in counted)) for gauge in gauges),
        LEAST_LEAK / 2,
        process.warm_up,
    )
    steps = process.log.steps - process.warm_up
    if rest.shape == "levelled":
        is_new = rest.gain >= _LEAST_UNNAMED and sum(each.grown_bytes for each in found) < _EXPLAINED_SHARE * rest.gain
    else:
        least = LEAST_LEAK if rest.shape == "rising" and gauges[-1].heap_bytes is not None else 2 * LEAST_BOUNDED
        is_large = rest.rate * steps * process.copies >= least and rest.rate >= LEAST_LEAK_PER_STEP
        is_new = rest.shape != "flat" and is_large and rest.rise >= (1 - _EXPLAINED_SHARE) * process.live.rise
    if not is_new:
        return None
    cause = _from_trend("unnamed-growth", rest, process)
    if cause.ceiling_bytes is not None and cause.ceiling_bytes * process.copies < 2 * LEAST_BOUNDED:
        return None
    collected = process.recording.end.collected_bytes if process.recording.end else 0
    if process.where == "main" and collected >= _GARBAGE_SHARE * (cause.held_bytes or 0):
        reason = "the garbage collector frees it, but only in a full collection, which is rare"
        return Cause("garbage-cycles", "bounded", "main", reason, collected, rest.rate)
    cause.needs_tracing = True
    return cause


def _resident_only(process: Process, found: list[Suspect], code: Code) -> Cause | None:
    """Resident memory that grows while live memory does not."""
    gauges = [gauge for gauge in process.log.gauges if gauge.heap_total_bytes is not None]
    if not gauges:
        return None
    resident = trend(((gauge.step, gauge.resident_bytes) for gauge in gauges), _LEAST_FRAGMENTED, process.warm_up)
    if resident.shape == "flat" or process.live.gain >= resident.gain / 3:
        return None
    heap = trend(((gauge.step, gauge.heap_total_bytes) for gauge in gauges), _LEAST_FRAGMENTED, process.warm_up)
    if heap.gain < resident.gain / 3:
        return _outside_malloc(process, resident, found, code)
    if resident.shape == "levelled":
        return None
    # A small block that stays allocated can prevent the reuse of the free space next to it.
    small = [
        each
        for each in found
        if each.course in ("steady", "saturating")
        and each.holder.traits & {"array", "opaque"}
        and each.additions >= MANY_ITEMS
    ]
    cause = _from_trend("heap-fragmentation", resident, process)
    if small:
        kept = max(small, key=lambda candidate: candidate.additions)
        cause.holder = kept.holder
        growth, reason, limit = outlook(kept, process, code)
        if growth != "leak":
            cause.growth, cause.reason = growth, reason
        if limit is not None and cause.held_bytes:
            cause.ceiling_bytes, cause.projected = cause.held_bytes * limit / kept.peak, limit > kept.peak
        return locate(cause, kept.holder, code)
    if resident.shape != "rising" or resident.rise < max(2 * _LEAST_UNNAMED, resident.fall) or process.lifetime:
        return None
    cause.growth, cause.reason = "undecided", "no stored object seems to cause it, so it may stop"
    return cause


def _outside_malloc(process: Process, resident: Trend, found: list[Suspect], code: Code) -> Cause | None:
    """Pages of an array that are written for the first time, or memory mapped directly."""
    holders = process.scans[-1].holders.values() if process.scans else ()
    arrays = [holder for holder in holders if holder.bytes >= 0.8 * resident.gain and "array" in holder.traits]
    if not arrays:
        if resident.shape != "rising" or resident.rise < _LEAST_UNNAMED:
            return None
        owner = next(
            (each.holder for each in found if each.course == "steady" and "opaque" in each.holder.traits), None
        )
        cause = _from_trend("growing-collection" if owner else "native-leak", resident, process)
        cause.holder, cause.needs_tracing = owner, owner is None
        return locate(cause, owner, code) if owner else cause
    holder = max(arrays, key=lambda holder: (code.writes_into(holder), holder.bytes))
    cause = _from_trend("filling-buffer", resident, process)
    cause.growth, cause.reason, cause.holder = "bounded", "it stops when every page has been written", holder
    if resident.shape != "levelled":
        cause.ceiling_bytes, cause.projected = max(holder.bytes, cause.held_bytes or 0), True
    return locate(cause, holder, code)


def _descriptors(process: Process) -> Cause | None:
    counts = process.descriptors
    if counts.shape != "rising" or process.lifetime is not None:
        return None
    growth, reason = _steady_outlook(process)
    cause = Cause("open-files", growth, process.where, reason, processes=process.copies)
    cause.evidence = f"The job opens {counts.rate:.2g} files per step, and does not close them."
    return cause


def _pinned_memory(process: Process) -> Cause | None:
    """PyTorch keeps each pinned block for reuse, so new sizes add up even if no tensor is kept."""
    pinned = trend(((g.step, g.pinned_bytes) for g in process.log.gauges), 2 * _LEAST_UNNAMED, process.warm_up)
    return _from_trend("pinned-memory", pinned, process) if pinned.shape not in ("flat", "levelled") else None


def _gpu_cache(process: Process) -> Cause | None:
    gauges = process.log.gauges
    reserved = trend(((g.step, g.cuda_reserved_bytes) for g in gauges), 2 * _LEAST_UNNAMED, process.warm_up)
    allocated = trend(((g.step, g.cuda_allocated_bytes) for g in gauges), LEAST_LEAK, process.warm_up)
    if reserved.shape == "flat" or allocated.gain >= reserved.gain / 4 or allocated.fall >= reserved.gain / 2:
        return None
    reason = "PyTorch releases its cached blocks before it raises an out-of-memory error"
    cause = Cause("gpu-cache-growth", "bounded", "main", reason, gauges[-1].cuda_reserved_bytes, reserved.rate)
    cause.evidence = f"Between steps, tensors hold {format_bytes(gauges[-1].cuda_allocated_bytes)} of it."
    return cause


def _from_trend(mechanism: str, curve: Trend, process: Process) -> Cause:
    steps = process.log.steps - process.warm_up
    held = curve.gain if curve.shape == "levelled" else max(curve.gain, curve.rate * steps)
    cause = Cause(mechanism, "undecided", process.where, "", held, curve.rate, processes=process.copies)
    if process.lifetime is not None:
        cause.growth, cause.reason = "bounded", "it is freed after each epoch, when the workers are replaced"
        cause.ceiling_bytes = held + curve.rate * (process.lifetime - process.log.steps)
        cause.projected = process.lifetime > process.log.steps
    elif curve.shape == "levelled":
        cause.growth, cause.reason, cause.ceiling_bytes = "bounded", "it has stopped growing", held
    elif curve.shape == "rising":
        cause.growth, cause.reason = _steady_outlook(process)
    else:
        cause.reason = "it is slowing down" if curve.shape == "slowing" else "it began late in the run"
    return cause


def _steady_outlook(process: Process) -> tuple[Growth, str]:
    if process.recording.awaits_epochs:
        return "undecided", "a cache that fills in the first epoch looks the same, and the second has not ended"
    if len(process.recording.epochs) < 2 and process.job_steps < _FEWEST_STEPS_WITHOUT_EPOCHS:
        return "undecided", "the run was too short to tell"
    return "leak", "it is not slowing down"


def _abandoned_children(gain: float, rate: float, count: int, code: Code) -> Cause:
    cause = Cause("abandoned-workers", "leak", "workers", "nothing ends these processes", gain, rate)
    cause.evidence = f"There were {count} child processes by the end."
    if site := code.calling(r"Process|Pool|ProcessPoolExecutor|Popen"):
        targets = [ast.unparse(keyword.value) for keyword in site.node.keywords if keyword.arg == "target"]
        cause.names = [*targets, site.function] if targets else [site.function, called_name(site)]
        cause.locations = [code.location_of(site, "started here")]
    return cause


def with_process_tree(causes: list[Cause], recording: HeapRecording) -> list[Cause]:
    """Add the causes that show only in the whole process tree: other child processes, and shared memory."""
    main = Process(recording.main, recording)
    trees = [(scan.step, scan.tree) for scan in main.scans if scan.tree]
    if any(cause.mechanism in _OWN_DESCRIPTORS and cause.holder for cause in causes) or recording.awaits_epochs:
        return causes
    total = trend(((step, tree.total_bytes) for step, tree in trees), _LEAST_UNNAMED)
    children = trend(((step, len(tree.processes)) for step, tree in trees), 2)
    if children.shape == "rising":
        cause = _abandoned_children(total.gain, total.rate, len(trees[-1][1].processes) - 1, Code(recording.sources))
        return [cause, *(other for other in causes if other.mechanism != "open-files")]
    if causes or total.shape != "rising" or trees[-1][1].method != "pss":
        return causes
    shared = trend(((step, tree.shared_bytes) for step, tree in trees), _LEAST_UNNAMED)
    if shared.shape == "rising":
        # The system counts CUDA's pinned memory as shared memory, but it has no file descriptor.
        is_pinned = main.descriptors.shape != "rising" and not any(each.workers for each in recording.loaders)
        mechanism = "pinned-memory" if is_pinned else "kept-worker-batches"
        return [Cause(mechanism, "leak", "main", "it is not slowing down", shared.gain, shared.rate)]
    others = trend(((step, sum(p.own_bytes or 0 for p in tree.processes[1:])) for step, tree in trees), _LEAST_UNNAMED)
    if others.shape == "rising" and len(recording.epochs) >= ENOUGH_EPOCHS:
        # Nothing grew inside the DataLoader's workers, so only growth in other children is surely a leak.
        growth: Growth = "undecided" if recording.workers else "leak"
        reason = "it is in child processes, where trainkit found no object that holds it"
        return [Cause("unnamed-growth", growth, "workers", reason, others.gain, others.rate)]
    return causes


# oneDNN's own cache of compiled kernels, the cache of its descriptors that PyTorch keeps, and that of cuDNN's plans.
NO_KERNEL_CACHE = {
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0",
    "LRU_CACHE_CAPACITY": "1",
    "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT": "-1",
}
_VARIED_SHAPES = 3  # in the traced steps
_SKIPPED_STEPS = 12  # those that were traced
_LEAST_KERNEL_CACHE = 16 * MiB  # any model with a few input shapes has a smaller one


def explain(cause: Cause, process: Process, second: HeapRecording | None) -> Cause | None:
    """Find the cause of growth that has no holder. Return None if it is only a small kernel cache.

    `second` is the traced run, in which the kernel caches are off.
    """
    alike = (p for p in processes(second or HeapRecording()) if (p.where, p.loader) == (process.where, process.loader))
    again = next(alike, None)
    if second is None and process.log.lines:
        return _from_real_job(cause, process)
    if second is None or again is None or again.log.steps < 2 * _SKIPPED_STEPS:
        if cause.growth != "leak" or cause.mechanism == "native-leak":
            return cause
        return replace(cause, growth="undecided", reason="it may be a cache of compiled kernels, which has a limit")
    code = Code(second.sources)
    if cause.mechanism == "native-leak":  # mapped directly, so the heap shows nothing
        return _with_lines(cause, {line: line.touched_bytes_per_step for line in again.log.lines}, code)
    steps = min(again.log.steps, process.log.steps)
    before, after = _gain(process.log, steps), _gain(again.log, steps)
    if before >= MiB / 2 and after < before / 3:
        return _kernel_cache(cause, again.log, code, before, after)
    if cause.growth == "undecided":
        return cause
    return _with_lines(cause, {line: line.kept_bytes_per_step for line in again.log.lines}, code)


def _from_real_job(cause: Cause, process: Process) -> Cause:
    """Use the steps that were traced in a real job. A kernel cache grows only if tensor shapes vary."""
    lines = process.log.lines
    if any(line.shapes >= _VARIED_SHAPES for line in lines) and cause.growth == "leak":
        reason = "it may be a cache of compiled kernels, which has a limit. Add `--prove` to find out"
        cause = replace(cause, growth="undecided", reason=reason)
    return _with_lines(cause, {line: line.kept_bytes_per_step for line in lines}, Code(process.recording.sources))


def _with_lines(cause: Cause, sizes: dict[TracedLine, float], code: Code) -> Cause:
    """Add the lines that allocate about as much as the process gains in each step."""
    rate = cause.bytes_per_step or 1
    lines = [line for line, size in sizes.items() if rate / 3 <= size <= rate * 3]
    lines = sorted(lines, key=lambda line: abs(math.log(sizes[line] / rate)))[:2]
    names = (name for line in lines for name in (line.function, *code.names_on(line.file, line.line)))
    return replace(
        cause,
        mechanism="native-leak" if lines and cause.growth == "leak" else cause.mechanism,
        names=list(dict.fromkeys(names)),
        locations=[code.location(at.file, at.line, f"keeps {format_bytes(sizes[at])} per step") for at in lines],
    )


def _gain(log: ProcessLog, steps: int) -> float:
    return trend(((g.step, g.live_bytes) for g in log.gauges if g.step <= steps), 1, _SKIPPED_STEPS).gain


def _kernel_cache(cause: Cause, traced: ProcessLog, code: Code, before: float, after: float) -> Cause | None:
    if (cause.held_bytes or 0) < _LEAST_KERNEL_CACHE:
        return None
    on_gpu = traced.gauges[-1].cuda_reserved_bytes
    names = ["TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT" if on_gpu else "ONEDNN_PRIMITIVE_CACHE_CAPACITY"]
    cause = replace(cause, mechanism="kernel-cache", growth="bounded", names=names)
    if cause.ceiling_bytes is None:
        cause.reason = f"it stops when the cache is full, at {'10,000 plans' if on_gpu else '1,024 kernels'} by default"
    cause.evidence = (
        f"With the cache off, the same steps added {format_bytes(max(0, after))} instead of {format_bytes(before)}."
    )
    if line := next((line for line in traced.lines if line.shapes >= _VARIED_SHAPES), None):
        cause.locations = [code.location(line.file, line.line, f"{line.shapes} different shapes in 8 steps")]
        cause.names += code.names_on(line.file, line.line)[:1]
    return cause
