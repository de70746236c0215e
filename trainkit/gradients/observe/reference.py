"""The reference for DDP: it averages the gradients after backward, and copies the buffers from rank 0."""

import torch
from torch import nn

from trainkit.gradients.observe.side_group import SideGroup
from trainkit.gradients.observe.wrappers import Model
from trainkit.gradients.records import Round
from trainkit.inject.tensors import saved_storages


@torch.no_grad()
def average_gradients(model: Model, is_due: bool, side_group: SideGroup) -> None:
    """Of the parameters that some rank has used, if the model `is_due` on any rank."""
    flags = torch.tensor([is_due, *(name in model.used for name in model.parameters)], dtype=torch.int32, device="cpu")
    side_group.all_reduce([flags])
    anywhere_due, *used = flags.tolist()
    if not anywhere_due:
        return
    model.used.clear()
    parameters = [parameter for parameter, count in zip(model.parameters.values(), used, strict=True) if count]
    sums = [_dense_copy(torch.zeros_like(p) if p.grad is None else p.grad) for p in parameters]
    side_group.all_reduce([torch.view_as_real(total) if total.is_complex() else total for total in sums])
    for parameter, total in zip(parameters, sums, strict=True):
        mean = torch.empty_like(parameter).copy_(total / side_group.ranks)
        if parameter.grad is None:
            parameter.grad = mean
        elif parameter.grad.is_sparse:
            parameter.grad = mean.to_sparse(parameter.grad.sparse_dim())
        else:
            parameter.grad.copy_(mean)


def _dense_copy(gradient: torch.Tensor) -> torch.Tensor:
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    return gradient.to_dense().to("cpu", dtype, copy=True).contiguous()


def take_first_ranks_buffers(model: Model, outputs: list[torch.Tensor], trace: Round, side_group: SideGroup) -> None:
    """As DDP does, except that a buffer which the graph of `outputs` still needs is replaced and not overwritten."""
    needed = saved_storages(outputs)
    for name, buffer in model.named(model.module.named_buffers()).items():
        value = side_group.broadcast(buffer)
        if buffer.layout != torch.strided:
            continue
        exposed = buffer.untyped_storage().data_ptr() in needed
        if exposed:
            trace.exposed_buffers.append(name)
        if torch.equal(value, buffer):
            continue
        trace.buffers_differ = True
        if not exposed:
            buffer.data.copy_(value)
            continue
        owners = [(owner, key) for owner in model.module.modules() for key, b in owner._buffers.items() if b is buffer]
        for owner, key in owners:
            owner._buffers[key] = value
        # In training, BatchNorm saves its running statistics and never reads them back.
        if not all(isinstance(owner, nn.modules.batchnorm._BatchNorm) and owner.training for owner, _ in owners):
            trace.overwritten_buffers.append(name)
