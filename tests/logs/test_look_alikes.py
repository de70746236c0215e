"""Pairs of messages that read alike, of which only one is a failure that trainkit knows."""

import pytest

import trainkit as tk
from tests.logs.messages import (
    IMPLICIT,
    NO_GRAD,
    NO_GRAPH,
    SHAPES,
    TORCH,
    UNFINISHED,
    WATCHDOG,
    ids,
    in_place,
    new_oom,
    torchrun_summary,
    traceback,
)

pytestmark = pytest.mark.quick

SEMLOCK = ("/usr/lib/python3.10/multiprocessing/synchronize.py", "__init__", "sl = _multiprocessing.SemLock(")
WORKER = (f"{TORCH}/utils/data/_utils/worker.py", "_worker_loop", "data = fetcher.fetch(index)")
METRIC = ("/srv/env/lib/python3.10/site-packages/torchmetrics/metric.py", "__init__", "raise ValueError(")
LAYER_NORM = "UserWarning: Error detected in NativeLayerNormBackward0. Traceback of forward call:\n"
SHARED = "RuntimeError: unable to open shared memory object </torch_41_907> in read-write mode"
SEGMENT = "NCCL WARN Error while creating shared memory segment /dev/shm/nccl-a1 (size 9637888)"
NO_MODULE = traceback("ModuleNotFoundError: No module named 'reef_kernels'")
VERIFY = (f"{TORCH}/distributed/utils.py", "_verify_param_shape_across_processes", "_verify_params_across_processes(")
GATHER = (f"{TORCH}/distributed/distributed_c10d.py", "all_gather_object", "input_tensor.resize_(max_object_size)")
TIMEOUT = WATCHDOG.format(0, "ALLREDUCE")
NO_PARAMS = "RuntimeError: DDP expects same model across all ranks, but Rank 0 has 9 params, while rank 1 has "
ILLEGAL = "CUDA error: an illegal memory access was encountered\n"
ABSURD = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory."
CAUGHT_OOM = new_oom(1, 24, 23, 0.1, 0.2).partition(": ")[2] + "\nhalving the batch\nstep 1 loss 0.9\n"
QUOTED_SOURCE = """\
RuntimeError                              Traceback (most recent call last)
File /srv/env/lib/python3.10/site-packages/torch/utils/data/dataloader.py:1146, in _try_get_data(self, timeout)
   1144 if "CUDA out of memory" in str(e):
   1145     raise RuntimeError('received 0 items of ancdata')
-> 1146     raise RuntimeError(f'DataLoader worker (pid(s) {pids_str}) exited unexpectedly') from e
   1147     raise ValueError("Unexpected keyword arguments: " + ",".join(arg for arg in kwargs))
   1148         "Too many open files. Communication with the"
   1149     # None of the inputs have requires_grad=True here

RuntimeError: DataLoader worker (pid(s) 77) exited unexpectedly
"""

UNKNOWN = {
    "torchmetrics keyword": traceback("ValueError: Unexpected keyword arguments: `num_classes`", METRIC),
    "torchmetrics keyword without backticks": "ValueError: Unexpected keyword arguments: num_classes",
    "keyword of another library": traceback("TypeError: Unexpected keyword arguments: hidden_states"),
    "keyword about saved checkpoints": traceback(
        "TypeError: save_checkpoint() got an unexpected keyword argument 'tag'"
    ),
    "keyword that starts alike": "TypeError: f() got an unexpected keyword argument 'gradient_checkpointing_ratio'",
    "harmless cache notice": "`use_cache=True` is incompatible with gradient checkpointing. Setting `use_cache=False`",
    "warning above another error": IMPLICIT + NO_GRAD + traceback(SHAPES),
    "warning above a bare wrapper": IMPLICIT + torchrun_summary((0, 1)),
    "detached loss": "--gradient_checkpointing False --lora_rank 8\n" + traceback(NO_GRAPH),
    "in-place weight matrix": traceback(in_place("FloatTensor [512, 64]", 3, 2), rank=0),
    "in-place after an optimizer step": traceback(in_place("FloatTensor [64]", 2, 1)),
    "in-place several versions on": traceback(in_place("FloatTensor [64]", 9, 3), rank=0),
    "in-place indices": traceback(in_place("LongTensor [64]", 4, 3)),
    "in-place LayerNorm weight": LAYER_NORM + traceback(in_place("FloatTensor [64]", 4, 3)),
    "timeout after a peer's error": traceback(SHAPES, rank=1) + WATCHDOG.format(0, "ALLREDUCE"),
    "timeout printed before a peer's error": WATCHDOG.format(0, "ALLREDUCE") + traceback(SHAPES, rank=1),
    "peer went away": traceback("RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer"),
    "Triton's shared memory": traceback("triton.OutOfResources: out of resource: shared memory, Required: 131072"),
    "out of memory in prose": "I got past the CUDA out of memory problem, but now:\n" + traceback("KeyError: 'mask'"),
    "another error in a reply": traceback(SHAPES) + "\nIs this like received 0 items of ancdata?",
    "driver will not start": traceback("RuntimeError: CUDA error: initialization error"),
    "worker terminated": traceback("RuntimeError: DataLoader worker (pid 9) is killed by signal: Terminated. "),
    "SIGKILL as clean-up": traceback(SHAPES, rank=0) + torchrun_summary((0, 1), [(1, -9)]),
    "container not OOM-killed": '"OOMKilled": false,',
    "killed in prose": "Killed it by hand, as the loss was flat. The next run was killed too.",
    "shared object missing": traceback(f"{SHARED}: No such file or directory (2)"),
    "shared object forbidden": traceback(f"{SHARED}: Permission denied (13)"),
    "NCCL may not open shared memory": f"NCCL WARN Call to shm_open failed : Permission denied\n{SEGMENT}",
    "NCCL cannot register shared memory": f"NCCL WARN Cuda failure 'invalid argument'\n{SEGMENT}",
    "kill after a fatal import": NO_MODULE + "srun: error: n1: task 1: Killed",
    "driver will not start beside a loader": "4 DataLoader workers\n"
    + traceback("RuntimeError: CUDA error: initialization error"),
    "in-place row without DDP": traceback(in_place("FloatTensor [1, 64]", 4, 3)),
    "warning above a stuck watchdog": NO_GRAD + "[Rank 0] ProcessGroupNCCL's watchdog got stuck for 480 seconds",
    "timeout after a kernel's assertion": "Loss.cu:250: thread: [0,0,0] Assertion `t >= 0` failed.\n" + TIMEOUT,
    "no parameters from a dead peer": traceback(SHAPES, rank=1) + traceback(f"{NO_PARAMS}inconsistent 0 params."),
    "absurd size from a dead peer": traceback(SHAPES, rank=1) + traceback(ABSURD, GATHER, rank=0),
    "Lightning's clean-up": "terminated with code -6. Forcefully terminating all other processes\nKilled",
    "srun's clean-up": "srun: error: n1: task 1: Exited with exit code 1\nsrun: error: n1: task 0: Killed",
    "worker killed on the way out": traceback(SHAPES)
    + "Exception ignored in: <function _MultiProcessingDataLoaderIter.__del__ at 0x7f>\n"
    + traceback("RuntimeError: DataLoader worker (pid 9) is killed by signal: Killed."),
    "out of memory that was survived": CAUGHT_OOM + traceback("KeyError: 'mask'"),
    "advice in another error": traceback("ValueError: The cache is too small. If you see CUDA out of memory, stop."),
    "comment in a script": "# avoids RuntimeError: received 0 items of ancdata\nraise_limit(4096)\n",
    "silenced warning": 'warnings.filterwarnings("ignore", message="None of the inputs have requires_grad")',
    "file watchers": "OSError: [Errno 24] inotify instance limit reached",
    "healthy log": "epoch 1 loss 0.52 error: 0.11\nepoch 2 loss 0.31 error: 0.08\n",
}
# Each reads like a lack of memory, a mismatch or a checkpoint's fault, and is another failure.
ANOTHER = {
    "cancelled job": (
        "stopped-from-outside",
        "*** STEP 8.0 ON n1 CANCELLED AT 2024-03-01T10:00:00 ***\nsrun: error: n1: task 0: Killed",
    ),
    "rendezvous timeout": (
        "process-group-setup",
        traceback("torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients"),
    ),
    "Apple GPU": (
        "cuda-oom-capacity",
        traceback("RuntimeError: MPS backend out of memory (MPS allocated: 9 GB). Tried to allocate 256 bytes on"),
    ),
    "Intel GPU": ("cuda-oom-capacity", traceback(new_oom(1, 16, 15, 0.1, 0.2, device="XPU"))),
    "cuBLAS": (
        "cuda-oom-capacity",
        traceback("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ),
    "worker segfault": (
        "worker-crashed",
        traceback("RuntimeError: DataLoader worker (pid 9) is killed by signal: Segmentation fault. "),
    ),
    "worker gone": ("worker-crashed", traceback("RuntimeError: DataLoader worker (pid(s) 9) exited unexpectedly")),
    "rank segfault": ("process-died", torchrun_summary((1, -11))),
    "time limit": (
        "stopped-from-outside",
        "slurmstepd: error: JOB 8 CANCELLED AT 10:00 DUE TO TIME LIMIT\nsrun: error: n1: task 0: Killed",
    ),
    "full disk": ("file-error", traceback("OSError: [Errno 28] No space left on device: '/data/epoch_3.pt'")),
    "full disk in a worker": ("file-error", traceback("OSError: [Errno 28] No space left on device", WORKER)),
    "source in a notebook's traceback": ("worker-crashed", QUOTED_SOURCE),
    "warning above a launcher's status": (
        "process-died",
        IMPLICIT + "[ERROR] ['python', 'fit.py'] exits with return code = -11",
    ),
    "warning above an IDE's status": (
        "process-died",
        IMPLICIT + "Process finished with exit code -1073741819 (0xC0000005)",
    ),
    "warning above an arithmetic trap": ("process-died", IMPLICIT + "Floating point exception (core dumped)"),
    "timeout after a segfault": (
        "process-died",
        "run.sh: line 3: 812 Segmentation fault      python fit.py\n" + TIMEOUT,
    ),
    "timeout after an illegal access": (
        "cuda-kernel-fault",
        f"[rank1]:[E] watchdog thread terminated with exception: {ILLEGAL}{TIMEOUT}",
    ),
    "timeout after a network fault": (
        "nccl-setup",
        "n1:8:9 [0] NCCL WARN NET/IB : Got completion with error 12\n" + TIMEOUT,
    ),
    "kill after an interrupt": ("stopped-from-outside", traceback("KeyboardInterrupt") + "Killed"),
}
KNOWN = {
    "checkpoint-kwarg": [
        "ValueError: Unexpected keyword arguments: attention_mask",
        "ValueError: Unexpected keyword arguments: usereentrant",
        "TypeError: _set_gradient_checkpointing() got an unexpected keyword argument 'enable'",
        "TypeError: checkpoint() got an unexpected keyword argument 'use_reentrant'",
        "TypeError: checkpoint_sequential() got an unexpected keyword argument 'mask'",
        "ValueError: Some arguments are not used by the HfArgumentParser: ['--gradient_checkpointing_kwargs']",
    ],
    "checkpoint-implicit-reentrant": ["UserWarning: use_reentrant will be updated to be False"],
    "checkpoint-recompute-mismatch": ["CheckpointError: A different number of tensors was saved during ..."],
    "checkpoint-no-grad": [
        "This began when I enabled gradient checkpointing for LoRA.\n" + traceback(NO_GRAPH),
        IMPLICIT + NO_GRAD,
        '  warnings.warn("None of the inputs have requires_grad=True. Gradients will be None")',
        "INFO skipping fused kernels: ImportError: no module\n" + NO_GRAD,
        NO_GRAD + traceback(NO_GRAPH, rank=2),
        "LoraConfig(r=8), gradient_checkpointing=True\n" + traceback(NO_GRAPH),
    ],
    "checkpoint-unsupported": ["ValueError: ReefModel does not support gradient checkpointing."],
    "checkpoint-autograd-grad": ["RuntimeError: Checkpointing is not compatible with .grad(), please use .backward()"],
    "ddp-ready-twice": [
        "RuntimeError: Expected to mark a variable ready only on",
        "Parameter at index 3 has been marked as ready twice",
        "... proj.weight has been marked as ready twice",
    ],
    "ddp-unused-params": [
        UNFINISHED,
        "Parameter indices which did not receive grad for rank 0: 4 5",
        "which particular parameters did not receive gradient on this rank\n" + torchrun_summary((0, 1)),
    ],
    "ddp-static-graph-changed": [f"# {UNFINISHED}\n\n{UNFINISHED}This error indicates that your training gr"],
    "ddp-inplace-buffer": [
        traceback(in_place("FloatTensor [64]", 4, 3)),
        traceback(in_place("LongTensor [1, 128]", 3, 2), rank=0),
        traceback(in_place("FloatTensor [1, 64]", 3, 2), rank=0),
        traceback(in_place("FloatTensor [64]", 4, 3).replace("[torch", "torch")),
    ],
    "ddp-rank-mismatch": [
        "frame #1: c10d::ProcessGroupNCCL::WorkNCCL::checkTimeout(std::optional<long>) + 0x1d2",
        TIMEOUT + traceback(ABSURD, GATHER, rank=1),
        TIMEOUT + "[rank1]:[E] ProcessGroupNCCL's watchdog got stuck for 480 seconds\n" + torchrun_summary((0, -6)),
        traceback(f"{NO_PARAMS}inconsistent 0 params.", VERIFY, rank=0),
        traceback(SHAPES, rank=1) + traceback(f"{NO_PARAMS}inconsistent 7 params.", rank=0),
        "ImportError: optional kernels are missing\n" + "step\n" * 400 + WATCHDOG.format(0, "ALLREDUCE"),
        "WorkNCCL(OpType=BROADCAST, Timeout(ms)=60000) ran for 60004 milliseconds before timing out.",
        "RuntimeError: Application timeout caused pair closure",
        WATCHDOG.format(0, "ALLREDUCE") + traceback("RuntimeError: worker is killed by signal: Terminated.", rank=1),
        "what():  [enforce fail at pair.cc:446] op.preamble.length <= op.nbytes. 800 vs 4",
        "RuntimeError: [unbound_buffer.cc:81] Timed out waiting 1800000ms for recv operation to complete",
        "Detected mismatch between collectives on ranks. Rank 0 is running inconsistent collective: BARRIER",
    ],
    "cuda-oom-capacity": [
        "cuda out of memory",
        CAUGHT_OOM,
        traceback(ABSURD, GATHER),
        "OutOfMemoryError: HIP out of memory. Tried to allocate 40.00 GiB\nGPU 0 has a total capacity of 32.00 GiB",
        "RuntimeError: CUDA driver error: out of memory",
        "THCudaCheck FAIL file=THCStorage.cu line=58 error=2 : out of memory",
        traceback(new_oom(0.1, 4, 2.5, 0.02, 0.1, own=0, listed=[3.9])),
        "torch.OutOfMemoryError: Allocation on device ",
        "RuntimeError: cuda runtime error (2) : out of memory at THCCachingHostAllocator.cpp:278",
        "Tried to allocate 24.00 MiB (GPU 0; 3.82 GiB total capacity; 2.91 GiB already allocated; 6.50 MiB free",
    ],
    "cuda-fork": [
        "# RuntimeError: Cannot re-initialize CUDA in forked subprocess\n\nimport torch\n",
        "what():  profiler_cuda.cpp:22: initialization error\nRuntimeError: worker is killed by signal: Aborted.",
        "what():  CUDA error: initialization error\n" + traceback("RuntimeError: worker is killed by signal: Aborted."),
        traceback("RuntimeError: CUDA error: initialization error", WORKER),
        traceback("RuntimeError: CUDA error (3): initialization error", WORKER),
        "THCudaCheck FAIL error=3 : initialization error\nCaught RuntimeError in DataLoader worker process 0.",
        "Process ForkPoolWorker-1:\n" + traceback("RuntimeError: CUDA error: initialization error"),
    ],
    "host-oom-kill": [
        "epoch 3:  9%|▉  | 9/100 [00:06<01:01,  1.49it/s]Killed",
        "epoch 3\n已杀死\n",
        NO_MODULE + "epoch 1 loss 0.9\nKilled",
        "Your session crashed after using all available RAM.",
        "Your notebook tried to allocate more memory than is available.",
        "slurmstepd: error: Job 81 exceeded memory limit (4100 > 4096), being killed",
        "The job exits with return code -9",
        "OSError: [Errno 12] Cannot allocate memory\nRuntimeError: DataLoader worker is killed by signal: Killed.",
        "run.sh: line 4: 81234 Killed                  python fit.py",
        "slurmstepd: error: Detected 1 oom_kill event in StepId=81.batch.",
        "[51.2] Out of memory: Killed process 4100 (python) total-vm:9kB",
        "torch.multiprocessing.spawn.ProcessExitedException: process 2 terminated with signal SIGKILL",
        "subprocess.CalledProcessError: Command '['python']' died with <Signals.SIGKILL: 9>.",
        "[ERROR] [launch.py:321:sigkill_handler] ['python', 'fit.py'] exits with return code = -9",
        traceback("RuntimeError: Connection reset by peer", rank=0) + torchrun_summary((1, -9)),
    ],
    "host-alloc-failed": [
        "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 80000000000 bytes.",
        "RuntimeError: unable to mmap 64 bytes from file </torch_41_907>: Cannot allocate memory (12)",
        "numpy.core._exceptions._ArrayMemoryError: Unable to allocate 74.5 GiB for an array",
        traceback("MemoryError"),
    ],
    "shm-exhausted": [
        traceback("OSError: [Errno 28] No space left on device", SEMLOCK),
        "RuntimeError: unable to write to file </torch_41_907>",
        "RuntimeError: unable to write to file \n",
        f"{SHARED}: No space left on device (28)",
        SEGMENT,
        f"NCCL WARN Call to posix_fallocate failed : No space left on device\n{SEGMENT}",
        "RuntimeError: unable to allocate shared memory(shm) for file </torch_41_907>: Success (0)",
        "RuntimeError: Couldn't open shared file mapping: <torch_41_907>, error code: <1455>",
        torchrun_summary((0, -7)),
        "subprocess.CalledProcessError: Command '['python', 'train.py']' died with <Signals.SIGBUS: 7>.",
        "NCCL INFO Init START\n[n1:81:0:81] Caught signal 7 (Bus error: nonexistent physical address)",
    ],
    "fd-exhausted": [
        traceback(SHAPES) + "OSError: Too many open files\n\nOthers see received 0 items of ancdata.",
        SHARED,
        "OSError: [Errno 24] Zu viele offene Dateien",
        traceback("OSError: [Errno 24] Too many open files: 'a.png'"),
    ],
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_look_alike_is_not_recognised(name):
    report = tk.explain(UNKNOWN[name])
    assert (report.verdict, ids(report)) == ("inconclusive", [])
    assert report.summary.startswith("Not recognised")


@pytest.mark.parametrize("name", ANOTHER)
def test_a_look_alike_is_taken_for_what_it_is(name):
    id, text = ANOTHER[name]
    assert ids(tk.explain(text))[:1] == [id]


@pytest.mark.parametrize(
    ("id", "text"), [(id, text) for id, texts in KNOWN.items() for text in texts], ids=lambda v: v[:30]
)
def test_other_wordings_are_recognised(id, text):
    assert ids(tk.explain(text))[:1] == [id]


def test_an_unknown_failure_shows_the_exception_behind_the_wrapper():
    report = tk.explain(IMPLICIT + traceback("reef.TrialAborted: wide-b", rank=1) + torchrun_summary((1, 1)))
    assert report.facts["last_exception"] == "reef.TrialAborted: wide-b"
    assert "from rank 1" in repr(report) and "probably not the cause" in repr(report)


@pytest.mark.parametrize(
    "message",
    [
        "torch.multiprocessing.spawn.ProcessExitedException: process 0 terminated with exit code 1",
        "RuntimeError: Assertion `pitch > 0` failed.",
    ],
)
def test_a_native_failure_inside_an_exception_is_shown_with_it(message):
    assert tk.explain(traceback(message)).facts["last_exception"] == message.strip()


def test_a_near_miss_says_why_it_is_one():
    assert "set_detect_anomaly" in repr(tk.explain(UNKNOWN["in-place weight matrix"]))
    assert "earlier kernel" in repr(tk.explain(traceback("RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED")))
