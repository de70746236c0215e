"""Why `fit` may have no figure to give."""

from trainkit.catalog.entry import Entry

ENTRIES = [
    Entry(
        id="fit-close",
        title="The steps fit, with too little to spare",
        symptom="`fit` says that the job may not fit, although its peak is below the card's size.",
        cause="The peak is that of the steps as `fit` ran them. A real loop may keep the model's output or its "
        "gradients for longer, and cuDNN and NCCL take memory that is not traced. With room for those, it is over.",
        confirm="The report's table, What to plan for, gives each allowance. Give `fit` the script itself to settle "
        "the loop's part, or run a few steps on the card.",
        fix="Use the batch size that the report gives, or the first of its other remedies.",
        cost="The allowances err on the safe side, so a somewhat larger batch may run.",
        bad_advice="One step that passes proves little: the optimizer's state is there only from the second on.",
        lesson="03_allocator_cache",
    ),
    Entry(
        id="fit-needs-values",
        title="The step's shapes depend on values",
        symptom="`fit` gives no figures, and names a line.",
        cause="Without a GPU, `fit` runs the step on shapes alone. Routing to experts, `nonzero`, masks made from "
        "activations and conditions on the loss all need values. `fit` then computes the forward passes on the CPU, "
        "which needs the weights and the activations to fit in host memory.",
        confirm="The named line reads a tensor that was computed from the weights.",
        fix="Run `fit` on a machine with a GPU or with more memory, or on fewer layers. If the line only logs or "
        "checks, leave it out of `step`. If it selects, replace it by its largest case, such as keeping every row.",
        cost="The largest case gives an upper bound, and the real job may need much less.",
        bad_advice="Filling the tensors with zeros gets past the line, but selects nothing and so understates memory.",
        lesson="03_allocator_cache",
    ),
    Entry(
        id="fit-no-training",
        title="The script trained nothing on a GPU",
        symptom="`fit` ran the script to its end, and has no figures.",
        cause="The script took no optimizer step, or kept its model on the CPU. Or its Python did not get trainkit's "
        "hook, as in a container, over ssh, or with `python -I`.",
        confirm="Run the command yourself, and see whether it trains and where.",
        fix='Pass the flags that make it train on `"cuda"`. `torch.cuda.is_available()` is true while it is traced. '
        "In a container, run trainkit inside it.",
        cost="None.",
        bad_advice="No figures does not mean that it fits.",
        lesson="03_allocator_cache",
    ),
    Entry(
        id="fit-untraceable",
        title="The step fails when it is traced",
        symptom="`fit` gives no figures, and shows an exception that you may never have seen in training.",
        cause="Traced tensors have shapes and no memory. Custom CUDA or Triton kernels, sparse and nested tensors, "
        "DeepSpeed, and code that reads `data_ptr()` cannot run on them. "
        " The exception may also be a real one that "
        "occurs only on CUDA, such as an operator that autocast refuses.",
        confirm="Run the same step on a GPU. If it passes there, the tracing is at fault.",
        fix="Run `fit` on a machine with a GPU, where it measures instead. Otherwise replace the named call with "
        "torch's own operators, such as `scaled_dot_product_attention` for a flash-attention package.",
        cost="The replacement may allocate differently from the original.",
        bad_advice="Removing the layer makes the trace pass, and leaves out the memory that you wanted to know about.",
        lesson="03_allocator_cache",
    ),
]
