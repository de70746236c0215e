"""Measures what checkpointing saves in memory and costs in time."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from trainkit.exhibits import Curves, Line, Table
from trainkit.inject import inside
from trainkit.launching import unfinished
from trainkit.report import Report
from trainkit.run.handle import Run
from trainkit.run.records import Job
from trainkit.run.session import Session
from trainkit.units import format_bytes, format_seconds

_TIMED_STEPS = 5


def compare_costs(variants: Mapping[str, Callable[[], Any]], make_batch: Callable[[], Any]) -> Run:
    """One training step of each model, which takes one tensor. The report's facts hold the figures by label."""
    return Run(_drive, verb="launch", ship={"variants": dict(variants), "make_batch": make_batch})


def _drive(session: Session) -> Report:
    record = session.run(Job(fn=_measure_all, process_group=False, timeout=600), shown=False)
    if not record.succeeded:
        return unfinished(
            session, record, "launch", "Stopped." if session.stopping.is_set() else "Nothing was measured."
        )
    costs = record.ranks[0].result
    lines = []
    for label, cost in costs.items():
        curve = cost.pop("curve")
        lines.append(Line(label, [100 * index / (len(curve) - 1) for index in range(len(curve))], curve))
    rows = [
        [
            label,
            format_bytes(cost["held_bytes"]),
            format_bytes(cost["peak_bytes"]),
            f"{cost['flops'] / 1e9:.2f} GFLOP",
            format_seconds(cost["seconds"]),
        ]
        for label, cost in costs.items()
    ]
    exhibits: list[Any] = [
        Curves("Memory used by activations during one step", lines, "measured", x_label="% of the step's operations"),
        Table(
            "Memory and time",
            ["Model", "In use after forward", "Peak", "Computation", "Fastest step"],
            rows,
            "measured",
        ),
    ]
    summary = f"One step of each model on {'CPU' if record.device == 'cpu' else 'CUDA'}."
    return Report("launch", "healthy", summary, facts=costs, exhibits=exhibits)


def _measure_all(shipped: dict[str, Any]) -> dict[str, dict[str, Any]]:
    import torch

    torch.set_num_threads(1)  # threads that wait for each other make the times erratic on a shared machine
    batch = shipped["make_batch"]().to(inside.device())
    return {label: _measure(make().to(batch.device), batch) for label, make in shipped["variants"].items()}


def _measure(model: Any, batch: Any) -> dict[str, Any]:
    from torch.utils.flop_counter import FlopCounterMode

    from trainkit.inject.tensors import NewStorages

    # Processor time leaves out the waits that other programs cause. A GPU's work shows only on the wall clock.
    clock = time.perf_counter if batch.is_cuda else time.process_time
    times = []
    for _ in range(_TIMED_STEPS):
        start = clock()
        loss = model(batch).mean()
        loss.backward()
        loss.item()  # waits for a GPU
        times.append(clock() - start)
    with FlopCounterMode(display=False) as counter:
        model(batch).mean().backward()
    # The gradients exist by now, so only activations and temporaries are counted.
    curve: list[int] = []
    with NewStorages(after_each=lambda: curve.append(created.live_bytes())) as created:
        loss = model(batch).mean()
        held = created.live_bytes()
        loss.backward()
    cost = {"held_bytes": held, "peak_bytes": max(curve), "flops": counter.get_total_flops(), "seconds": min(times)}
    return cost | {"curve": curve}
