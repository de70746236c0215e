"""The words around `fit`'s figures: what was traced, assumed or left out."""

from typing import Any

from trainkit.exhibits import Note
from trainkit.gpu_memory.fit.records import Observations, Settings, file_and_line
from trainkit.inject.loop.options import SHARDINGS
from trainkit.inject.tracing.records import Chip, Trace

# The figures are not of the job as it would run, so these stand right after the answer.
FIRST_WARNINGS = {
    "compile": "`torch.compile` is not modelled: these are eager mode's figures, which are usually higher.",
    "data-parallel": "DataParallel is not modelled: the whole batch is counted on one card.",
    "no-validation": "No validation pass was reached, so none is counted.",
}
# These change what the figures mean, so they are shown unfolded.
_WARNINGS: dict[str, str] = {
    "sequence-first": "Some layers take the sequence first. If your batches do too, pass `batch_dim=1`.",
    "to-cpu": "The step names the device 'cpu' in `.to` or `autocast`. That was taken to mean the GPU.",
    "host-operands": "Some tensors were made on the CPU and mixed with the model's. They are not counted.",
    "cudnn-rnn": "RNNs were traced with torch's own cells. A GPU would use cuDNN's, whose buffers have other sizes.",
    "cudnn-benchmark": "`cudnn.benchmark` is on, so cuDNN tries large workspaces while the GPU has room. Reserved "
    "memory can then be far above the figure to plan for. PyTorch skips the workspaces that do not fit.",
    "validation-keeps": "The validation loop keeps tensors from each batch. Those of the skipped batches are counted.",
    "looked-ahead": "A loader's shapes change, so its next few hundred batches were searched for the largest.",
    "conf": "The job's `PYTORCH_CUDA_ALLOC_CONF` has options that are not modelled, so the defaults were used.",
    "validation-graphs": "Validation runs with gradients on, so it keeps activations. Put it under `torch.no_grad()`.",
}


def settings_of(trace: Trace, settings: Settings) -> dict[str, Any]:
    """What was traced, as it goes into the report's facts."""
    found: dict[str, Any] = {"batch_size": trace.batch_size, "steps": len(trace.step_ends()), "conf": settings.conf}
    if loop := settings.loop:
        found |= {name: getattr(loop, name) for name in ("weights", "checkpoint", "shard", "accumulate")}
        found |= {"accumulates": False} | ({"optimizer": loop.optimizer} if isinstance(loop.optimizer, str) else {})
    capability = ".".join(map(str, (settings.chip or Chip()).capability))
    seen = {name: value for name, value in trace.settings.items() if name not in ("loader", "on_card")}
    return (
        {"autocast": None, "ddp": False}
        | seen
        | found
        | {"gpu": settings.chip and settings.chip.name, "compute_capability": capability}
    )


def in_words(found: dict[str, Any]) -> str:
    def count(number: int) -> str:
        return f"{number / 1e9:.1f}B" if number >= 1e9 else f"{number / 1e6:.1f}M" if number >= 1e6 else f"{number:,}"

    total, trained = found.get("parameters", 0), found.get("trainable_parameters", 0)
    size = f"{count(total)} parameters" + (f", {count(trained)} trained" if trained < total else "")
    spread = SHARDINGS.get(found.get("shard") or "") or ("DDP" if found.get("ddp") else "")
    parts = [
        found["batch_size"] and f"batch {found['batch_size']:,}",
        found.get("weights") and f"{found['weights']} weights",
        f"{found['autocast']} autocast" if found.get("autocast") else "no autocast",
        found.get("optimizer"),
        found.get("checkpoint") and "checkpointing",
        found.get("accumulate", 1) > 1 and f"{found['accumulate']:,} passes a step",
        found.get("accumulates") and "gradient accumulation",
        spread,
        found.get("cards", 1) > 1 and f"one rank of {found['cards']:,}",
        found["conf"] and f"`{found['conf']}`",
    ]
    model = f"`{found['model']}` ({size})" if found.get("model") else "the script"
    return f"That is for {model}: {', '.join(filter(None, parts))}."


def assumptions(observed: Observations, trace: Trace) -> list[Note]:
    settings, traced = observed.settings, trace is observed.trace
    warnings = [
        text for caveat, text in _WARNINGS.items() if caveat in trace.caveats and (traced or caveat != "cudnn-rnn")
    ]
    warnings += observed.notes
    if traced and (obstacle := observed.obstacle):
        where = "".join(f" at {file_and_line(frame)}" for frame in obstacle.frames[:1])
        warnings.append(
            f"The step reaches {obstacle.reader}{where}, so its forward passes ran on the CPU, with the initial "
            "weights. Other data or trained weights may give other shapes."
        )

    method = ["Each step moves a batch to the card, and runs `step`, backward, the optimizer and `zero_grad`."]
    if not settings.loop:
        method = [
            "The job ran as written, with its long loops cut short and its writes to files thrown away. "
            "Losses and metrics read as 1, and its branches on them went accordingly.",
        ]
    if traced:
        capability = ".".join(map(str, (settings.chip or Chip()).capability))
        method.append(
            f"Nothing was measured, because {observed.not_measured or 'the measurement ran out of memory'}. "
            f"Allocations follow torch 2.14's kernels at compute capability {capability}. "
            "Left out: cuFFT's and cuSOLVER's workspaces, and other processes, such as a desktop."
        )
        if settings.chip is None:
            warnings.append(
                "A real card gives torch less than its box says, and one before the A100 needs far more for attention "
                'in bfloat16. Name yours, as in `gpu="T4"`.'
            )
    if trace.settings.get("ddp"):
        method.append("DDP is represented by its gradient buckets.")
    if settings.batch_size or (observed.largest and observed.largest.size):
        method += ["Every loader's batches were scaled in proportion."] if trace.settings.get("loader") else []
        method.append(f"Other batch sizes repeat or cut dimension {settings.batch_dim}; `batch_dim` picks another.")
    notes = [Note(" ".join(warnings), "Keep in mind")] if warnings else []
    return [*notes, Note(" ".join(method), "How this was worked out", folded=True)]
