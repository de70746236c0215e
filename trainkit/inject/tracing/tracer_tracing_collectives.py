"""torch.distributed's operators, where every other rank is taken to hold what this one holds."""

from typing import Any

import torch

from trainkit.inject.tracing.launch_tracing_operands import tensors_in
from trainkit.inject.tracing.values import Values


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
