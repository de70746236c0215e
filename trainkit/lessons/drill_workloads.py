"""What the drills run in ranks: a job as its owner would run it, and a digest of the work that it does."""

import random
import time
from itertools import islice
from typing import Any

from trainkit.observers import inside
from trainkit.runner.source import Source

TRAINING_STEPS = 60
DIGEST_BATCHES = 4


def train(source: Source) -> None:
    import torch

    names = source.load()
    model = torch.nn.parallel.DistributedDataParallel(names["make_model"](), **names.get("DDP", {}))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(TRAINING_STEPS):
        loss = names["step"](model, names["make_batch"]())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        inside.record(loss=loss)
        inside.progress(step + 1, TRAINING_STEPS)


def load_data(source: Source) -> None:
    names = source.load()
    loader = names["make_loader"]()
    for epoch in range(names.get("EPOCHS", 1)):
        inside.mark(f"epoch {epoch}")
        for batch in loader:
            names.get("step", id)(batch)
            time.sleep(0.005)  # stands for the GPU's work, and lets the curve be seen growing


def digest(source: Source, verb: str) -> list[float]:
    """Numbers that any honest fix leaves as they are. Deleting the work would also end the symptom."""
    import torch

    random.seed(0)
    torch.manual_seed(0)
    return {"check": _first_loss, "fit": _arithmetic, "watch": _first_batches}[verb](source.load())


def _first_loss(names: dict[str, Any]) -> list[float]:
    import torch

    torch.manual_seed(1)
    model = torch.nn.parallel.DistributedDataParallel(names["make_model"](), **names.get("DDP", {}))
    torch.manual_seed(2)
    return [names["step"](model, names["make_batch"]()).item()]


def _arithmetic(names: dict[str, Any]) -> list[float]:
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    with torch.device("meta"):
        model, batch = names["make_model"](), names["make_batch"]()
    with FlopCounterMode(display=False) as counter:
        names["step"](model, batch)
    return [counter.get_total_flops(), sum(each.numel() for each in names.get("predictions", list)())]


def _first_batches(names: dict[str, Any]) -> list[float]:
    import torch

    sums = []
    for batch in islice(names["make_loader"](), DIGEST_BATCHES):
        names.get("step", id)(batch)
        sums.append(torch.as_tensor(batch[0]).double().sum().item())
    return [*sums, torch.as_tensor(names["result"]()).item()] if "result" in names else sums
