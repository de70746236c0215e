"""The words around `fit`'s figures: what to try, and what was assumed or left out."""

from trainkit.observers.tracing.records import Trace
from trainkit.report import Fix
from trainkit.report.exhibits import Note
from trainkit.units import format_bytes
from trainkit.verbs.fit.accounting import fixed_bytes
from trainkit.verbs.fit.exploring import EXPANDABLE
from trainkit.verbs.fit.ledger import short_path
from trainkit.verbs.fit.records import Evidence

_REMEDIES = {
    "expandable-segments": ("Let the allocator's segments grow.", f"export PYTORCH_CUDA_ALLOC_CONF={EXPANDABLE}"),
    "fused-optimizer": (
        "Use the fused optimizer, which makes no temporary copy of its state.",
        "optimizer = torch.optim.AdamW(model.parameters(), fused=True)",
    ),
    "checkpoint": (
        "Checkpoint the repeated blocks, at the cost of a second forward pass.",
        "x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)",
    ),
    "autocast": (
        "Run the forward pass under bfloat16 autocast, which changes the arithmetic.",
        'with torch.autocast("cuda", dtype=torch.bfloat16):\n    loss = step(model, batch)',
    ),
}
# These change what the figures mean, so they are shown unfolded.
_WARNINGS: dict[str] = {
    "no-step": "No `step` was given, so the loss is the model's own, or else the mean of its outputs.",
    "eval-mode": "The model is in eval mode, so dropout keeps no masks. Return `model.train()` to count them.",
    "no-blocks": "`checkpoint` changed nothing: the model has no repeated blocks in a ModuleList or Sequential.",
    "sequence-first": "Some layers take the sequence first. If your batches do too, pass `batch_dim=1`.",
    "to-cpu": "The step names the device 'cpu' in `.to` or `autocast`. That was taken to mean the GPU.",
    "host-operands": "Some tensors were made on the CPU and mixed with the model's. They are not counted.",
    "cudnn-rnn": "RNNs were traced with torch's own cells. A GPU would use cuDNN's, whose buffers have other sizes.",
}


def fixes_for(evidence: Evidence, trace: Trace) -> list[Fix]:
    """Changes that the model says would fit come first. None was run on a GPU, so all are untested."""
    settings = evidence.settings
    helpful: list[Fix] = []
    unhelpful: list[Fix] = []
    for remedy in evidence.remedies:
        summary, edit = _REMEDIES[remedy.id]
        peaks = f"{format_bytes(remedy.peak_allocated)} allocated and {format_bytes(remedy.peak_reserved)} reserved"
        detail = f"Modelled: {'it then fits' if remedy.fits else 'not enough alone'}, at {peaks}."
        facts = {"fits": remedy.fits, "peak_allocated_bytes": remedy.peak_allocated}
        (helpful if remedy.fits else unhelpful).append(Fix(remedy.id, "untested", summary, detail, edit, facts))
    if size := evidence.largest and evidence.largest.size:
        summary = f"Use batches of {size:,} at most, and accumulate gradients to make up the rest."
        detail = "Modelled: it then fits, with little to spare. Accumulating also keeps gradients through each forward."
        helpful.append(Fix("smaller-batch", "untested", summary, detail, facts={"fits": True, "batch_size": size}))
    if settings.capacity and fixed_bytes(trace) + settings.context > settings.capacity:
        summary = "Hold less per parameter: train adapters, use 16-bit weights or a leaner optimizer, or shard."
        helpful.append(Fix("less-state", "untested", summary, "A smaller batch or checkpointing cannot help."))
    return helpful + sorted(unhelpful, key=lambda fix: fix.facts["peak_allocated_bytes"])


def assumptions(evidence: Evidence, trace: Trace) -> list[Note]:
    settings, traced = evidence.settings, trace is evidence.trace
    warnings = [
        text for caveat, text in _WARNINGS.items() if caveat in trace.caveats and (traced or caveat != "cudnn-rnn")
    ]
    if settings.steps == 1:
        warnings.append(
            "One step understates the peak: the optimizer's state is there from the second forward pass on."
        )
    if traced and "cudnn" in trace.caveats:
        warnings.append("cuDNN's workspaces for convolutions are left out. They can add hundreds of MiB or more.")
    if traced and (obstacle := evidence.obstacle):
        where = "".join(f" at {short_path(frame.file)}:{frame.line}" for frame in obstacle.frames[:1])
        warnings.append(
            f"The step reaches {obstacle.reader}{where}, so its forward passes ran on the CPU, with the initial "
            "weights. Other data or trained weights may give other shapes."
        )

    optimizer = settings.optimizer if isinstance(settings.optimizer, str) else "your optimizer"
    autocast = f" under {evidence.options['autocast']} autocast" if evidence.options.get("autocast") else ""
    method = [f"Each step moves a batch to the card, and runs `step`{autocast}, backward, {optimizer} and `zero_grad`."]
    if traced:
        method.append(
            f"Nothing was measured, because {evidence.not_measured or 'the measurement ran out of memory'}. "
            "Allocations follow torch 2.14's kernels on a card of compute capability 8.0, without `torch.compile`. "
            "Left out: cuDNN, cuFFT and cuSOLVER workspaces, other processes, and what the driver keeps of the card."
        )
    if evidence.options.get("ddp") is not None:
        method.append("DDP is represented by its gradient buckets. NCCL's buffers are left out.")
    if settings.batch_size or (evidence.largest and evidence.largest.size):
        method.append(f"Other batch sizes repeat or cut dimension {settings.batch_dim}; `batch_dim` picks another.")
    notes = [Note(" ".join(warnings), "Keep in mind")] if warnings else []
    return [*notes, Note(" ".join(method), "How this was worked out", folded=True)]
