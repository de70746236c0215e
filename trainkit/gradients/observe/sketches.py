"""Short summaries of tensors, by which ranks and trials are compared without keeping the tensors."""

import math
from array import array
from functools import lru_cache
from typing import Any

import torch

from trainkit.gradients.records import Fingerprint, Sketch
from trainkit.inject.tensors import tensors_in

_COLUMNS = 31  # prime, so that a weight's rows and columns do not line up with the sketch's
_PROJECTIONS = 4
_CPU_ROWS = 8192  # converted to float64 at a time, so that they stay in the cache


def sketch(tensor: torch.Tensor) -> Sketch:
    """Small tensors whole, and others as random projections that are the same in every process."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    flat = tensor.reshape(-1)
    size = flat.numel()
    if size > _COLUMNS * _PROJECTIONS:
        rows, rest = divmod(size, _COLUMNS)
        weights = _weights(rows + 1).to(flat.device)
        part = _CPU_ROWS if flat.is_cpu else rows
        parts = zip(weights[:, :rows].split(part, 1), flat[: size - rest].view(rows, _COLUMNS).split(part), strict=True)
        projected = torch.stack([signs @ values.double() for signs, values in parts]).sum(0)
        projected[:, :rest] += weights[:, rows:] * flat[size - rest :].double()
        flat = projected.reshape(-1)
    return Sketch(size, array("d", flat.double().tolist()))


@lru_cache(maxsize=64)
def _weights(rows: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(rows)
    signs = torch.randint(0, 2, (_PROJECTIONS, rows), generator=generator, device="cpu") * 2 - 1
    return signs.double() / _PROJECTIONS**0.5


def fingerprint(tensor: torch.Tensor) -> Fingerprint:
    values = sketch(tensor).values
    return Fingerprint(tuple(tensor.shape), sum(v * math.cos(i) for i, v in enumerate(values)), math.hypot(*values))


def fingerprints(value: Any) -> list[Fingerprint]:
    return [fingerprint(tensor) for tensor in tensors_in(value) if type(tensor) is torch.Tensor and not tensor.is_meta]
