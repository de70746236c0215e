"""Weighs a model without allocating it, and traces one that is too large on tensors that hold no data."""

import time
from typing import Any

import psutil
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.modules.module import register_module_parameter_registration_hook

from trainkit.errors import BadInput
from trainkit.job import building
from trainkit.job.batches import batch_maker, own_copy, seed_everything
from trainkit.job.losses import loss_of
from trainkit.observers import inside
from trainkit.observers.ddp import checkpoints
from trainkit.observers.ddp.observer import Observer
from trainkit.observers.ddp.records import Plan, Step, Weight
from trainkit.observers.ddp.wrappers import StandIn, ddp_keywords
from trainkit.observers.inside import emit
from trainkit.verbs.check.training import prepare_torch, step_of

_CPU = torch.device("cpu")
_ENOUGH_SECONDS = 4  # of processor time; a step of a 7B model takes about that


def weigh(shipped: dict[str, Any], plan: Plan) -> Weight:
    prepare_torch(plan)
    model = _build_empty(shipped["make_model"])
    sizes = [(t.numel() * t.element_size(), t.requires_grad) for t in (*model.parameters(), *model.buffers())]
    cards = torch.cuda.device_count() if plan.device != "cpu" else 0
    return Weight(
        total_bytes=sum(size for size, _ in sizes),
        trainable_bytes=sum(size for size, trainable in sizes if trainable),
        process_bytes=psutil.Process().memory_info().rss,
        cards=cards,
        card_bytes=torch.cuda.get_device_properties(0).total_memory if cards else None,
    )


def trace_on_fake_tensors(shipped: dict[str, Any], plan: Plan) -> None:
    """The steps as written, checkpoints included, without DDP. Their records have no gradients to compare."""
    prepare_torch(plan)
    observer, step = Observer(), step_of(shipped)
    keywords = ddp_keywords(shipped.get("DDP"), {}, _CPU)
    checkpoints.intercept(plan.checkpointing, observer)
    module = _build_empty(shipped["make_model"])
    building.replace_sync_batchnorm(module, None)
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    _make_fake(module, mode)
    emit("setup", building.describe(module, keywords, _CPU, "none"))
    model = StandIn(module, keywords, observer, None)
    observer.watch(module)
    make_batch, start = batch_maker(shipped["make_batch"]), time.process_time()
    for index in range(plan.steps):
        inside.progress(index, plan.steps)
        seed_everything("batch", 0, index)
        batch = own_copy(make_batch(), _CPU)
        record = Step(observer.begin(), None)
        try:
            with mode:
                loss = loss_of(step, model, batch)
                observer.in_backward = True
                loss.backward()
            record.gradients = {}
        finally:
            emit("step", record)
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
