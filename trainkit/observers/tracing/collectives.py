"""One rank of many. The others do not exist, and are taken to hold what this one holds."""

from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from trainkit.observers.tracing.operands import tensors_in
from trainkit.observers.tracing.values import Values

_start_group = dist.init_process_group


def join_as_first_of(ranks: int) -> None:
    """Start torch's fake process group, which opens no socket."""
    store = import_module("torch.testing._internal.distributed.fake_pg").FakeStore()
    _start_group("fake", store=store, rank=0, world_size=ranks)


def communicate(operator: Any, args: Any, values: Values) -> Any:
    """What one of torch.distributed's operators returns. They fill tensors that they are given, and allocate none."""
    if "gather" in operator.__name__:
        for sent in filter(values.known, tensors_in(args[1])[:1]):
            for gathered in tensors_in(args[0]):
                copies = gathered.numel() // max(1, sent.numel())
                if gathered.is_meta and copies * sent.numel() == gathered.numel():
                    values.write(gathered, values.read(sent).flatten().repeat(copies).view(gathered.shape))
    work = torch._C._distributed_c10d.FakeWork().boxed()  # type: ignore[attr-defined, unused-ignore]
    results = [args[0] if "Tensor" in str(result.type) else work for result in operator._schema.returns]
    return results[0] if len(results) == 1 else tuple(results) or None
