"""A symptom, a notice or one line of a message, as people type or paste them."""

import pytest

import trainkit as tk
from tests.logs.messages import SHAPES, ids, torchrun_summary, traceback
from trainkit.report import catalog


@pytest.mark.parametrize(
    ("words", "id", "lesson", "verb"),
    [
        ("marked as ready twice", "ddp-ready-twice", "02_marked_ready_twice", "check"),
        ("Bus error", "shm-exhausted", "04_dataloader_leak", "watch"),
        ("Why does my RAM keep growing in every epoch?", "unnamed-growth", "04_dataloader_leak", "watch"),
        ("GPU memory climbs from step to step", "cuda-memory-growth", "03_allocator_cache", "fit"),
    ],
)
def test_a_symptom_leads_to_its_lesson_and_a_verb(words, id, lesson, verb):
    report = tk.explain(words)
    assert (report.verdict, ids(report), catalog.entries()[id].lesson) == ("inconclusive", [id], lesson)
    assert report.findings[0].fixes[0].edit.startswith(f"trainkit {verb} -- ")


@pytest.mark.parametrize(
    ("notice", "id"),
    [
        ("总线错误 (核心已转储)", "shm-exhausted"),
        ("已被杀死", "host-oom-kill"),
        ("train.sh: Zeile 4: 812 Getötet                python train.py", "host-oom-kill"),
        ("OSError: [WinError 1455] 页面文件太小", "host-alloc-failed"),
    ],
)
def test_a_notice_in_another_language_counts_as_in_english(notice, id):
    assert ids(tk.explain(f"epoch 1 step 9 loss 0.41\n{notice}\n")) == [id]


@pytest.mark.parametrize(
    "message",
    [
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":844, please report a bug',
        "MPS backend out of memory (MPS allocated: 17.50 GB, other allocations: 0.50 GB, max allowed: 18.13 GB).",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_running_out_of_memory_is_known_by_its_other_names(message):
    assert ids(tk.explain(traceback(f"RuntimeError: {message}"))) == ["cuda-oom-capacity"]


def test_one_exception_on_several_ranks_is_shown_once():
    report = tk.explain("".join(traceback(SHAPES, rank=rank) for rank in range(4)) + torchrun_summary((0, 1)))
    assert (repr(report).count(SHAPES), report.facts["ranks"]) == (1, [0, 1, 2, 3])
