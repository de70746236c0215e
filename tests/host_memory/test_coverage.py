"""What a run covers: the end of a long epoch, periodic code, and the same steps on any machine."""

import time
from dataclasses import replace

import pytest

from tests.host_memory.conftest import slow_except
from tests.host_memory.test_diagnosis import recording, tree
from tests.host_memory.test_scripts import notes, script
from trainkit.host_memory import trials
from trainkit.host_memory.diagnosis.rare_code import RareCode
from trainkit.host_memory.diagnosis.verdict import Diagnosis, diagnose
from trainkit.host_memory.following import Watched
from trainkit.host_memory.report import build
from trainkit.run.records import Job, JobRecord, RankRecord
from trainkit.units import MiB

PERIODIC = """
kept, step = [], 0
for epoch in range(1000):
    for x in batches(100):
        update(x)
        step += 1
        if step % 1000 == 0:
            {}
"""
LEAKS = {
    "every 1,000 steps": PERIODIC.format("kept.append(torch.ones(400_000))"),
    "every 20 epochs": """
        kept = []
        for epoch in range(1000):
            for x in batches(100):
                update(x)
            if (epoch + 1) % 20 == 0:
                kept.append(torch.ones(400_000))
        """,
    "after a long epoch": """
        kept = []
        for epoch in range(1000):
            for x in batches(500_000):
                update(x)
            for x in batches(100):
                kept.append(torch.ones(20_000))
        """,
    "after a stream": """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return itertools.repeat(torch.ones(8), 10**9)
        kept = []
        for epoch in range(1000):
            for x in DataLoader(Stream()):
                update(x)
            for x in batches(100):
                kept.append(torch.ones(100_000))
        """,
}


@pytest.mark.parametrize("case", slow_except(LEAKS, "every 1,000 steps", "after a long epoch"))
def test_a_leak_in_code_that_runs_rarely_is_found(case):
    report = script(LEAKS[case])
    assert (report.verdict, report.facts["growth"], report.facts["holder"]) == ("faulty", "leak", "kept"), report
    assert report.findings[0].locations[0].code.startswith("kept.append")
    assert (report.facts["bytes_per_step"] is not None) == (case == "after a long epoch")


@pytest.mark.slow
def test_the_patch_for_periodic_code_keeps_its_period():
    report = script(PERIODIC.format("kept.append(torch.ones(400_000)[:2])"), prove=True)
    fix = report.findings[0].fixes[0]
    assert fix.outcome == "works" and "[:2].clone()" in fix.edit, report
    assert "\n         if step % 1000 == 0:\n" in fix.facts["patch"]


@pytest.mark.slow
def test_a_leak_in_a_validation_that_lightning_delays_is_found():
    pytest.importorskip("lightning")
    report = script(
        """
        import lightning as L
        class Segmenter(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.net, self.masks = nn.Linear(8, 1), []
            def training_step(self, x):
                return self.net(x).mean()
            def validation_step(self, x):
                self.masks.append(torch.ones(50_000))
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        trainer = L.Trainer(max_epochs=500, check_val_every_n_epoch=50, logger=False, enable_progress_bar=False)
        trainer.fit(Segmenter(), batches(100), batches(20))
        """
    )
    assert (report.verdict, report.facts["holder"]) == ("faulty", "Segmenter.masks"), report


def test_periodic_code_that_keeps_little_is_healthy():
    report = script(PERIODIC.format("kept.append(torch.ones(50_000))"))
    assert report.verdict == "healthy" and "reach the periodic code in train.py, line 23" in notes(report), report


def test_periodic_code_that_cannot_run_early_is_not_checked():
    report = script(PERIODIC.format("kept.append(1 / (step // 1000))"))
    assert (report.verdict, report.findings) == ("inconclusive", []), report
    assert "the periodic code in train.py, line 23 was not checked" in report.questions[0].detail


def test_a_run_ends_at_the_same_step_however_slowly_its_records_are_read(monkeypatch):
    body = "kept = []\nfor x in batches(100_000):\n    update(x)\n    kept.append(torch.ones(10_000))"
    steps = script(body).facts["steps"]
    diagnose_ranks = trials.diagnose_ranks
    monkeypatch.setattr(trials, "diagnose_ranks", lambda *args, **kw: time.sleep(0.3) or diagnose_ranks(*args, **kw))
    assert script(body).facts["steps"] == steps


@pytest.mark.quick
@pytest.mark.parametrize(
    ("statement", "shortened"),
    [
        ("if step % 500 == 0: evaluate()", "if ((step) % 4 == 0): evaluate()"),
        ("if rank == 0 and i % 2000 == 1999: evaluate()", "if rank == 0 and ((i) % 4 == 0): evaluate()"),
        ("if not step % args.period: evaluate()", "if not ((step) % 4 != 0): evaluate()"),
        ("if (epoch + 1) % 5 != 0: continue", "if ((epoch + 1) % 1 != 0): continue"),
        ("if (step %\n 500 == 0): evaluate()", "if (((step) % 4 == 0\n)): evaluate()"),
        ("if step % 10 == 0: evaluate()", None),
        ("if step % 500 == 0: print(loss.item())", None),
        ("if width % heads != 0: pad()", None),
    ],
)
def test_only_periods_that_the_run_did_not_cover_are_shortened(statement, shortened):
    record = recording(lambda step: 0, source=f"while True:\n    {statement}\n")
    rare_code = RareCode(Watched(recordings={1: record}), diagnose(record))
    assert rare_code.shortened(record.sources) == ({"train.py": f"while True:\n    {shortened}\n"} if shortened else {})
    assert bool(rare_code.description) == bool(shortened)


@pytest.mark.quick
@pytest.mark.parametrize(("epochs", "verdict"), [(1, "inconclusive"), (2, "healthy")])
def test_a_run_that_was_ended_before_its_first_validation_is_not_healthy(epochs, verdict):
    record = recording(lambda step: 0, epochs=epochs)
    assert build(Watched(recordings={1: record}), diagnose(record)).verdict == verdict


SMALL, PEAKS = "leaks of less than 1 KiB per step, or 4 MiB in this run", "short peaks between two samples"
LATER = "code that runs rarely, or only after step 400"
ENDED = JobRecord(Job(), [RankRecord(0, 1, "finished", exit_code=0)], ending="exited")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("source", "run", "left_out"),
    [
        ("", {}, [LATER]),
        ("", {"record": ENDED}, []),
        ("", {"record": ENDED, "skip_after": 200}, ["the batches that were skipped"]),
        ("DataLoader(data, pin_memory=False)", {}, [LATER]),
        ("x.pin_memory()", {}, [LATER, "pinned memory, because no GPU was used"]),
        ("model.cuda()", {}, [LATER, "cuDNN's caches, because no GPU was used"]),
        ("", {"samples": [tree(1)]}, [LATER, "leaks of less than 64 MiB in child processes"]),
        (
            "",
            {"samples": [replace(tree(1), processes=tree(1).processes[:1], method="rss")]},
            [LATER, "shared memory and heap fragmentation, which this system cannot measure"],
        ),
    ],
)
def test_a_healthy_report_says_what_was_not_checked_in_this_run(source, run, left_out):
    record = recording(lambda step: 0, source=source)
    report = build(Watched(recordings={1: record}, **run), diagnose(record))
    assert (report.verdict, report.questions[0].left_out) == ("healthy", [SMALL, *left_out, PEAKS])
    assert "Not checked: leaks of less than 1 KiB" in repr(report)


def test_a_loader_that_pins_memory_without_a_gpu_is_not_fully_checked():
    body = "for _ in range(3):\n    for x in batches(50, pin_memory=bool(1)):\n        update(x)"
    assert "pinned memory, because no GPU was used" in script(body).questions[0].left_out


@pytest.mark.quick
@pytest.mark.parametrize(("size", "answer"), [(30 * MiB, "not checked"), (300 * MiB, "passed")])
def test_the_client_of_a_container_is_not_taken_for_a_healthy_job(size, answer):
    client = replace(tree(0).processes[0], own_bytes=size, rss_bytes=size)
    samples = [replace(tree(second), processes=[client]) for second in range(30)]
    (question,) = build(Watched(is_real=True, samples=samples, record=ENDED), Diagnosis("undecided")).questions
    assert question.answer == answer and "on another host" in " ".join([question.detail, *question.left_out])
