"""Everyday mistakes in a model, its data and its training loop."""

from trainkit.catalog.entry import Entry

ENTRIES = [
    Entry(
        "dataset-error",
        title="The dataset raises an exception",
        symptom="`Caught ... in DataLoader worker process`, or a traceback through the loader's `fetch`.",
        cause="The dataset, a transform or `collate_fn` failed. After many good steps it is one unusual sample; at "
        "the first it is a path or the code. With workers, the real exception is the one under `Original Traceback`.",
        confirm="Log the index in `__getitem__`, and call `dataset[index]` without a loader.",
        fix="Repair that sample or filter it out when the dataset is built.",
        cost="One pass over the data to find the others like it.",
        bad_advice="`num_workers=0` gives a clearer traceback and cures nothing. Skipping the batch on one rank makes "
        "the other ranks wait for it.",
    ),
    Entry(
        "worker-crashed",
        title="A DataLoader worker dies",
        symptom="`DataLoader worker (pid N) is killed by signal: Segmentation fault` or `Aborted`, or `exited "
        "unexpectedly`.",
        cause="Native code crashed in the worker: a decoder on a damaged file, or a library whose threads or handles "
        "do not survive a fork. A spawned worker also dies if the script has no main guard.",
        confirm="Read the line printed just before the traceback. If `num_workers=0` crashes too, it is the data.",
        fix="Open files and start libraries inside the worker, or pass `multiprocessing_context='spawn'`.",
        cost="Spawned workers start slowly, and each holds a copy of the dataset.",
        bad_advice="More memory or `--shm-size` helps with `Killed` and `Bus error`, and not with these signals.",
    ),
    Entry(
        "device-mismatch",
        title="Tensors are on different devices",
        symptom="`Expected all tensors to be on the same device`, or an input and a weight of which one is `cuda`.",
        cause="`model.to(device)` moves parameters and buffers only. A tensor made in `forward`, a plain attribute, a "
        "layer in a Python list or a part of the batch stays where it was.",
        confirm="Print `.device` of each operand at the line shown.",
        fix="Create tensors with `device=x.device`, use `register_buffer` and `nn.ModuleList`, and move all inputs.",
        cost="None.",
        bad_advice="A fixed `.to('cuda:0')` works on one GPU and fails on the second rank. Making CUDA the default "
        "device breaks DataLoader workers.",
    ),
    Entry(
        "dtype-mismatch",
        title="Tensors have different dtypes",
        symptom="`expected scalar type`, `must have the same dtype`, or `Attempting to unscale FP16 gradients`.",
        cause="A half-precision tensor left autocast and met a float32 layer, NumPy supplied float64, labels are not "
        "`int64`, or the weights themselves were loaded in float16 under a GradScaler.",
        confirm="Print `.dtype` of each operand at the line shown, and of the trainable parameters.",
        fix="Keep trainable parameters in float32, run the forward pass and the loss under autocast, and convert data "
        "in the dataset.",
        cost="float32 parameters take twice the memory of float16 ones.",
        bad_advice="`model.half()` removes the message, and then small updates round to zero or the loss becomes NaN.",
    ),
    Entry(
        "backward-twice",
        title="A graph is used for two backward passes",
        symptom="`Trying to backward through the graph a second time`, often in the second step.",
        cause="`backward()` frees what the graph saved. A tensor that outlives it, such as a hidden state, a running "
        "loss or something computed once before the loop, leads the next `backward()` into the freed part.",
        confirm="Look for a tensor with a `grad_fn` that is made in one step and read in the next.",
        fix="`detach()` it, or compute it again in each step. Add up losses that share a graph before `backward()`.",
        cost="No gradient flows back through what is detached.",
        bad_advice="`retain_graph=True`, which the message suggests, keeps every step's graph, and usually ends in an "
        "in-place error or out of memory.",
    ),
    Entry(
        "cuda-kernel-fault",
        title="A GPU kernel fails",
        symptom="`device-side assert triggered`, `an illegal memory access`, or `no kernel image is available`.",
        cause="An index or label is out of range, a custom or compiled kernel is wrong or was built for another GPU, "
        "or the card is faulty. Kernels run asynchronously, so a later call or NCCL's watchdog reports it.",
        confirm="Run with `CUDA_LAUNCH_BLOCKING=1`, or run that batch on the CPU, for the true line.",
        fix="Correct the index, or replace or rebuild the kernel. Restart the process: its CUDA context is lost.",
        cost="Blocking launches slow the job, so use them only to look.",
        bad_advice="A smaller batch, `empty_cache()` and NCCL settings move the error without curing it. "
        "`TORCH_USE_CUDA_DSA` is an option for compiling torch, and does nothing in the environment.",
    ),
    Entry(
        "zero3-partitioned",
        title="A ZeRO-3 parameter is not gathered",
        symptom="Under DeepSpeed's stage 3: `'weight' must be 2-D`, a shape of `[0]`, or `still have inflight params`.",
        cause="Each rank keeps a slice of every parameter, and the tensor is empty except while the engine runs its "
        "module. The engine also prefetches in the order of earlier steps.",
        confirm="The parameter has a `ds_shape` and no elements, and the job runs under stage 2.",
        fix="Give every model an engine, run the same modules in each step, and read weights elsewhere only under "
        "`deepspeed.zero.GatheredParameters`.",
        cost="Stage 2 avoids all of this, and keeps the whole model on every GPU.",
        bad_advice="Reshaping the weight or passing `ignore_mismatched_sizes=True` leaves it without its values.",
    ),
]
