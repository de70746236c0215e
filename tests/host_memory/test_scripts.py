"""Looking inside a script or a command as it is."""

import json
import subprocess
import sys
import textwrap

import pytest

import trainkit as tk
from tests.host_memory.conftest import needs_pss, slow_except
from trainkit.run.source import Source
from trainkit.units import KiB, MiB

HEAD = """\
import itertools, os, sys, time
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader
torch.set_num_threads(1)
model = nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def update(x):
    loss = model(x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss
def batches(count, **options):
    return DataLoader(torch.ones(count, 8), **options)
"""


def script(body, **options):
    return tk.watch(Source(HEAD + textwrap.dedent(body), "train.py"), **{"prove": False} | options).wait()


def command(folder, body, launcher=(), **options):
    (folder / "train.py").write_text(HEAD + textwrap.dedent(body))
    return tk.watch(command=[sys.executable, *launcher, folder / "train.py"], **options).wait()


def notes(report):
    return " ".join(getattr(exhibit, "text", "") for exhibit in report.exhibits)


# script: growth, first name, the line blamed, phase
HOLDERS = {
    "a running function's variable, passed on under another name": (
        """
        def run_epoch(history):
            for x in batches(100):
                update(x)
                history.append(torch.ones(10_000))
        def main():
            kept = []
            for _ in range(4):
                run_epoch(kept)
        main()
        """,
        ("leak", "main.kept", "history.append", None),
    ),
    "a list of losses, and not the variable that each came from": (
        """
        losses = []
        for x in batches(400):
            loss = update(x)
            loss = loss / 2
            losses.append(loss)
        """,
        ("leak", "losses", "losses.append", None),
    ),
    "a total of losses": (
        """
        total = 0
        for x in batches(400):
            loss = update(x)
            total += loss
        """,
        ("leak", "total", "total += loss", None),
    ),
    "no DataLoader": (
        """
        kept = {}
        for step in range(400):
            update(torch.ones(8))
            if step % 2 == 0:
                kept[step] = torch.ones(20_000)
        """,
        ("leak", "kept", "kept[step]", None),
    ),
    "validation only": (
        """
        masks = []
        for _ in range(4):
            for x in batches(150):
                update(x)
            for x in batches(30):
                masks.append(torch.ones(50_000))
        """,
        ("leak", "masks", "masks.append", "validation"),
    ),
    "training only, with a long validation last": (
        """
        masks = []
        for _ in range(2):
            for x in batches(100):
                update(x)
                masks.append(torch.ones(50_000))
            for x in batches(400):
                pass
        """,
        ("leak", "masks", "masks.append", "training"),
    ),
    "graphs that validation keeps until it ends": (
        """
        def validate():
            total = 0
            for x in batches(100):
                total += (model(x) * torch.ones(200_000)).mean()
        for _ in range(3):
            for x in batches(30):
                update(x)
            validate()
        """,
        ("bounded", "validate.total", "total +=", "validation"),
    ),
    "a list that each epoch makes anew, before the first has ended": (
        """
        for _ in range(5):
            outputs = []
            for index, x in enumerate(batches(2000)):
                update(x)
                outputs.append(torch.ones(10_000))
                if index == 400:
                    sys.exit()
        """,
        ("bounded", "outputs", "outputs.append", None),
    ),
}


@pytest.mark.parametrize("case", slow_except(HOLDERS, "no DataLoader", "validation only", "a total of losses"))
def test_the_holder_in_a_script_is_named(case):
    body, (growth, name, line, phase) = HOLDERS[case]
    report = script(body, epochs=100)
    root = report.findings[0]
    assert (report.facts["growth"], root.names[0], report.facts["phase"]) == (growth, name, phase), root.detail
    assert line in root.locations[0].code and len(report.findings) == 1, report


def test_what_validation_keeps_and_clears_is_flat():
    report = script(
        """
        outputs = []
        for _ in range(6):
            for x in batches(40):
                update(x)
            outputs.clear()
            with torch.no_grad():
                for x in batches(40):
                    outputs.append(torch.ones(100_000))
        """
    )
    assert (report.verdict, report.facts["growth"]) == ("healthy", "flat"), report
    assert "training and validation" in report.summary


@needs_pss
@pytest.mark.slow
def test_garbage_in_a_script_is_not_called_a_native_leak():
    report = script(
        """
        import gc
        gc.disable()  # as between its rare full collections
        while True:
            for x in batches(200):
                update(x)
                sample = [torch.ones(10_000)]
                sample.append(sample)
        """,
        epochs=4,
    )
    assert report.findings[0].id == "garbage-cycles", report


def test_batches_that_are_drawn_ahead_are_not_taken_for_validation():
    report = script(
        """
        loader = batches(80)
        for _ in range(4):
            drawn = iter(loader)
            while group := list(itertools.islice(drawn, 4)):
                [update(x) for x in group]
        """
    )
    assert report.facts["epochs"] >= 3 and "validation" not in report.summary, report


def test_a_pasted_script_runs_its_cuda_code_here_and_changes_no_file(tmp_path):
    (tmp_path / "best.pt").write_text("weeks of training")
    report = script(
        f"""
        model.cuda()
        while True:
            for x in batches(100):
                update(x.to("cuda:0"))
            torch.save(model.state_dict(), {str(tmp_path / "best.pt")!r})
        """
    )
    assert report.verdict == "healthy" and "temporary copy" in notes(report), report
    assert (tmp_path / "best.pt").read_text() == "weeks of training"


def test_a_script_that_crashes_is_headed_by_the_crash():
    report = script("update(torch.ones(8))\nmodle.eval()")
    assert report.summary.startswith("The job failed") and "NameError" in report.summary
    assert report.findings[0].locations[0].code == "modle.eval()"


@pytest.mark.slow
def test_an_installed_librarys_own_table_is_named_with_the_line_that_calls_it(tmp_path):
    (library := tmp_path / "site-packages" / "tally").mkdir(parents=True)
    (library / "__init__.py").write_text("from tally.store import remember\n")
    (library / "store.py").write_text("_SEEN = []\ndef remember(value):\n    _SEEN.append(value)\n")
    body = "import tally\nfor x in batches(400):\n    update(x)\n    tally.remember(torch.ones(20_000))"
    report = command(tmp_path, body, env={"PYTHONPATH": str(library.parent)})
    assert (report.facts["growth"], report.facts["holder"]) == ("leak", "tally.store._SEEN"), report
    assert [at.code[:14] for at in report.findings[0].locations] == ["tally.remember", "_SEEN.append(v"]


@pytest.mark.slow
def test_a_lightning_modules_list_is_found_through_a_trainer_that_has_no_name():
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
            def on_validation_epoch_end(self):
                self.log("mean", self.masks[-1].mean())
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        L.Trainer(max_epochs=6, logger=False, enable_progress_bar=False).fit(Segmenter(), batches(20), batches(20))
        """,
        prove=True,
    )
    assert (report.facts["holder"], report.facts["phase"]) == ("Segmenter.masks", "validation"), report
    fix = report.findings[0].fixes[0]
    assert fix.outcome == "works" and "\n+        self.masks.clear()\n" in fix.edit


SPAWNED_RANKS = """
import collections
class Crops(torch.utils.data.Dataset):
    def __init__(self):
        self.pool = collections.deque(maxlen=5000)
    def __len__(self):
        return 50_000
    def __getitem__(self, index):
        self.pool.append(torch.ones(10_000)[:8])
        return torch.ones(8)
def train(rank):
    dist.init_process_group("gloo", f"file://{__file__}.store", rank=rank, world_size=2)
    loader = DataLoader(Crops(), 4, num_workers=1, multiprocessing_context="spawn")
    for x in itertools.islice(loader, 200):
        update(x)
if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
"""


@pytest.mark.slow
def test_spawned_workers_of_spawned_ranks_are_merged(tmp_path):
    report = command(tmp_path, SPAWNED_RANKS)
    (finding,) = report.findings
    assert (finding.id, finding.names[0], finding.facts["ranks"]) == ("pinned-views", "Crops.pool", [0, 1]), report
    assert report.facts["ceiling_bytes"] == pytest.approx(2 * 5000 * 40_000, rel=0.05)
    assert {"rank 0", "rank 1"} <= set(report.facts["processes"]) and finding.fixes[0].outcome == "untested"


@needs_pss
@pytest.mark.slow
def test_a_real_jobs_native_leak_is_traced_without_a_second_run(tmp_path):
    body = """
        import ctypes
        libc = ctypes.CDLL(None)
        def main():
            for step in range(2000):
                update(torch.ones(8))
                libc.malloc(100_000)
                time.sleep(0.001)
        main()
        """
    report = command(tmp_path, body)
    assert (report.facts["growth"], report.findings[0].id) == ("leak", "native-leak"), report
    assert report.findings[0].locations[0].code == "libc.malloc(100_000)"


UNHARMED = """
import random, weakref
def main(width=3):
    settings = locals()
    return train(), sorted(settings)
def train():
    torch.manual_seed(0), random.seed(0), nn.init.normal_(model.weight), nn.init.zeros_(model.bias)
    freed = True
    for x in DataLoader(torch.rand(80, 8), shuffle=True):
        if x.sum() > 0 and "held" in dir(sys):
            held = None
            freed &= sys.held() is None
        held = torch.ones(3)
        sys.held = weakref.ref(held)
        update(x)
    loader = batches(4, num_workers=1, persistent_workers=True)
    [update(x) for x in loader]
    reference = weakref.ref(loader)
    del loader
    return model.weight.tolist(), random.random(), freed, reference() is None
open(sys.argv[0] + ".result", "w").write(repr(main()))
"""


@pytest.mark.slow
def test_a_watched_job_computes_and_frees_what_it_would_alone(tmp_path):
    assert command(tmp_path, UNHARMED).facts["steps"] >= 80
    watched = (tmp_path / "train.py.result").read_text()
    subprocess.run([sys.executable, tmp_path / "train.py"], check=True)
    assert watched == (tmp_path / "train.py.result").read_text() and "True, True" in watched


def test_an_observers_error_is_a_note_and_never_healthy(tmp_path):
    body = """
        sys.modules["trainkit.host_memory.observe.roots"].threads = None
        for x in batches(100):
            update(x)
        """
    report = command(tmp_path, body)
    assert (report.facts["exit_code"], report.verdict, report.findings) == (0, "inconclusive", []), report
    assert "after an error (TypeError" in notes(report)


@pytest.mark.slow
def test_compiled_code_meets_no_observer(tmp_path):
    body = """
        @torch.compile(backend="eager", fullgraph=True)
        def forward(x):
            return (model(x.to(torch.float32)) + torch.zeros(1)).mean()
        step = torch.compile(optimizer.step, backend="eager")
        kept = []
        for x in batches(300):
            forward(x).backward()
            step()
            kept.append(torch.ones(20_000))
        assert not any("trainkit" in reason for reason in torch._dynamo.utils.counters["graph_break"])
        assert torch.autograd.backward.__code__.co_name == "backward"
        """
    report = command(tmp_path, body)
    assert (report.facts["exit_code"], report.facts["holder"]) == (0, "kept"), report
    assert "`torch.compile`" in notes(report)


def test_an_old_torch_is_watched_from_outside_and_that_is_said(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '1.9.1'")
    (tmp_path / "old.py").write_text("import torch")
    report = tk.watch(command=[sys.executable, tmp_path / "old.py"]).wait()
    assert report.facts["exit_code"] == 0 and "torch 1.9.1 is too old" in notes(report)


def test_a_death_is_read_from_the_whole_output(capfd):
    error = "RuntimeError: Expected to mark a variable ready only once. This error is caused by one of two reasons"
    body = f"print({error!r}); print('File \"launcher.py\", line 1, in wait\\n' * 3000); raise SystemExit(1)"
    report = tk.watch(command=[sys.executable, "-c", body]).wait()
    assert report.findings[0].id == "ddp-ready-twice" and report.summary.startswith("The job failed")


def test_a_warning_is_not_blamed_for_an_exit(capfd):
    warning = "UserWarning: torch.utils.checkpoint: the use_reentrant parameter should be passed explicitly."
    report = tk.watch(command=[sys.executable, "-c", f"print({warning!r}); raise SystemExit(2)"]).wait()
    assert report.findings[0].id == "process-died" and "status 2" in report.summary


@needs_pss
def test_an_exception_is_known_though_the_job_prints_into_a_file(tmp_path):
    (tmp_path / "train.py").write_text("settings = {}\nsettings['lr']\n")
    report = tk.watch(command=["sh", "-c", f"{sys.executable} {tmp_path}/train.py > {tmp_path}/log 2>&1"]).wait()
    assert report.findings[0].headline == "KeyError: 'lr'" and report.findings[0].locations[0].line == 2


MANY = """
class Crops(torch.utils.data.Dataset):
    seen = []
    def __len__(self):
        return 10**6
    def __getitem__(self, index):
        self.seen.append(torch.ones(25_000))
        return torch.ones(8)
def train(rank):
    dist.init_process_group("gloo", f"file://{__file__}.store", rank=rank, world_size=8)
    for x in itertools.islice(DataLoader(Crops(), num_workers=4, multiprocessing_context="fork"), 160):
        update(x)
        print("rank", rank, "took a step")
    dist.barrier()
torch.multiprocessing.start_processes(train, nprocs=8, start_method="fork")
"""


@needs_pss
@pytest.mark.slow
def test_eight_ranks_of_four_workers_fit_a_screen(tmp_path):
    report = command(tmp_path, MANY)
    assert report.findings[0].facts["ranks"] == list(range(8)) and "each of 4 workers" in report.findings[0].headline
    assert len(repr(report).splitlines()) <= 50, report


OUT_OF_MEMORY = """
import torch
kept = []
for x in torch.utils.data.DataLoader(range(1000)):
    kept.append(torch.empty(8 << 20, dtype=torch.uint8, device="cuda"))
"""


@pytest.mark.slow
@pytest.mark.mock_cuda
def test_when_cuda_runs_out_the_snapshot_is_kept_and_replayed(mock_cuda, cuda_python, tmp_path):
    (tmp_path / "train.py").write_text(OUT_OF_MEMORY)
    words = ["-m", "trainkit", "watch", "--json", "--", cuda_python, tmp_path / "train.py"]
    report = json.loads(mock_cuda(*words, capacity="1GiB", env={"TMPDIR": str(tmp_path)}, check=False).stdout)
    assert [finding["id"] for finding in report["findings"]] == ["growing-collection", "cuda-oom-capacity"], report
    replayed = tk.replay(report["facts"]["snapshot"])
    assert replayed.facts["failed_requests"] == 1 and replayed.facts["peak_allocated_bytes"] > 500 * MiB
    assert report["facts"]["replay"]["summary"] == replayed.summary
    assert report["facts"]["bytes_per_step"] == pytest.approx(8 * KiB * KiB, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("prepare", ["pass", "torch.compile(model, backend='eager')"])
def test_an_optimizers_state_is_warm_up_also_after_a_long_first_evaluation(tmp_path, prepare):
    body = f"""
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(12)))
        optimizer = torch.optim.Adam(model.parameters())
        {prepare}
        for _ in torch.utils.data.DataLoader(range(300)):
            pass
        for _ in torch.utils.data.DataLoader(range(100)):
            model(torch.ones(512)).sum().backward()
            optimizer.step()
        """
    report = command(tmp_path, body)
    assert (report.facts["growth"], report.findings) == ("flat", []), report
