"""Weighs a model without allocating it, and traces one that is too large on tensors that hold no data."""

import time
from typing import Any

import psutil
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parallel.distributed import DistributedDataParallel, _find_tensors

from trainkit.errors import BadInput
from trainkit.job import building
from trainkit.job.batches import batch_maker, own_copy
from trainkit.job.seeds import seed_everything
from trainkit.observers import inside, journal
from trainkit.observers.ddp import checkpoints
from trainkit.observers.ddp.observer import Observer
from trainkit.observers.ddp.records import ModelSize, Plan, Round, Step
from trainkit.observers.ddp.wrappers import Model, Models, given_keywords, keywords_in
from trainkit.observers.patches import Patcher
from trainkit.verbs.check.in_job.training import loss_function

_CPU = torch.device("cpu")
_ENOUGH_SECONDS = 4  # of processor time; a step of a 7B model takes about that


def weigh(shipped: dict[str, Any], plan: Plan) -> ModelSize:
    model = _build_empty(shipped["make_model"])
    sizes = [(t.numel() * t.element_size(), t.requires_grad) for t in (*model.parameters(), *model.buffers())]
    cards = torch.cuda.device_count() if plan.device != "cpu" else 0
    return ModelSize(
        total_bytes=sum(size for size, _ in sizes),
        trainable_bytes=sum(size for size, trainable in sizes if trainable),
        process_bytes=psutil.Process().memory_info().rss,
        cards=cards,
        card_bytes=torch.cuda.get_device_properties(0).total_memory if cards else None,
    )


class _DdpWithoutReducer(DistributedDataParallel):
    """Has DDP's attributes, and no reducer."""

    def __init__(self, model: Model, observer: Observer) -> None:
        nn.Module.__init__(self)
        self.module, self.device, self.device_ids = model.module, _CPU, None
        self.require_backward_grad_sync = True
        self._model, self._observer = model, observer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        synced = torch.is_grad_enabled() and self.require_backward_grad_sync
        with self._observer.forwarding(synced):
            output = self.module(*args, **kwargs)
        if synced:
            self._model.listen(list(_find_tensors(output)))
            self._model.note_expectation(self._observer.trace)
            self._observer.returned(output)
        return output


def trace_on_fake_tensors(shipped: dict[str, Any], plan: Plan) -> None:
    """The steps as written, checkpoints included, without DDP. Their records have no gradients to compare."""
    observer = Observer(patcher := Patcher(), detailed=True)
    models, keywords = Models(patcher, observer), given_keywords(keywords_in(shipped), _CPU)
    models.wrapper = "source" if "__source__" in shipped else "call"
    checkpoints.intercept(plan.checkpointing, observer)
    module = _build_empty(shipped["make_model"])
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    _make_fake(module, mode)
    loss_of = loss_function(shipped, _DdpWithoutReducer(models.add(module, keywords, "none"), observer), _CPU)
    make_batch, start = batch_maker(shipped["make_batch"]), time.process_time()
    for index in range(plan.steps):
        inside.progress(index, plan.steps)
        seed_everything("batch", 0, index)
        batch, trace = own_copy(make_batch(), _CPU), observer.begin()
        try:
            with mode:
                loss = loss_of(batch)
                trace.backwards.append(None)
                with observer.backward():
                    loss.backward()
        finally:
            journal.tell("trace", trace)
        journal.tell("step", Step(Round(), {}))
        module.zero_grad()
        if time.process_time() - start > _ENOUGH_SECONDS:
            break


def _build_empty(given: Any) -> nn.Module:
    """The model with its parameters on the meta device."""
    try:
        with torch.device("meta"):
            return building.build(given)
    except BadInput:
        raise
    except Exception:
        pass  # it reads values while it is built, or loads weights: let it, and drop each parameter as it comes
    twins: dict[int, tuple[nn.Parameter, nn.Parameter]] = {}

    def to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:
            return parameter
        if id(parameter) not in twins:
            # The emptied original is kept so that its id stays its own, in case it is tied.
            twins[id(parameter)] = parameter, nn.Parameter(parameter.to("meta"), parameter.requires_grad)
            parameter.data = parameter.new_empty(1).expand(parameter.shape)
        return twins[id(parameter)][1]

    with register_module_parameter_registration_hook(to_meta):
        return building.build(given)


def _make_fake(model: nn.Module, mode: FakeTensorMode) -> None:
    """Fake CPU tensors, unlike meta ones, mix with what the forward pass creates on the default device."""
    twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for module in model.modules():
        tables: tuple[dict[str, Any], ...] = (module._parameters, module._buffers, vars(module))
        for table in tables:
            for name, tensor in list(table.items()):
                if isinstance(tensor, nn.Parameter) or (isinstance(tensor, torch.Tensor) and tensor.is_meta):
                    if id(tensor) not in twins:
                        with mode:
                            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=_CPU)
                            if isinstance(tensor, nn.Parameter):
                                fake = nn.Parameter(fake, tensor.requires_grad)
                        twins[id(tensor)] = tensor, fake
                    table[name] = twins[id(tensor)][1]
