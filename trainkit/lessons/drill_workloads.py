"""What the drills run in ranks: a job as its owner would run it, and an answer beside the job as it should be."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from trainkit.inject import inside
from trainkit.inject.patches import Patcher
from trainkit.lessons.drill_mysteries import GPU_STEPS
from trainkit.run.source import Source

TRAINING_STEPS = 60


def train(source: Source) -> None:
    import torch

    names = _load_on_cpu(source)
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
    names = _load_on_cpu(source)
    loader = names["make_loader"]()
    for epoch in range(names.get("EPOCHS", 1)):
        inside.mark(f"epoch {epoch + 1}")
        for batch in loader:
            names.get("step", id)(batch)
            time.sleep(0.005)  # stands for the GPU's work, and lets the curve be seen growing


def changed_work(answer: Source, solved: Source, verb: str) -> str:
    """How the answer's work differs from the solved job's, or nothing."""
    from trainkit.lessons import same_work

    work_of: Callable[[same_work.Job], same_work.Work] = {  # type: ignore[assignment]
        "check": same_work.of_training,
        "fit": partial(same_work.of_gpu_job, steps=GPU_STEPS),
        "watch": same_work.of_loading,
    }[verb]
    same_work.seed()
    expected = work_of(solved.load())
    same_work.seed()
    return same_work.difference(work_of(_load_on_cpu(answer)), expected)


def _load_on_cpu(source: Source) -> dict[str, Any]:
    from trainkit.inject.cpu import send_cuda_to_cpu

    send_cuda_to_cpu(Patcher(), claimed_gpus=0)
    return source.load()
