"""Findings that only `check` can make, because they need a run beside a reference."""

from trainkit.catalog.entry import Entry

ENTRIES = [
    Entry(
        id="checkpoint-captured-tensor",
        title="A reentrant checkpoint uses a tensor that was not passed to it",
        symptom="`Trying to backward through the graph a second time`, in code that calls backward once and works "
        "with checkpointing off.",
        cause="A reentrant checkpoint runs a whole backward pass of its own. It cuts the graph at its tensor "
        "arguments, but not at a tensor that arrives through a closure, an attribute or a list. The inner pass "
        "follows that tensor and frees the graph behind it, which the outer pass still needs.",
        confirm="The same step runs with the function called directly.",
        fix="Pass `use_reentrant=False`, or pass every tensor to the checkpoint as an argument of its own.",
        cost="Nothing in the arithmetic changes.",
        bad_advice="`retain_graph=True` on your own `backward()` does not reach the checkpoint's inner one.",
        lesson="02_marked_ready_twice",
    ),
    Entry(
        id="ddp-wrong-grads",
        title="The ranks agree on gradients that are not the right ones",
        symptom="Nothing raises, and the model trains differently from a single process.",
        cause="The gradients are far from the mean of what plain autograd gives on each rank's data, the difference "
        "repeats, and neither checkpointing nor DDP's buffer broadcast explains it.",
        confirm="Look for code that reads or changes `.grad` during the step, a second `backward()`, or a "
        "communication hook that compresses gradients on purpose.",
        fix="Remove those one at a time, and run `check` again.",
        cost="",
        bad_advice="Comparing the ranks with each other shows nothing, since they agree.",
        lesson="02_marked_ready_twice",
    ),
    Entry(
        id="ddp-same-data",
        title="Every rank trains on the same batches",
        symptom="Nothing raises. An epoch takes as long on eight GPUs as on one, and every rank logs the same loss.",
        cause="DDP averages gradients and does nothing to the data. Without a `DistributedSampler`, or with one seed "
        "for all, each rank computes the gradient that the others already have.",
        confirm="Print the sum of the first batch on each rank.",
        fix="Give the loader a `DistributedSampler`, split a stream by rank, or add the rank to the data's seed.",
        cost="An epoch has fewer steps, each on more data, so the learning rate and the schedule may need tuning.",
        bad_advice="A different seed for each rank, with no sampler, still has every rank read the whole dataset.",
    ),
    Entry(
        id="ddp-set-epoch",
        title="A DistributedSampler is never told the epoch",
        symptom="Nothing raises. Every epoch has the same batches in the same order, despite `shuffle=True`.",
        cause="The sampler shuffles by its seed and its epoch, so that all ranks agree, and the epoch stays 0.",
        confirm="Print the first indices of two epochs.",
        fix="Call `sampler.set_epoch(epoch)` before each epoch's loop.",
        cost="",
        bad_advice="Reseeding torch does not reach the sampler's own generator.",
    ),
    Entry(
        id="ddp-gather-gradient",
        title="A gradient is lost at a collective",
        symptom="Nothing raises, or DDP calls parameters unused. A contrastive loss trains worse on several GPUs than "
        "on one with the same total batch.",
        cause="`all_gather` and `all_reduce` are not part of the autograd graph. Each rank's loss depends on the "
        "others' features, and that part of the gradient never gets back to them.",
        confirm="The gathered tensors have no `grad_fn`. Compare the gradients with one process on the whole batch.",
        fix="Gather through an autograd Function whose backward all-reduces the gradient and keeps this rank's part.",
        cost="One more collective in backward.",
        bad_advice="Putting the local tensor back into the gathered list is enough only if every rank computes the "
        "loss of the whole batch. `find_unused_parameters=True` only silences the error.",
    ),
    Entry(
        id="ddp-state-drift",
        title="Weights or buffers come apart between ranks",
        symptom="Nothing raises. The saved model is worse than the training loss suggests, or ranks evaluate unalike.",
        cause="DDP copies rank 0's weights once, and then only averages gradients. Anything else that changes them "
        "must be the same on every rank: the learning rate, a skipped step, a load after wrapping, a moving average.",
        confirm="Print the sum of the tensor on each rank after a few steps.",
        fix="Compute every update from values that all ranks share, with `all_reduce` where they come from a batch.",
        cost="A collective for each such update.",
        bad_advice="BatchNorm's running statistics differ between ranks by design, and are not this.",
    ),
    Entry(
        id="needs-gpu",
        title="The code needs a GPU that this machine lacks",
        symptom="An error that names CUDA, from code that `check` ran on the CPU.",
        cause="`check` sends tensors, streams and NCCL to the CPU. It has no stand-in for a CUDA kernel, such as "
        "FlashAttention's, or for code that insists on `is_cuda`.",
        confirm="`torch.cuda.is_available()` is False, or there are fewer GPUs than ranks.",
        fix="Select the code's plain PyTorch path for the check, or run it on a machine with GPUs.",
        cost="",
        bad_advice="",
    ),
]
