"""Real processes that die, explained by the path that every verb shares."""

import mmap
import os
import resource
import sys
import tempfile
import threading

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import trainkit as tk
from tests.logs.messages import IMPLICIT, NO_GRAD
from trainkit.logs import crashes
from trainkit.run.handle import Run
from trainkit.run.records import Job, JobRecord, RankRecord


def half_meets_float():
    nn.Linear(2, 2)(torch.ones(2, dtype=torch.float16))


def float_labels():
    nn.functional.nll_loss(torch.ones(2, 3), torch.ones(2))


def two_devices():
    torch.ones(2, device="meta") + torch.ones(2)


def backward_twice():
    loss = torch.ones(2, requires_grad=True).exp().sum()
    loss.backward()
    loss.backward()


def no_group():
    torch.distributed.destroy_process_group()
    torch.distributed.all_reduce(torch.ones(1))


def ragged_batch():
    list(DataLoader([torch.ones(2), torch.ones(3)], batch_size=2))


def save_into_nothing():
    torch.save({}, "/no/such/folder/last.pt")


def load_half_a_file():
    import io

    torch.save(torch.ones(999), whole := io.BytesIO())
    torch.load(io.BytesIO(whole.getvalue()[:900]))


def full_disk():
    with open("/dev/full", "w") as file:
        file.write("x")


def no_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    return [os.open(os.devnull, os.O_RDONLY) for _ in range(100)]


def no_threads():
    threading.stack_size(1 << 47)  # root is exempt from `ulimit -u`, and this gives the same refusal
    threading.Thread(target=print).start()


def kept_batches_take_the_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    return [torch.ones(1).share_memory_() for _ in range(100)]


def shared_memory_cannot_grow():
    """Touching a page that the memory's file cannot back is what a full /dev/shm leads to."""
    with tempfile.TemporaryFile() as file:
        file.truncate(4096)
        memory = mmap.mmap(file.fileno(), 4096)
        file.truncate(0)
        memory[0] = 1


def no_cpu_time():
    resource.setrlimit(resource.RLIMIT_CPU, (1, 30))
    while True:
        pass


@pytest.mark.parametrize(
    ("fn", "id", "verdict"),
    [
        (half_meets_float, "dtype-mismatch", "faulty"),
        (float_labels, "dtype-mismatch", "faulty"),
        (two_devices, "device-mismatch", "faulty"),
        (backward_twice, "backward-twice", "faulty"),
        (no_group, "process-group-setup", "faulty"),
        (ragged_batch, "dataset-error", "faulty"),
        (save_into_nothing, "file-error", "faulty"),
        (load_half_a_file, "file-error", "faulty"),
        (no_descriptors, "fd-exhausted", "inconclusive"),
        (kept_batches_take_the_descriptors, "fd-exhausted", "inconclusive"),
        (shared_memory_cannot_grow, "shm-exhausted", "inconclusive"),
        (no_cpu_time, "machine-limit", "inconclusive"),
        (no_threads, "machine-limit", "inconclusive"),
        pytest.param(
            full_disk,
            "file-error",
            "inconclusive",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="/dev/full"),
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_run_that_dies_is_named_and_a_limit_is_not_the_users_fault(fn, id, verdict):
    report = tk.launch(fn, ranks=1, device="cpu").wait()
    assert (report.findings[0].id, report.verdict) == (id, verdict), report


def test_a_bad_sample_is_shown_at_its_line_in_the_worker():
    def load():
        def collate(batch):
            return batch[5]

        list(DataLoader([1], num_workers=1, collate_fn=collate, multiprocessing_context="fork"))

    (finding,) = tk.launch(load, ranks=1, device="cpu").wait().findings
    assert (finding.id, finding.locations[0].code) == ("dataset-error", "return batch[5]")


def diagnosed(script, tmp_path):
    (tmp_path / "job.py").write_text(script)

    def drive(session):
        findings = crashes.diagnose(session.run(Job(command=(sys.executable, str(tmp_path / "job.py")))))
        return tk.Report("launch", crashes.verdict_for(findings), "", findings=findings)

    return Run(drive, verb="launch").wait()


@pytest.mark.parametrize(
    "printed",
    [
        IMPLICIT,
        NO_GRAD,
        "WARNING: CUDA out of memory, skipping\n",
        "cuda out of memory",
        "net.py:3: UserWarning: this kernel can end in a Segmentation fault\n",
        "WARNING:root:pthread_create failed, going on with one thread\n",
        "WARNING:root:retrying after: Timed out waiting 1000ms for recv operation to complete\n",
    ],
)
def test_a_warning_is_never_the_cause_of_a_death(printed, tmp_path):
    (finding,) = diagnosed(f"print({printed!r})\nraise SystemExit(2)", tmp_path).findings
    assert (finding.id, finding.facts["exit_code"]) == ("process-died", 2)


def test_a_command_that_raises_is_headed_by_its_exception(tmp_path):
    (finding,) = diagnosed(f"print({NO_GRAD!r}, flush=True)\n{{}}['mask']", tmp_path).findings
    assert (finding.id, finding.headline, finding.locations[0].line) == ("user-error", "KeyError: 'mask'", 2)


def test_a_limit_that_native_code_or_the_supervisor_met_is_named():
    rank = RankRecord(0, state="failed", exit_code=1)
    rank.output = "\nlibgomp: Thread creation failed: Resource temporarily unavailable\n"
    lost = JobRecord(Job(), [RankRecord(0)], "lost", problem="[Errno 28] No space left on device")
    for record, id in ((JobRecord(Job(), [rank], "exited"), "machine-limit"), (lost, "file-error")):
        findings = crashes.diagnose(record)
        assert (findings[0].id, crashes.verdict_for(findings)) == (id, "inconclusive")
