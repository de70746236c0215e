"""Finding tensors in autograd graphs, and sketching them."""

import math
from array import array
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import torch

from trainkit.observers.containers import tensors_in
from trainkit.observers.ddp.records import Fingerprint, Sketch

_COLUMNS = 31  # prime, so that a weight's rows and columns do not line up with the sketch's
_PROJECTIONS = 4


def graph_nodes(tensors: Iterable[torch.Tensor]) -> Iterator[Any]:
    """Every autograd node that `tensors` depend on."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(earlier for earlier, _ in node.next_functions)
            yield node


def leaves(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The leaves that the graph of `tensors` leads to. What a reentrant checkpoint hides is not among them."""
    return [node.variable for node in graph_nodes(tensors) if type(node).__name__ == "AccumulateGrad"]


def saved_storages(tensors: Iterable[torch.Tensor]) -> set[int]:
    """The addresses of what the graph of `tensors` keeps for backward."""
    saved: list[torch.Tensor] = []
    for node in graph_nodes(tensors):
        for name in dir(node):
            if name.startswith("_saved_") or name == "saved_tensors":
                try:
                    saved += tensors_in(getattr(node, name))
                except RuntimeError:  # already freed or modified, which backward will report if it matters
                    continue
    return {tensor.untyped_storage().data_ptr() for tensor in saved if tensor.layout == torch.strided}


def sketch(tensor: torch.Tensor) -> Sketch:
    """Small tensors whole, and others as random projections that are the same in every process."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    flat = tensor.reshape(-1).to("cpu", torch.float64)
    size = flat.numel()
    if size > _COLUMNS * _PROJECTIONS:
        rows, rest = divmod(size, _COLUMNS)
        weights = _weights(rows + 1)
        projected = weights[:, :rows] @ flat[: size - rest].view(rows, _COLUMNS)
        projected[:, :rest] += weights[:, rows:] * flat[size - rest :]
        flat = projected.reshape(-1)
    return Sketch(size, array("d", flat.tolist()))


@lru_cache(maxsize=16)
def _weights(rows: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(rows)
    signs = torch.randint(0, 2, (_PROJECTIONS, rows), generator=generator, device="cpu") * 2 - 1
    return signs.double() / _PROJECTIONS**0.5


def fingerprint(tensor: torch.Tensor) -> Fingerprint:
    values = sketch(tensor).values
    return Fingerprint(tuple(tensor.shape), sum(v * math.cos(i) for i, v in enumerate(values)), math.hypot(*values))


def fingerprints(value: Any) -> list[Fingerprint]:
    return [fingerprint(tensor) for tensor in tensors_in(value) if type(tensor) is torch.Tensor and not tensor.is_meta]
