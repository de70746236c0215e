"""`tk.fit` from end to end, without a GPU."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import trainkit as tk
from tests.gpu_memory.fit.jobs import CASES, ROWS, TRUTH, WEIGHT_BYTES, WIDTH, fit, make_batch, make_model, step
from trainkit.exhibits import Curves, Lanes, Table
from trainkit.gpu_memory.fit.diagnosis.accounting import fits
from trainkit.gpu_memory.fit.diagnosis.exploring import largest_batch
from trainkit.gpu_memory.fit.records import Settings
from trainkit.inject.tracing.records import Allocation, Trace
from trainkit.report.catalog import entries
from trainkit.run.source import Source
from trainkit.units import GiB, MiB

FEW = {"context": 0, "search": False}


@pytest.fixture(scope="module")
def roomy():
    return fit(gpu="2GiB")


def test_the_ledger_adds_up_to_nvidia_smis_figure(roomy):
    facts, ledger = roomy.facts, roomy.facts["ledger"]
    assert (roomy.verdict, roomy.basis, facts["fits"]) == ("healthy", "modelled", True)
    assert sum(ledger.values()) == facts["peak_smi_bytes"] == facts["peak_reserved_bytes"] + ledger["context"]
    assert ledger["parameters"] == WEIGHT_BYTES
    assert ledger["optimizer state"] == 2 * WEIGHT_BYTES
    assert ledger["activations"] >= 9 * 4 * ROWS * WIDTH  # the input of each Linear and GELU
    assert "assumed" in repr(roomy)
    assert {exhibit.basis for exhibit in roomy.exhibits if hasattr(exhibit, "basis")} == {"modelled"}


def test_the_pictures_agree_with_the_figures(roomy):
    curves = {line.label: line.y for e in roomy.exhibits if isinstance(e, Curves) for line in e.lines}
    assert max(curves["allocated"]) == roomy.facts["peak_allocated_bytes"]
    assert max(curves["nvidia-smi"]) == roomy.facts["peak_smi_bytes"]
    segments = [e for e in roomy.exhibits if isinstance(e, Lanes)][-1]
    drawn = sum(span.size for lane in segments.lanes for span in lane.spans)
    assert drawn == pytest.approx(roomy.facts["peak_reserved_bytes"] - roomy.facts["ledger"].get("further cache", 0))
    lines, modules = (e for e in roomy.exhibits if isinstance(e, Table) and "hold the most" in e.title)
    assert "l1_loss(model(batch), batch)" in lines.rows[0][1]
    assert modules.rows[0][0] in ("`*.0`", "`*.2`")


def test_a_report_survives_saving(roomy, tmp_path):
    roomy.save(tmp_path / "fit.json")
    assert tk.load(tmp_path / "fit.json").to_dict() == roomy.to_dict()


def test_the_largest_batch_fits_and_a_larger_one_does_not(roomy):
    largest = roomy.facts["largest_batch"]
    assert fit(gpu="2GiB", batch_size=largest, search=False).facts["fits"] is True
    assert fit(gpu="2GiB", batch_size=int(1.05 * largest), search=False).facts["fits"] is False


def test_a_job_that_is_too_large_gets_remedies_that_were_modelled():
    report = fit(gpu="1600MiB", context=0, batch_size=8 * ROWS)
    finding = report.findings[0]
    assert (report.verdict, finding.id, report.facts["fits"]) == ("faulty", "cuda-oom-capacity", False)
    assert 0 < report.facts["largest_batch"] < 8 * ROWS
    helps = {fix.id: fix.facts["fits"] for fix in finding.fixes}
    assert helps["checkpoint"] and helps["smaller-batch"] and not helps["expandable-segments"]
    assert finding.fixes[0].facts["fits"]
    assert {fix.outcome for fix in finding.fixes} == {"untested"}


def test_no_batch_fits_when_the_weights_do_not():
    report = fit(gpu=3 * WEIGHT_BYTES, context=0)
    assert report.facts["largest_batch"] == 0
    assert [fix.id for fix in report.findings[0].fixes] == ["less-state"]


def test_without_a_card_there_is_no_verdict_on_fitting():
    report = fit()
    if not torch.cuda.is_available():
        assert report.facts["fits"] is report.facts["largest_batch"] is None
        assert "gpu=" in report.unknown["fits"]
    assert report.facts["peak_allocated_bytes"] > 4 * WEIGHT_BYTES


def test_growing_batches_make_reserved_run_away_and_expandable_segments_stop_it():
    rows = iter(range(ROWS, 100 * ROWS, 600))

    def growing():
        return torch.zeros(next(rows), WIDTH)

    plain = fit(make_batch=growing, steps=10, **FEW)
    expandable = fit(make_batch=growing, steps=10, conf="expandable_segments:True", **FEW).facts
    assert plain.facts["shapes_change"]
    assert plain.facts["peak_reserved_bytes"] > 2 * plain.facts["peak_allocated_bytes"]
    assert expandable["peak_reserved_bytes"] < 1.3 * expandable["peak_allocated_bytes"]
    assert "expandable_segments:True" in repr(plain)


def test_the_ledger_is_taken_at_the_peak_of_allocated_when_reserved_peaks_later():
    rows = iter([2 * ROWS, 8, 8])

    def ending_with_one_large_tensor(model, batch):
        if len(batch) == 8:
            torch.empty(100 * MiB, dtype=torch.uint8, device="cuda")
        return step(model, batch)

    facts = fit(make_batch=lambda: torch.zeros(next(rows), WIDTH), step=ending_with_one_large_tensor, **FEW).facts
    ledger = facts["ledger"]
    assert sum(list(ledger.values())[:5]) == facts["peak_allocated_bytes"]
    assert ledger["further cache"] >= 100 * MiB
    assert sum(ledger.values()) == facts["peak_reserved_bytes"]


def test_fragmentation_is_told_from_lack_of_capacity():
    source = Source.from_file(CASES / "gpt_bf16.py")
    report = tk.fit(source, gpu=TRUTH["gpt_bf16"]["peak_allocated_bytes"] + 100 * MiB, measure=False, **FEW).wait()
    assert report.findings[0].id == "cuda-oom-fragmentation"


def test_tensors_kept_from_step_to_step_are_a_finding():
    kept = []

    def hoarding(model, batch):
        kept.append(model(batch).detach())
        return step(model, batch)

    finding = fit(step=hoarding, **FEW).findings[0]
    assert (finding.id, finding.facts["bytes_per_step"]) == ("cuda-memory-growth", 4 * ROWS * WIDTH)
    assert "kept.append" in finding.locations[0].code


def routed(model, batch):
    hidden = model[0](batch)
    return model[1](hidden[hidden[:, 0] > 0]).mean()


def test_shapes_that_depend_on_the_weights_are_computed_on_the_cpu():
    def signs(positive):
        def make():
            model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 100_000))
            nn.init.eye_(model[0].weight)
            return model

        batch = torch.where(torch.arange(100) < positive, 9.0, -9.0)[:, None].repeat(1, 8)
        return fit(make, batch, routed, gpu="2GiB")

    some, all_of_them = signs(50), signs(100)
    assert some.facts["method"] == "cpu" and some.basis == "modelled"
    extra = all_of_them.facts["peak_allocated_bytes"] - some.facts["peak_allocated_bytes"]
    assert extra == pytest.approx(50 * 100_000 * 4, rel=0.1)  # the gradient of each further row of output
    assert "test_reports.py" in repr(some) and some.facts["largest_batch"] is None


def test_the_line_is_named_when_the_cpu_has_no_room():
    report = fit(lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(1 << 20, 1 << 20)), torch.zeros(4, 8), routed)
    finding = report.findings[0]
    assert (report.verdict, finding.id) == ("inconclusive", "fit-needs-values")
    assert "hidden[:, 0] > 0" in finding.locations[0].code
    assert report.facts["peak_allocated_bytes"] is None and finding.id in entries()


def test_the_steps_own_error_is_told_from_the_tracings():
    def on_pointers(model, batch):
        assert batch.data_ptr(), "a custom kernel would crash"
        return step(model, batch)

    broken = fit(make_batch=torch.zeros(4, 7))
    assert (broken.verdict, broken.findings[0].id) == ("faulty", "user-error")
    untraceable = fit(make_batch=torch.zeros(4, WIDTH), step=on_pointers)
    assert (untraceable.verdict, untraceable.findings[0].id) == ("inconclusive", "fit-untraceable")
    assert "data_ptr" in untraceable.findings[0].locations[0].code and "fit-untraceable" in entries()


def test_a_module_a_batch_and_an_optimizer_of_ones_own_need_no_step():
    batch = make_batch(), torch.zeros(ROWS)
    report = fit(make_model(), batch, None, optimizer=lambda p: torch.optim.SGD(p, 0.1, momentum=0.5), **FEW)
    assert report.facts["ledger"]["optimizer state"] == WEIGHT_BYTES
    assert "No step was given" in repr(report).replace("`", "")


def test_a_7b_model_is_traced_without_its_weights():
    transformers = pytest.importorskip("transformers")
    if not transformers.is_torch_available():
        pytest.skip("transformers does not support this torch")
    from transformers import LlamaConfig, LlamaForCausalLM

    ids = torch.zeros(1, 512, dtype=torch.long)
    batch = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
    report = fit(lambda: LlamaForCausalLM(LlamaConfig()), batch, None, gpu="80GiB", steps=1)
    assert report.facts["ledger"]["parameters"] == pytest.approx(4 * 6.738e9, rel=1e-3)
    assert (report.facts["fits"], report.facts["largest_batch"]) == (False, 0)


def test_the_command_reads_autocast_from_the_file_and_imports_no_torch():
    program = "import sys; from trainkit.cli import main\n"
    program += "try: sys.exit(main())\nfinally: assert 'torch' not in sys.modules"
    arguments = ["fit", CASES / "unet_fp16.py", "--gpu", "1GiB", "--no-search", "--no-measure", "--json"]
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    peak = json.loads(done.stdout)["facts"]["peak_allocated_bytes"]
    assert peak == pytest.approx(TRUTH["unet_fp16"]["peak_allocated_bytes"], rel=0.02)


def test_stop_leaves_no_made_up_figures():
    run = tk.fit(make_model, make_batch, step, steps=500, measure=False)
    run.stop()
    assert (run.state, run.report.verdict) == ("stopped", "inconclusive")
    assert run.report.facts["peak_reserved_bytes"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "A100"}, "gpu must be"),
        ({"gpu": 24}, 'such as "24GiB"'),
        ({"steps": 0}, "steps must be"),
        ({"steps": 10**6}, "limited to"),
        ({"autocast": torch.int8}, "autocast must be"),
        ({"conf": "expandable_segments"}, "expandable_segments"),
        ({"optimizer": 3}, "optimizer must be"),
        ({"ddp": 2}, "ddp must be"),
        ({"cards": 4, "ddp": False}, "both are off"),
        ({"shard": "full"}, "give their number"),
        ({"cards": 2, "shard": "zero"}, "shard must be"),
        ({"make_batch": None, "step": print}, "needs make_batch"),
        ({"make_model": "resnet"}, "make_model must be"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises(tk.BadInput, match=message):
        tk.fit(**{"make_model": make_model, "make_batch": make_batch} | options)


@pytest.mark.parametrize("power", [0.5, 1, 2])
@pytest.mark.parametrize("start", [1, 7, 5000])
def test_the_search_ends_at_the_boundary_whatever_the_growth(power, start):
    def traced(settings):
        size = settings.batch_size
        return Trace([Allocation(int(20 * MiB * size**power))], [0, ~0], batch_size=size)

    settings = Settings(capacity=8 * GiB, batch_size=start)
    largest = largest_batch(traced(settings), settings, traced).size
    assert fits(traced(Settings(batch_size=largest)), settings)
    assert not fits(traced(Settings(batch_size=int(1.01 * largest) + 1)), settings)


def test_the_panel_recomputes():
    pytest.importorskip("ipywidgets")
    from trainkit.views.widgets.fit_panel import fit_panel

    panel = fit_panel(make_model, make_batch, step, gpu="3GiB", search=False)
    first = panel.wait().facts
    assert (first["gpu_bytes"], first["batch_size"]) == (3 * GiB, ROWS)
    changed = (
        panel.set(batch_size=8, optimizer="SGD", ddp="on", gpu="16 GiB", precision="float16 autocast").wait().facts
    )
    assert (changed["gpu_bytes"], changed["batch_size"], changed["ledger"]["optimizer state"]) == (16 * GiB, 8, 0)
    assert changed["ledger"]["gradients"] > WEIGHT_BYTES
    halved = panel.set(precision="bfloat16 weights", checkpoint=True, conf="expandable_segments:True").wait().facts
    assert halved["ledger"]["parameters"] == WEIGHT_BYTES // 2
    sharded = panel.set(gpu="T4", cards=4, shard="full", accumulate=8, ddp="off", optimizer="AdamW").wait().facts
    assert sharded["ledger"]["optimizer state"] == pytest.approx(WEIGHT_BYTES / 4, rel=0.01)
    assert sharded["settings"].items() >= {"gpu": "T4", "cards": 4, "accumulate": 8, "checkpoint": True}.items()
