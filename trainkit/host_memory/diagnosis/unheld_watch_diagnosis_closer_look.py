"""Reads the second pass, which runs with the kernel caches off and a few steps traced line by line."""

import math
from dataclasses import replace

from trainkit.host_memory.diagnosis.code import Code
from trainkit.host_memory.diagnosis.process import Process, processes
from trainkit.host_memory.diagnosis.process_watch_diagnosis_cause import Cause
from trainkit.host_memory.diagnosis.process_watch_diagnosis_trend import trend
from trainkit.host_memory.records import HeapRecording, ProcessLog, TracedLine
from trainkit.units import MiB, format_bytes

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
    """What unnamed growth turns out to be. None if it is only a small kernel cache warming up."""
    alike = (p for p in processes(second or HeapRecording()) if (p.where, p.loader) == (process.where, process.loader))
    again = next(alike, None)
    if second is None and process.log.lines:
        return _traced_in_passing(cause, process)
    if second is None or again is None or again.log.steps < 2 * _SKIPPED_STEPS:
        if cause.growth != "leak" or cause.mechanism == "native-leak":
            return cause
        return replace(cause, growth="undecided", reason="a kernel cache, which has a limit, has not been ruled out")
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


def _traced_in_passing(cause: Cause, process: Process) -> Cause:
    """A kernel cache grows only while new shapes come, and a real job shows that without a second run."""
    lines = process.log.lines
    if any(line.shapes >= _VARIED_SHAPES for line in lines) and cause.growth == "leak":
        reason = "shapes vary, so it may be a kernel cache, which has a limit. `--prove` tells"
        cause = replace(cause, growth="undecided", reason=reason)
    return _with_lines(cause, {line: line.kept_bytes_per_step for line in lines}, Code(process.recording.sources))


def _with_lines(cause: Cause, sizes: dict[TracedLine, float], code: Code) -> Cause:
    """Blames the lines that leave behind about what the process gains in a step."""
    rate = cause.bytes_per_step or 1
    lines = [line for line, size in sizes.items() if rate / 3 <= size <= rate * 3]
    lines = sorted(lines, key=lambda line: abs(math.log(sizes[line] / rate)))[:2]
    names = (name for line in lines for name in (line.function, *code.names_on(line.file, line.line)))
    return replace(
        cause,
        mechanism="native-leak" if lines and cause.growth == "leak" else cause.mechanism,
        names=list(dict.fromkeys(names)),
        locations=[code.location(at.file, at.line, f"leaves {format_bytes(sizes[at])} a step") for at in lines],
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
