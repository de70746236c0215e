"""A symptom, a notice or one line of a message, as people type or paste them."""

import pytest

import trainkit as tk
from tests.logs.messages import SHAPES, ids, torchrun_summary, traceback
from trainkit.report import catalog
from trainkit.views.text import render_short


@pytest.mark.parametrize(
    ("words", "id", "lesson", "verb"),
    [
        ("marked as ready twice", "ddp-ready-twice", "02_marked_ready_twice", "check"),
        ("Bus error", "shm-exhausted", "04_dataloader_leak", "watch"),
        ("Why does my RAM keep growing in every epoch?", "unnamed-growth", "04_dataloader_leak", "watch"),
        ("GPU memory climbs from step to step", "cuda-memory-growth", "03_allocator_cache", "fit"),
        ("训练时内存一直增长", "unnamed-growth", "04_dataloader_leak", "watch"),
        ("训练/验证时RAM越来越大", "unnamed-growth", "04_dataloader_leak", "watch"),
        ("显存持续增长", "cuda-memory-growth", "03_allocator_cache", "fit"),
        ("每个epoch之后GPU内存都会增加", "cuda-memory-growth", "03_allocator_cache", "fit"),
        ("nvidia-smi显示的显存比日志里的大", "cuda-smi-gap", "03_allocator_cache", "fit"),
        ("显存不足", "cuda-oom-capacity", "03_allocator_cache", "fit"),
        ("多卡训练卡住不动", "ddp-rank-mismatch", "02_marked_ready_twice", "check"),
    ],
)
def test_a_symptom_leads_to_its_lesson_and_a_verb(words, id, lesson, verb):
    report = tk.explain(words)
    assert (report.verdict, ids(report), catalog.entries()[id].lesson) == ("inconclusive", [id], lesson)
    assert f"Lesson {int(lesson[:2])} " in render_short(report) and f"trainkit {verb} -- " in render_short(report)


@pytest.mark.parametrize("words", ["显存占用很稳定", "学习率一直增长", "The loss keeps growing"])
def test_words_that_are_no_symptom_are_not_recognised(words):
    assert ids(tk.explain(words)) == []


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
    assert (render_short(report).count(SHAPES), report.facts["ranks"]) == (1, [0, 1, 2, 3])


def test_the_short_report_of_an_unknown_exception_has_its_line_and_the_next_command():
    short = " ".join(render_short(tk.explain(traceback(SHAPES))).split())
    assert SHAPES in short and "`/srv/reef/fit.py`, line 12" in short and "trainkit check -- python fit.py" in short
