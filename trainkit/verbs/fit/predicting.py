"""The job that traces: once as asked, then at other batch sizes and with each remedy."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from trainkit.job.weightless import build
from trainkit.observers import inside
from trainkit.observers.tracing.pretend import HOST, META, cuda_means, replaced
from trainkit.observers.tracing.records import Allocation, Kind, Phase, Stage, Trace
from trainkit.observers.tracing.tracer import Tracer
from trainkit.observers.tracing.values import NeedsValues, worth_keeping
from trainkit.verbs.fit.batches import map_tensors, resized
from trainkit.verbs.fit.exploring import explore
from trainkit.verbs.fit.records import Obstacle, Settings
from trainkit.verbs.fit.training import batch_of, dtype_for, loss_of, model_of, train
from trainkit.verbs.fit.whereabouts import innermost_site

_WORTH_SHOWING_EARLY = 1.0  # seconds a trace, of which the search takes several


def predict(shipped: dict[str, Any], settings: Settings, real_values: bool, exploring: bool) -> None:
    """Emits "trace" and then what `explore` finds, or else "obstacle"."""
    job = TracedJob(shipped, real_values)
    inside.emit("weights", job.weight_bytes)
    started = time.monotonic()
    try:
        trace = job.trace(settings)
    except NeedsValues as need:
        inside.emit("obstacle", Obstacle(need.reader, need.frames, job.bytes_held))
        return
    inside.emit("trace", trace)
    if exploring:
        if time.monotonic() - started > _WORTH_SHOWING_EARLY:
            inside.emit("slow")
        for kind, found in explore(trace, settings, job.retrace):
            inside.emit(kind, found)


def run_on_host(shipped: dict[str, Any], settings: Settings) -> None:
    """Forward and backward on real CPU tensors, to tell the step's own errors from the tracing's."""
    model = model_of(shipped, lambda make: build(make, weightless=False))
    with cuda_means(HOST):
        for _ in range(settings.steps):
            loss_of(model, batch_of(shipped), shipped.get("step")).backward()


class TracedJob:
    """The user's model and batches, made once, so that every trace sees the same ones."""

    def __init__(self, shipped: dict[str, Any], real_values: bool = False) -> None:
        self._shipped, self._real_values = shipped, real_values
        self._model = model_of(shipped, lambda make: build(make, weightless=not real_values))
        self.weight_bytes = sum(p.nbytes for p in self._model.parameters() if not nn.parameter.is_lazy(p))
        self._batches: list[Any] = []
        self.bytes_held = 0

    def trace(self, settings: Settings) -> Trace:
        books = _TracedBooks(self._real_values)

        def batch(number: int) -> Any:
            if number == len(self._batches):
                fresh = batch_of(self._shipped)
                with _disable_current_modes():
                    self._batches.append(map_tensors(fresh, books.outline))
                if settings.batch_size is None:
                    return fresh
            if settings.batch_size is None:
                return self._batches[number]
            with _disable_current_modes():
                return resized(self._batches[number], settings.batch_size, settings.batch_dim, books.keeps)

        with (
            replaced(inside.link, device="cuda"),
            books.tracer.tracing(),
            books.holding(self._model, settings.weights),
        ):
            try:
                train(self._model, batch, self._shipped.get("step"), settings, books)
            except NeedsValues:
                self.bytes_held = books.tracer.memory.bytes_held
                raise
            return replace(books.trace, events=list(books.trace.events))

    def retrace(self, settings: Settings) -> Trace | str:
        """Another trace, or why there is none. The code ran as given, so a failure now is not the user's bug."""
        try:
            return self.trace(settings)
        except NeedsValues as need:
            return f"it reached {need.reader}"
        except Exception as error:
            return f"it raised {type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"


class _TracedBooks:
    def __init__(self, real_values: bool) -> None:
        self.tracer = Tracer(self._describe, real_values)
        self.trace = self.tracer.memory.trace
        self.trace.phases.append(Phase(0, 0, "set-up"))
        self._module: str | None = None

    def keeps(self, tensor: Tensor) -> bool:
        return self.tracer.values.everything or worth_keeping(tensor)

    def outline(self, tensor: Tensor) -> Tensor:
        """What later traces need of a batch's tensor. It holds no device memory."""
        if tensor.is_meta and self.tracer.values.known(tensor):
            return self.tracer.values.read(tensor).clone().requires_grad_(tensor.requires_grad)
        if tensor.is_meta or not self.keeps(tensor):
            return torch.empty_like(tensor, device=META, requires_grad=tensor.requires_grad)
        return tensor

    def upload(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if self.tracer.memory.holding(tensor):
            return tensor.to(dtype)
        return self._copy(tensor, dtype, with_values=True).requires_grad_(tensor.requires_grad)

    def begin(self, step: int, stage: Stage) -> None:
        self.tracer.memory.withdraw_offer()
        self.trace.phases.append(Phase(len(self.trace.events), step, stage))
        self.tracer.updating = stage == "optimizer"

    def running(self, module: str | None) -> None:
        self._module = module

    def label(self, tensors: Iterable[tuple[Tensor, str | None]], kind: Kind) -> None:
        for tensor, module in tensors:
            holding = None if tensor.is_sparse else self.tracer.memory.holding(tensor)
            if holding and holding.allocation is not None:
                self.trace.allocations[holding.allocation] = Allocation(holding.size, module, None, kind)

    @contextmanager
    def holding(self, model: nn.Module, weights: str | None) -> Iterator[None]:
        """Have the model on the device for a while, moved in the order of `model.cuda()`."""
        originals = [(table, dict(table.items())) for table in _tables(model)]
        moved: dict[int, Tensor] = {}
        for table, before in originals:
            for name, tensor in before.items():
                if tensor is not None:
                    if id(tensor) not in moved:
                        moved[id(tensor)] = self._moved(tensor, weights)
                    table[name] = moved[id(tensor)]
        moved.clear()
        try:
            yield
        finally:
            for table, before in originals:
                for name, tensor in before.items():
                    table[name] = tensor

    def _moved(self, tensor: Any, weights: str | None) -> Tensor:
        dtype = dtype_for(tensor, weights)
        if nn.parameter.is_lazy(tensor):
            lazy: Any = type(tensor)
            return lazy(requires_grad=tensor.requires_grad, device=META, dtype=dtype)
        is_weight = isinstance(tensor, nn.Parameter)
        copy = self._copy(tensor, dtype, with_values=self.tracer.values.everything or not is_weight)
        return nn.Parameter(copy, tensor.requires_grad) if is_weight else copy

    def _copy(self, tensor: Tensor, dtype: torch.dtype, with_values: bool) -> Tensor:
        with _disable_current_modes():
            copy = torch.empty_like(tensor, dtype=dtype, device=META)
            self.tracer.memory.hold(copy)
            if with_values and not tensor.is_meta:
                self.tracer.values.write(copy, tensor.detach())
        return copy

    def _describe(self, size: int) -> Allocation:
        if self.tracer.updating:
            return Allocation(size)
        return Allocation(size, self._module, innermost_site(sys._getframe(2)))


def _tables(module: nn.Module) -> Iterator[dict[str, Any]]:
    for child in module.children():
        yield from _tables(child)
    yield module._parameters
    yield module._buffers
