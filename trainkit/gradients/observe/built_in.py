"""Observes the built-in script. Every trial gets the same model and data, and each rank gets its own data.

A model that is too large to run is observed on one rank, under the tracer.
"""

import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from zlib import crc32

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parallel.distributed import DistributedDataParallel, _find_tensors
from torch.utils.data import DataLoader, IterableDataset

from trainkit.gradients.observe.collectives import SideGroup
from trainkit.gradients.observe.passes import RoundRecorder
from trainkit.gradients.observe.sketches import sketch
from trainkit.gradients.observe.wrappers import Models
from trainkit.gradients.records import ModelSize, Plan, Round, Step
from trainkit.inject import journal
from trainkit.inject.clock import Clock, Listener
from trainkit.inject.inside import scratch_dir
from trainkit.inject.loop import training
from trainkit.inject.loop.training import Batches, Training, own_copy
from trainkit.inject.patches import Patcher
from trainkit.inject.seeds import seed_everything
from trainkit.inject.tensors import bytes_held_by, map_tensors, tensors_in
from trainkit.inject.tracing.records import Allocation
from trainkit.units import MiB

_SURELY_FITS = 128 * MiB


class BuiltInScript:
    def __init__(self, patcher: Patcher, plan: Plan, side_group: SideGroup, stop_recording: Callable[[], None]) -> None:
        self._plan, self._side_group, self._stop_recording = plan, side_group, stop_recording
        self._has_buffers = self._takes_turns = False
        self._served = self._model_bytes = 0
        patcher.wrap(training, "bare_model", self._build)
        patcher.wrap(Batches, "open", self._open)
        patcher.wrap(Batches, "next_for_this_rank", self._next_batch)
        patcher.wrap(Training, "run", self._run)

    def _build(self, build: Callable[[Any], nn.Module], given: Any) -> nn.Module:
        seed_everything("model")
        try:
            with register_module_parameter_registration_hook(self._count):
                model = build(given)
        except RuntimeError as error:
            if self._plan.guards_size and "allocate memory" in str(error):
                journal.wait_to_be_ended("too_big", "perhaps")
            raise
        if any(parameter.is_meta for parameter in model.parameters()):
            journal.wait_to_be_ended("too_big", "meta")
        self._has_buffers = any(True for _ in model.buffers())
        return model

    def _count(self, _: nn.Module, __: str, parameter: nn.Parameter) -> None:
        """Gives up on a large model before most of its weights are initialised."""
        self._model_bytes += 0 if nn.parameter.is_lazy(parameter) else parameter.numel() * parameter.element_size()
        if self._plan.guards_size and self._model_bytes > _SURELY_FITS:
            journal.wait_to_be_ended("too_big", "perhaps")

    def _run(self, run: Callable[[Training], None], loop: Training) -> None:
        run(loop)
        self._side_group.barrier("has finished its last step")
        if not (self._plan.is_reference or self._plan.is_detailed or self._plan.changes.accumulate):
            self._stop_recording()  # after the compared steps, so that measuring cannot change a verdict
            with suppress(Exception):
                batch = loop.on_device(loop.batches.next_for_this_rank())
                journal.tell("activation_bytes", bytes_held_by(lambda: loop.loss(batch)))

    def _open(self, open_stream: Callable[..., None], batches: Batches, source: Any) -> None:
        """A rank whose loader ends first leaves the others waiting, though the checked steps may never get there."""
        seed_everything("loader")
        is_sized = isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset)
        if is_sized and hasattr(source.sampler, "__len__"):
            self._side_group.barrier(f"has a loader of {len(source):,} batches")
        open_stream(batches, source)

    def _next_batch(self, _: Any, batches: Batches) -> Any:
        rank, ranks = self._side_group.rank, self._side_group.ranks
        seed_everything("batch", rank, self._served)
        batch = self._draw(batches)
        if not self._served:
            # If every rank holds a copy of the same stream, it is shared out as a DistributedSampler would do.
            self._takes_turns = self._is_same_on_all_ranks(batch)
        if self._takes_turns:
            batch = [batch, *(self._draw(batches) for _ in range(ranks - 1))][rank]
        if self._takes_turns and self._is_same_on_all_ranks(batch):
            journal.note("Every rank was given the same batch, so each rank's loss was scaled differently.")
            if self._has_buffers:
                batch = map_tensors(batch, lambda tensor: _shrunk(tensor, 1 + rank / (ranks - 1)))
        batch = self._as_first_served(batch)
        seed_everything("step", rank, self._served)
        self._served += 1
        journal.tell("loaded", True)
        return map_tensors(batch, lambda tensor: tensor.clone() if tensor.is_cuda else tensor)

    def _draw(self, batches: Batches) -> Any:
        had_run_out, batch = batches.has_run_out, batches.draw()
        if isinstance(batches.source, DataLoader) and not had_run_out:
            self._side_group.barrier("has run out of batches" if batches.has_run_out else "has another batch")
        return batch

    def _is_same_on_all_ranks(self, batch: Any) -> bool:
        (digests,) = self._side_group.barrier("loads its next batch", crc32(_fingerprint(batch)))
        return len(set(digests)) == 1

    def _as_first_served(self, batch: Any) -> Any:
        """Seeds do not reach every generator, so a batch that comes out differently gets the first trial's tensors."""
        path = scratch_dir() / f"batch-{self._side_group.rank}-{self._served}.pickle"
        tensors = tensors_in(batch)
        if not path.exists():
            partial = path.with_suffix(".partial")
            with partial.open("wb") as file:
                pickle.dump(_fingerprint(tensors), file)
                pickle.dump(own_copy(tensors, torch.device("cpu")), file)
            partial.replace(path)
            return batch
        with path.open("rb") as file:
            if pickle.load(file) == _fingerprint(tensors):
                return batch
            first = pickle.load(file)
        return map_tensors(batch, lambda _: first.pop(0)) if len(first) == len(tensors) else batch


def _fingerprint(batch: Any) -> bytes:
    summaries = [(tuple(tensor.shape), list(sketch(tensor).values)) for tensor in tensors_in(batch)]
    return repr(summaries or batch).encode()


def _shrunk(tensor: torch.Tensor, factor: float) -> torch.Tensor:
    """Other values of the same kind, so that buffers differ between ranks. Masks, labels and distributions stay."""
    if not tensor.is_floating_point() or tensor.layout != torch.strided or not tensor.dim():
        return tensor
    if torch.equal(tensor, tensor.round()) or (tensor.sum(-1) - 1).abs().max() < 1e-2:
        return tensor
    return tensor / factor


_ENOUGH_SECONDS = 4  # of processor time; a step of a 7B model takes about that


class ShapeObserver(Listener):
    """Its records have no gradients to compare."""

    def __init__(self, plan: Plan, patcher: Patcher) -> None:
        gpus = torch.cuda.device_count() if plan.device != "cpu" else 0
        self._machine = gpus, torch.cuda.get_device_properties(0).total_memory if gpus else None
        from trainkit.inject.tracing.start import start_tracing  # it is slow to import, and few trials need it
        from trainkit.inject.tracing.tracer import Tracer

        self._tracer, self._started = Tracer(Allocation), 0.0
        start_tracing(patcher, self._tracer)
        self._observer = RoundRecorder(patcher, detailed=True, checkpointing="as-written")
        self._models = Models(patcher, self._observer)
        Clock(patcher, self)
        patcher.wrap(DistributedDataParallel, "__init__", self._wrap)
        patcher.wrap(DistributedDataParallel, "forward", self._forward)

    def _wrap(self, init: Callable[..., None], ddp: Any, module: nn.Module, **keywords: Any) -> None:
        sizes = [(t.numel() * t.element_size(), t.requires_grad) for t in (*module.parameters(), *module.buffers())]
        total, trainable = sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)
        journal.tell("size", ModelSize(total, trainable, *self._machine))
        init(ddp, module, **keywords)
        self._models.add(module, keywords, "none", ddp)
        self._tracer.setting_up, self._started = False, time.process_time()

    def _forward(self, forward: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_synced = torch.is_grad_enabled() and ddp.require_backward_grad_sync
        try:
            with self._observer.forwarding(is_synced):
                output = forward(ddp, *args, **kwargs)
            if is_synced and (model := self._models.of(ddp)):
                model.listen(list(_find_tensors(output)))
                model.note_expectation(self._observer.trace)
                self._observer.returned(output)
            return output
        finally:
            journal.tell("trace", self._observer.trace)

    def backward(self, run: Callable[[], None], roots: list[Any]) -> None:
        self._observer.trace.backwards.append(None)
        try:
            with self._observer.backward():
                run()
        finally:
            journal.tell("trace", self._observer.trace)

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        journal.tell("step", Step(Round(), {}))
        self._observer.begin()
        if time.process_time() - self._started > _ENOUGH_SECONDS:
            raise SystemExit
