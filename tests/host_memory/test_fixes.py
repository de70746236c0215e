"""A fix is run on a copy of the source, and `works` only if the growth is gone."""

import collections
import io
import mmap
import subprocess
import sys
import time

import pytest
import torch

import trainkit as tk
from tests.host_memory.conftest import curve, needs_pss, slow_except, source, watched
from trainkit.run.source import Source
from trainkit.run.stalls import FairClock
from trainkit.units import MiB

pytestmark = needs_pss

# pipeline: the fix that works, and part of its edit
WORKS = {
    "house_prices": ("detach", "total += loss.detach()"),
    "running_statistics": ("detach", "0.9 * self.mean).detach()"),
    "sentence_vectors": ("clone-the-slice", "hidden[:, 0].clone()"),
    "replay_buffer": ("lower-the-cap", "-replay = Replay(10_000)"),
    "lru_decoder": ("lower-the-cap", "lru_cache(maxsize="),
    "loaded_annotations": ("copy-the-record", "dict(self.annotations[index])"),
    "mask_metrics": ("clone-the-batch+empty-each-epoch", "targets.append(mask.clone())"),
    "patch_pool": ("clone-the-slice+", "def __init__(self, capacity="),
    "speech_features": ("bound-the-cache", "del self.features[next("),
    "loss_plots": ("close-the-figure", "plt.close()"),
    "cycled_pairs": ("loop-the-loader", "itertools.repeat(DataLoader("),
}
LOSSES = """
import torch
torch.set_num_threads(1)
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(6)))
class Meter:
    def __init__(self):
        self.values = []
    def update(self, value):
        self.values.append(value)
losses, speed, quality = [], Meter(), Meter()
def make_loader():
    return range(200)
def step(_):
    loss = model(torch.ones(256, 64)).mean()
    loss.backward()
"""


@pytest.mark.parametrize("name", slow_except(WORKS, "house_prices", "replay_buffer"))
def test_the_fix_that_fits_the_holder_is_found_and_drawn(name):
    report = watched(name, prove=True)
    fix = report.findings[0].fixes[0]
    assert fix.outcome == "works" and fix.id.startswith(WORKS[name][0]) and WORKS[name][1] in fix.edit, report
    assert curve(report, "no change", "Total memory").y == curve(report).y and len(report.exhibits[0].lines) >= 2


def test_the_edit_that_is_shown_ends_the_leak():
    report = tk.watch(Source(LOSSES + "    losses.append(loss)"), epochs=3).wait()
    fix = report.findings[0].fixes[0]
    assert fix.outcome == "works" and "-    losses.append(loss)\n+    losses.append(loss.item())" in fix.edit
    assert tk.watch(Source(LOSSES + fix.edit.split("\n+")[-1]), epochs=3).wait().verdict == "healthy"


def test_of_two_meters_the_one_with_graphs_is_blamed_and_fixed_where_it_is_called():
    meters = "    for _ in 'ab': speed.update(torch.ones(1).to_sparse())\n    quality.update(loss)"
    root = tk.watch(Source(LOSSES + meters), epochs=3).wait().findings[0]
    assert (root.id, root.names[1]) == ("kept-graph", "quality.values")
    assert "+    quality.update(loss.item())" in root.fixes[0].edit


@pytest.mark.slow
def test_a_copy_that_leaves_gigabytes_is_not_said_to_work():
    fixes = {fix.id: fix for fix in watched("patch_pool", prove=True).findings[0].fixes}
    assert fixes["clone-the-slice"].outcome == "fails" and "GiB in each worker" in fixes["clone-the-slice"].detail


@pytest.mark.slow
def test_an_edit_that_breaks_the_job_fails_and_the_next_is_tried():
    uses_tensors = "    losses.append(loss)\n    losses[-1].numel()"
    no_fragmentation = {
        "MALLOC_MMAP_THRESHOLD_": "65536"
    }  # otherwise the outcome depends on where malloc puts the losses
    report = tk.watch(Source(LOSSES + uses_tensors), epochs=3, env=no_fragmentation).wait()
    fixes = {fix.id: fix for fix in report.findings[0].fixes}
    assert fixes["item"].outcome == "fails" and "AttributeError" in fixes["item"].detail
    assert fixes["detach"].outcome == "works", report


@pytest.mark.slow
def test_a_notebooks_functions_and_built_objects_are_edited_too():
    pool = collections.deque(maxlen=10**8)  # even copies of the slices fit on no machine

    def step(_):
        pool.append(torch.ones(100_000)[:40_000])

    report = tk.watch(range(100), step, epochs=3).wait()
    fix = report.findings[0].fixes[0]
    assert fix.outcome == "works" and {"clone-the-slice", "lower-the-cap"} <= set(fix.id.split("+")), report


def test_a_metric_is_reset():
    metric = """
class Precision:
    def reset(self): self.preds, self.target = [], []
    def update(self, x):
        self.preds.append(x)
        self.target.append(x + 1)
precision = Precision()
precision.reset()
def step(_): precision.update(torch.ones(10_000))
"""
    (finding,) = tk.watch(Source(LOSSES + metric), epochs=4).wait().findings
    assert finding.fixes[0].outcome == "works" and "Add `precision.reset()` to your" in finding.fixes[0].summary


@pytest.mark.slow
def test_a_command_is_proven_on_request_and_its_files_stay_as_its_own_run_left_them(tmp_path):
    (tmp_path / "store.py").write_text("kept = []\ndef keep(x):\n    kept.append(x[:2])\n")
    train = (
        "import torch, store\nopen(__file__ + '.log', 'a').write('ran ')\nrows = []\n"
        "for _ in torch.utils.data.DataLoader(range(300)):\n"
        "    store.keep(torch.ones(60_000))\n    rows.append(torch.ones(20_000)[:2])\n"
    )
    (tmp_path / "train.py").write_text(train)
    report = tk.watch(command=[sys.executable, tmp_path / "train.py"], prove=True).wait()
    fix = report.findings[0].fixes[0]
    assert fix.outcome == "works" and "x[:2].clone()" in fix.edit and "20_000)[:2].clone()" in fix.edit, report
    assert (tmp_path / "train.py").read_text() == train and (tmp_path / "train.py.log").read_text() == "ran "


@pytest.mark.slow
def test_the_ceiling_of_a_pool_that_an_epoch_cuts_short_agrees_with_the_curve():
    short = "def make_loader(): return DataLoader(Pedestrians(), 4, sampler=range(480), num_workers=2)"
    report = tk.watch(source("patch_pool", short), epochs=3, prove=False).wait()
    assert report.facts["ceiling_bytes"] == pytest.approx(480 * 3 * 256 * 128 * 4, rel=0.05)
    assert report.facts["gained_bytes"] == pytest.approx(report.facts["ceiling_bytes"], abs=48 * MiB)


def test_shared_pages_without_workers_are_pinned_memory():
    def step(_):  # mapped as CUDA maps it, and kept where no scan looks
        block = mmap.mmap(-1, MiB)
        block.write(bytes(MiB))
        vars(sys).setdefault("pinned", []).append(block)

    assert tk.watch(range(50), step, epochs=4).wait().findings[0].id == "pinned-memory"


def test_time_spent_waiting_for_a_core_is_not_counted(monkeypatch):
    clock, waits = FairClock(), iter([0, 0.15e9])
    monkeypatch.setattr("builtins.open", lambda _: io.StringIO(f"1 {next(waits):.0f} 1"))
    clock.seconds([7])
    time.sleep(0.2)
    fair = clock.seconds([7])
    assert clock.elapsed - fair == pytest.approx(0.15, abs=0.02)


def test_of_two_sums_in_one_meter_the_one_with_a_graph_is_named():
    meter = """
class Sums:
    def __init__(self):
        self.correct, self.total = 0, 0
    def update(self, correct, loss):
        self.correct += correct
        self.total += loss
sums = Sums()
def step(_):
    loss = model(torch.ones(256, 64)).mean()
    loss.backward()
    sums.update((loss > 0).sum(), loss)
"""
    root = tk.watch(Source(LOSSES + meter), epochs=8).wait().findings[0]
    assert root.names[0].endswith("total") and "self.total" in root.locations[0].code
    assert root.fixes[0].outcome == "works" and "sum(), loss.detach())" in root.fixes[0].edit


def test_an_edit_that_breaks_the_end_of_the_script_does_not_work():
    script = """
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(500):
    for _ in torch.utils.data.DataLoader(range(100)):
        step(None)
        losses.append(torch.ones(20_000))
print(torch.cat(losses).mean())
"""
    source = Source(LOSSES.replace("def make_loader", "def unused") + script)
    advice, fix = tk.watch(source).wait().findings[0].fixes
    assert fix.outcome == "fails" and "the edited script then fails" in fix.detail
    assert (advice.id, advice.outcome) == ("keep-less", "untested")


@pytest.mark.slow
def test_a_pool_of_slices_keeps_its_size_if_copies_are_enough():
    script = """
import collections, torch
pool = collections.deque(maxlen=20_000)
for epoch in range(100):
    for _ in torch.utils.data.DataLoader(range(1000)):
        pool.append(torch.ones(3, 128, 128)[:, :32, :32])
"""
    fix = tk.watch(Source(script)).wait().findings[0].fixes[0]
    assert (fix.id, fix.outcome) == ("clone-the-slice", "works") and "+pool" not in fix.edit, fix
    assert fix.facts["environment"] == {"MALLOC_MMAP_THRESHOLD_": "65536"}


@pytest.mark.slow
def test_a_fix_with_two_edits_and_a_variable_is_a_patch_that_applies(tmp_path, monkeypatch):
    script = """import torch
def main():
    masks = []
    for epoch in range(100):
        for _ in torch.utils.data.DataLoader(range(50)):
            masks.append(torch.ones(100_000)[:20_000])
        print(len(masks))
main()
"""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(script)
    fix = tk.watch(Source.from_file("train.py")).wait().findings[0].fixes[0]
    assert fix.outcome == "works" and "MALLOC_MMAP_THRESHOLD_=65536 python" in fix.summary and "MALLOC" not in fix.edit
    subprocess.run(["git", "apply"], input=fix.facts["patch"], text=True, check=True)
    edited = script.replace("20_000]", "20_000].clone()").replace("(masks))\n", "(masks))\n        masks.clear()\n")
    assert (tmp_path / "train.py").read_text() == edited
