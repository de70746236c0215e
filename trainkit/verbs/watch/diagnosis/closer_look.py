"""Reads the second pass, which runs with oneDNN's kernel cache off and a few steps traced line by line."""

from dataclasses import replace
from math import log

from trainkit.observers.heap.records import Life, Recording, TracedLine
from trainkit.units import MiB, format_bytes
from trainkit.verbs.watch.diagnosis.cause import Cause
from trainkit.verbs.watch.diagnosis.code import Code
from trainkit.verbs.watch.diagnosis.process import Process, processes
from trainkit.verbs.watch.diagnosis.trend import trend

# oneDNN's own cache of compiled kernels, and the cache of its descriptors that PyTorch keeps.
NO_KERNEL_CACHE = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0", "LRU_CACHE_CAPACITY": "1"}
_SKIPPED_STEPS = 12  # those that were traced
_LEAST_KERNEL_CACHE = 16 * MiB  # any model with a few input shapes has a smaller one


def explain(cause: Cause, process: Process, second: Recording | None) -> Cause | None:
    """What unnamed growth turns out to be. None if it is only a small kernel cache warming up."""
    alike = (p for p in processes(second or Recording()) if (p.where, p.loader) == (process.where, process.loader))
    again = next(alike, None)
    if second is None or again is None or again.life.steps < 2 * _SKIPPED_STEPS:
        if cause.growth != "leak" or cause.mechanism == "native-leak":
            return cause
        return replace(cause, growth="undecided", reason="a kernel cache, which has a limit, has not been ruled out")
    code = Code(second.sources)
    if cause.mechanism == "native-leak":  # mapped directly, so the heap shows nothing
        return _with_lines(cause, {line: line.touched_bytes_per_step for line in again.life.lines}, code)
    steps = min(again.life.steps, process.life.steps)
    before, after = _gain(process.life, steps), _gain(again.life, steps)
    if before >= MiB / 2 and after < before / 3:
        return _kernel_cache(cause, again.life, code, before, after)
    if cause.growth == "undecided":
        return cause
    return _with_lines(cause, {line: line.kept_bytes_per_step for line in again.life.lines}, code)


def _with_lines(cause: Cause, sizes: dict[TracedLine, float], code: Code) -> Cause:
    """Blames the lines that leave behind about what the process gains in a step."""
    rate = cause.bytes_per_step or 1
    lines = [line for line, size in sizes.items() if rate / 3 <= size <= rate * 3]
    lines = sorted(lines, key=lambda line: abs(log(sizes[line] / rate)))[:2]
    names = (name for line in lines for name in (line.function, *code.names_on(line.file, line.line)))
    return replace(
        cause,
        mechanism="native-leak" if lines and cause.growth == "leak" else cause.mechanism,
        names=list(dict.fromkeys(names)),
        locations=[code.location(at.file, at.line, f"leaves {format_bytes(sizes[at])} a step") for at in lines],
    )


def _gain(life: Life, steps: int) -> float:
    return trend(((g.step, g.live_bytes) for g in life.gauges if g.step <= steps), 1, _SKIPPED_STEPS).gain


def _kernel_cache(cause: Cause, traced: Life, code: Code, before: float, after: float) -> Cause | None:
    if (cause.held_bytes or 0) < _LEAST_KERNEL_CACHE:
        return None
    cause = replace(cause, mechanism="kernel-cache", growth="bounded", names=["ONEDNN_PRIMITIVE_CACHE_CAPACITY"])
    if cause.ceiling_bytes is None:
        cause.reason = "it stops when the cache is full, at 1,024 kernels by default"
    cause.evidence = (
        f"With the cache off, the same steps added {format_bytes(max(0, after))} instead of {format_bytes(before)}."
    )
    if line := next((line for line in traced.lines if line.shapes >= 3), None):
        cause.locations = [code.location(line.file, line.line, f"{line.shapes} different shapes in 8 steps")]
        cause.names += code.names_on(line.file, line.line)[:1]
    return cause
