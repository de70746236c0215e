"""The ways in which a training job's host memory grows, as `watch` finds them."""

from functools import partial

from trainkit.catalog.entry import Entry

_entry = partial(Entry, lesson="04_dataloader_leak", cost="", bad_advice="")

ENTRIES = [
    _entry(
        id="copy-on-access",
        title="Each worker copies the dataset by reading it",
        symptom="Free memory falls during an epoch, faster with more workers, while each worker's RSS stays level.",
        cause="Forked workers share the parent's pages until one is written to. Reading a Python object writes its "
        "reference count, so a large list or dict is copied into every worker, a page at a time.",
        confirm="The workers' private memory grows and their RSS does not. With `num_workers=0` nothing grows.",
        fix="Store the records in a few NumPy arrays, tensors or Arrow tables. An array of dtype `object` is still "
        "Python objects.",
        cost="A record is decoded on each access, which takes microseconds.",
        bad_advice="`spawn` flattens the curve by giving every worker a whole copy at the start. `gc.freeze()` and "
        "`persistent_workers` do not stop reference counts from changing.",
    ),
    _entry(
        id="growing-cache",
        title="A cache is filling",
        symptom="Memory grows with each sample that is loaded, in every worker separately.",
        cause="Each worker has its own dataset, and so its own cache. With shuffling and persistent workers every "
        "one ends up with every sample. A key that holds something random never hits, and never stops growing.",
        confirm="Count the entries after each epoch. A cache that works adds fewer each time.",
        fix="Key it by what repeats and limit its size, or precompute into one array or memory-mapped file.",
        cost="Whatever is not cached is computed again.",
        bad_advice="`persistent_workers=False` empties the cache after each epoch, before it has had a hit.",
    ),
    _entry(
        id="growing-collection",
        title="A collection is added to at every step",
        symptom="Memory grows by the same amount each step.",
        cause="A list, pool or metric keeps each step's values. Metrics such as AUROC keep every prediction until "
        "they are reset.",
        confirm="Print its length after each epoch.",
        fix="Call a metric's `reset()` each epoch, lower a pool's cap, and write into a copy of a dataset's record.",
        bad_advice="`gc.collect()` and `torch.cuda.empty_cache()` cannot free what is still referred to.",
    ),
    _entry(
        id="pinned-views",
        title="Small slices keep whole tensors alive",
        symptom="A collection of small crops or rows takes many times the memory that their shapes suggest.",
        cause="Slicing makes a view, which shares the storage of the tensor or array that it came from and keeps "
        "all of it alive.",
        confirm="Compare `view.untyped_storage().nbytes()` with `view.nbytes`, or look at an array's `.base`.",
        fix="Keep `view.clone()`, or `view.copy()` for NumPy. If the process stays large, glibc is keeping the holes "
        "between the copies: set `MALLOC_MMAP_THRESHOLD_=65536`.",
        cost="One small copy. The threshold makes each large allocation a system call.",
        bad_advice="`.detach()` and `.cpu()` on a CPU tensor still share the storage, and so may `.contiguous()`.",
    ),
    _entry(
        id="kept-graph",
        title="A kept tensor keeps its autograd graph",
        symptom="Memory grows each step, although only a number is being kept, such as `total += loss`.",
        cause="A tensor that needs a gradient refers to every operation that led to it. After `backward` the nodes "
        "remain; without it, so do the activations that they saved.",
        confirm="The kept tensor has a `grad_fn`.",
        fix="Keep `loss.item()` or `loss.detach()`, and update statistics under `torch.no_grad()`.",
        cost="`.item()` waits for the GPU; `.detach()` does not.",
        bad_advice="`del loss` removes one name, and the total still refers to the graph.",
    ),
    _entry(
        id="kept-worker-batches",
        title="Batches from workers are kept",
        symptom="Shared memory and open files grow until `Too many open files` or a bus error. RSS may show nothing.",
        cause="A worker hands each tensor over in its own block of shared memory, with its own file descriptor. "
        "Both last as long as the tensor, or any view of it, does.",
        confirm="`tensor.is_shared()` is true, and `ls /proc/PID/fd | wc -l` climbs.",
        fix="Keep `tensor.clone()`, and empty the collection when it has been used.",
        cost="The clones still take ordinary memory.",
        bad_advice="A higher `ulimit -n`, a larger `--shm-size` and the `file_system` strategy only postpone it.",
    ),
    _entry(
        id="pinned-memory",
        title="Pinned host memory grows",
        symptom="Shared memory grows in a process that has no workers, and no file in `/dev/shm` accounts for it.",
        cause="CUDA maps pinned pages as shared memory. A kept batch keeps its block, and PyTorch caches each freed "
        "block at a size rounded up to a power of two.",
        confirm="`tensor.is_pinned()` is true, or `torch.cuda.host_memory_stats()` climbs.",
        fix="Keep `tensor.clone()`, and pad batches to a few sizes, or turn `pin_memory` off.",
        cost="Copies from ordinary memory to the GPU cannot overlap with other work.",
    ),
    _entry(
        id="piled-up-hooks",
        title="A hook or handler is registered again and again",
        symptom="Memory grows and each step is slower than the last, or each log line appears more often.",
        cause="Registering adds to a list, and replaces nothing. Each old hook still runs, and keeps its closure.",
        confirm="Print `len(module._forward_hooks)` or `len(logger.handlers)`.",
        fix="Register once before the loop, or call `handle.remove()` or `logger.removeHandler` after each use.",
    ),
    _entry(
        id="open-figures",
        title="Figures are never closed",
        symptom="Memory grows with each plot, and matplotlib warns that more than 20 figures are open.",
        cause="pyplot keeps every figure that it creates until it is closed.",
        confirm="Print `len(plt.get_fignums())`.",
        fix="Call `plt.close(fig)`, or create a `matplotlib.figure.Figure` directly.",
        bad_advice="`plt.clf()` and `del fig` leave the figure registered.",
    ),
    _entry(
        id="open-files",
        title="Files are opened and never closed",
        symptom="The number of open files climbs until `Too many open files`.",
        cause="Something keeps each file, memory map, socket or decoder that it opens.",
        confirm="`ls -l /proc/PID/fd` shows which files they are.",
        fix="Open them in a `with` block, or keep a small `lru_cache` of recent ones.",
        bad_advice="A higher `ulimit -n` only postpones it.",
    ),
    _entry(
        id="abandoned-threads",
        title="Background threads are started and never end",
        symptom="Memory, threads and often worker processes go up by a step at each epoch.",
        cause="A prefetch thread waits for ever to put a batch into a queue that nobody reads any more. It keeps the "
        "queue, the loader's iterator and so its workers alive.",
        confirm="`threading.active_count()` and the number of child processes rise each epoch.",
        fix="Use one thread and one iterator for the whole run, or signal the thread to stop and join it.",
        bad_advice="A shorter queue, such as `max_prefetch=1`, makes each step smaller and leaves the workers. "
        "`daemon=True` matters only when the program exits.",
    ),
    _entry(
        id="abandoned-workers",
        title="Old worker processes are kept alive",
        symptom="The number of processes rises each epoch.",
        cause="A DataLoader's workers last until its iterator is exhausted or dropped; a pool's, until it is closed.",
        confirm="Count the children with `pstree PID`.",
        fix="Create the iterator or pool once, or drop the old one before making the next.",
    ),
    _entry(
        id="cycled-loader",
        title="`itertools.cycle` stores a whole epoch",
        symptom="Memory grows by one batch each step for the whole first pass over the data.",
        cause="`cycle` saves every item so that it can replay them. Later passes repeat the first one's order and "
        "augmentations.",
        confirm="The growth per step equals the size of a batch.",
        fix="Write a generator: `while True: yield from loader`.",
        cost="Workers restart at each pass unless they are persistent.",
    ),
    _entry(
        id="kernel-cache",
        title="A compiled kernel is kept for each input shape",
        symptom="Host memory climbs for hundreds of steps when image sizes or sequence lengths vary.",
        cause="oneDNN compiles convolutions and some other operations for each shape, and PyTorch and oneDNN each "
        "keep the last 1,024. On a GPU, PyTorch keeps 10,000 of cuDNN's plans in host memory.",
        confirm="The growth goes away with fixed shapes, or with both caches turned down.",
        fix="Pad or round to a few sizes, or set `ONEDNN_PRIMITIVE_CACHE_CAPACITY` and `LRU_CACHE_CAPACITY` lower. "
        "For cuDNN, lower `TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT`.",
        cost="A shape that is not in the cache is compiled again.",
    ),
    _entry(
        id="heap-fragmentation",
        title="Freed memory cannot be used again",
        symptom="RSS grows steadily while the objects that are kept add up to very little.",
        cause="A small allocation that is kept lands in the space that a large temporary one has just left. The rest "
        "of the hole is then too small for the next large one, and the heap grows instead.",
        confirm="The growth goes away with `MALLOC_MMAP_THRESHOLD_=65536`.",
        fix="Keep Python numbers, or write results into one preallocated tensor. Or set that variable, or preload "
        "jemalloc or tcmalloc.",
        cost="The threshold makes each large allocation a system call.",
        bad_advice="`gc.collect()` finds nothing, since the memory has already been freed.",
    ),
    _entry(
        id="filling-buffer",
        title="A preallocated buffer is being filled",
        symptom="RSS grows steadily although nothing is being allocated.",
        cause="`np.zeros` and `torch.empty` reserve addresses. Memory is taken a page at a time, on first write.",
        confirm="The growth stops at the buffer's `nbytes`.",
        fix="Nothing, if the whole buffer fits. Otherwise make it smaller, or give it a narrower dtype.",
    ),
    _entry(
        id="native-leak",
        title="Native code allocates and does not free",
        symptom="Memory grows each step, and no Python object grows with it.",
        cause="A C library returned memory or a handle that the caller must release, or leaks it by itself.",
        confirm="Call the line shown in a loop of its own. `memray run --native` gives the C stack.",
        fix="Call the library's `free`, `close` or `release`, or upgrade it.",
        bad_advice="tracemalloc cannot see it. Workers that are replaced each epoch hide it, until epochs get longer.",
    ),
    _entry(
        id="garbage-cycles",
        title="Reference cycles wait for the garbage collector",
        symptom="Memory grows for a long time and then drops, or the job dies first.",
        cause="Objects that refer to each other are freed only by the collector. It is triggered by numbers of "
        "objects, and knows nothing of the large tensors that they hold.",
        confirm="`gc.collect()` frees it.",
        fix="Break the cycle, or call `gc.collect()` every few hundred steps.",
        cost="A full collection takes about a tenth of a second with torch imported.",
    ),
    _entry(
        id="gpu-cache-growth",
        title="PyTorch's GPU cache grows, and no tensors are kept",
        symptom="`nvidia-smi` climbs while `torch.cuda.memory_allocated()` between steps stays level.",
        cause="Freed blocks are kept for reuse. When sizes vary the old ones often do not fit, and more are added.",
        confirm="Reserved memory rises and allocated memory does not.",
        fix="None, unless the card is shared or runs out. Then use `expandable_segments:True` or fewer sizes.",
        bad_advice="`torch.cuda.empty_cache()` at every step lowers the figure and slows the job.",
        lesson="03_allocator_cache",
    ),
    _entry(
        id="unnamed-growth",
        title="Memory grew, and its holder is not known",
        symptom="The curve rises, and nothing that could be inspected rises with it.",
        cause="The job was watched from outside, or the memory lies deep in a library or in native code.",
        confirm="Watch the loader alone, then with the step, to see which one grows. Watch longer to see if it stops.",
        fix="Find the holder first.",
    ),
]
