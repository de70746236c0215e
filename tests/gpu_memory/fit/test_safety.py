"""The card, the safe figure, and what the report says of them."""

from collections import deque, namedtuple
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import trainkit as tk
from tests.gpu_memory.fit.jobs import ROWS, WEIGHT_BYTES, WIDTH, fit, left_out, make_batch, make_model, step, trace
from trainkit.gpu_memory.fit.diagnosis.accounting import Usage, budget_for
from trainkit.gpu_memory.fit.records import Largest, Measurement, Observations, Settings
from trainkit.gpu_memory.fit.report import report_on
from trainkit.gpu_memory.gpus import GPUS, parse_gpu
from trainkit.inject.loop.options import TrainingOptions
from trainkit.units import GiB, MiB

CLASSES = 16_384
LOOPS = {
    "output kept": "logits = model(x); loss(logits).backward(); optimizer.step(); optimizer.zero_grad()",
    "late zero_grad": "value = loss(model(x)); optimizer.zero_grad(); value.backward(); optimizer.step()",
    "accumulation": "for _ in range(3): logits = model(x); loss(logits).backward()\n    optimizer.step()",
}


@pytest.mark.parametrize(
    ("given", "name"),
    [("t4", "T4"), ("Tesla V100-SXM2-32GB", "V100-32GB"), ("a100 80gb", "A100-80GB"), ("RTX 3060 12GB", "RTX3060")],
)
def test_cards_are_named_as_people_write_them(given, name):
    assert parse_gpu(given) == GPUS[name]


@pytest.mark.parametrize("given", ["A100", "RTX 3060 Ti", "RTX3060-8GB", "T400"])
def test_a_card_that_only_resembles_one_is_refused(given):
    with pytest.raises(tk.BadInput, match="gpu must be"):
        parse_gpu(given)


def settings_for(**options):
    return Settings(loop=TrainingOptions(), **options)


def test_the_capability_decides_attention_and_cublas():
    def peak(card, autocast):
        layer = lambda: nn.TransformerEncoderLayer(256, 8, 256, dropout=0, batch_first=True)  # noqa: E731
        traced = trace(layer, lambda: torch.zeros(2, 2048, 256), autocast=autocast, chip=GPUS[card].chip)
        return Usage(traced, settings_for()).peak_allocated

    assert peak("T4", "bfloat16") > 5 * peak("T4", "float16")
    assert peak("A100-80GB", "bfloat16") == pytest.approx(peak("T4", "float16"), rel=0.2)
    assert peak("H100", "bfloat16") - peak("A100-80GB", "bfloat16") == pytest.approx(48 * MiB, abs=4 * MiB)


@pytest.mark.parametrize("loop", LOOPS)
def test_the_safe_figure_of_three_functions_covers_the_loops_around_them(loop):
    start = f"""
import torch
def build(): return torch.nn.Sequential(torch.nn.Linear({WIDTH}, 4096), torch.nn.Linear(4096, {CLASSES}))
def loss(logits): return torch.nn.functional.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long))
"""
    functions = f"""
make_model = build
def make_batch(): return torch.zeros({ROWS}, {WIDTH})
def step(model, x): return loss(model(x))
"""
    script = f"""
model = build().cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for _ in range(4):
    x = torch.zeros({ROWS}, {WIDTH}).cuda()
    {LOOPS[loop]}
"""
    options = {"gpu": "A100-80GB", "search": False, "measure": False}
    plain = tk.fit(tk.Source(start + functions), optimizer="AdamW-fused", **options).wait().facts
    real = tk.fit(tk.Source(start + script), **options).wait().facts
    assert plain["peak_allocated_bytes"] < real["peak_allocated_bytes"]
    assert real["peak_reserved_bytes"] <= plain["safe_reserved_bytes"] < 1.5 * real["peak_reserved_bytes"]


def test_convolutions_get_room_for_cudnn():
    traced = trace(lambda: nn.Conv2d(64, 64, 3, padding=1), lambda: torch.zeros(64, 64, 64, 64))
    assert budget_for(traced, settings_for()).parts["cudnn"] >= 64 * MiB
    assert "cudnn" not in budget_for(trace(), settings_for()).parts
    expanding = budget_for(traced, settings_for(conf="expandable_segments:True"))
    assert expanding.parts["cudnn"] < budget_for(traced, settings_for()).parts["cudnn"]


@pytest.mark.parametrize("is_on", [False, True])
def test_cudnn_benchmark_gets_a_warning(is_on, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", is_on)
    traced = trace(lambda: nn.Conv2d(4, 4, 1), lambda: torch.zeros(2, 4, 8, 8))
    assert ("`cudnn.benchmark` is on" in repr(report_on(Observations(settings_for(), trace=traced)))) is is_on


def left_out_of(traced, gpu="T4", **observed):
    settings = settings_for(capacity=GPUS[gpu].memory, chip=GPUS[gpu].chip)
    return left_out(report_on(Observations(settings, trace=traced, **observed)))


def test_a_fit_names_only_the_limits_that_apply():
    plain, rows = trace(), iter(range(8, 99))
    assert left_out_of(plain) == []
    assert left_out_of(plain, "RTX3060") == ["other programs on the GPU, such as a desktop"]
    assert left_out_of(plain, is_input_made_up=True) == ["your real input"]
    assert left_out_of(plain, depends_on_values=True) == ["shapes that depend on trained weights"]
    assert left_out_of(trace(cards=2)) == ["ranks that need more than rank 0", "the exact temporary memory of NCCL"]
    varying = trace(make_batch=lambda: torch.zeros(next(rows), WIDTH))
    assert left_out_of(varying) == ["a rare batch that is larger than those seen"]


@pytest.mark.parametrize(
    ("operator", "name"),
    [
        (lambda y: y.topk(2).values, "`topk`"),
        (lambda y: y.sort().values, "`sort`"),
        (lambda y: torch.fft.rfft(y).abs(), "`fft`"),
        (lambda y: torch.linalg.inv(y[:, :512]), "`linalg.inv`"),
        (lambda y: torch.conv1d(y[None], y[:2, :512, None]), "cuDNN"),
        (lambda y: nn.functional.scaled_dot_product_attention(*[y.half().view(1, 1, -1, 64)] * 3), "flash attention"),
    ],
)
def test_an_operator_whose_temporary_memory_is_not_modelled_is_named(operator, name):
    traced = trace(make_batch=torch.zeros(512, WIDTH), step=lambda model, x: operator(model(x)).norm())
    assert left_out_of(traced) == [f"the exact temporary memory of {name}"]


def test_another_release_of_torch_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.99.0"))
    report = report_on(Observations(settings_for(), trace=trace()))
    assert "Not checked: kernels that differ from those of torch 2.14." in repr(report)


def test_where_only_the_plain_peak_fits_it_is_close():
    report = fit(gpu="360MiB", context=0)
    assert (report.verdict, report.findings[0].id, report.facts["fits"]) == ("inconclusive", "fit-close", False)
    assert report.summary.startswith("May not fit") and "The largest batch that fits is" in report.summary
    assert "The extra memory is for" in report.findings[0].detail and "your loop" in repr(report)


@pytest.mark.parametrize("suffix", ["json", "html", "md"])
def test_every_saved_form_names_the_model_and_the_settings(tmp_path, suffix):
    fit(gpu="T4", autocast="bfloat16", checkpoint=True, search=False).save(path := tmp_path / f"fit.{suffix}")
    text = path.read_text(encoding="utf-8")
    assert [word for word in ("Sequential", "bfloat16 autocast", "checkpointing", "T4") if word not in text] == []


@pytest.mark.parametrize(("shard", "weights", "state"), [(None, 1, 2), ("optimizer", 1, 1), ("full", 0.5, 1)])
def test_one_rank_of_two(shard, weights, state):
    ledger = fit(cards=2, shard=shard, search=False).facts["ledger"]
    assert ledger["parameters"] == pytest.approx(weights * WEIGHT_BYTES, rel=0.01)
    assert ledger["optimizer state"] == pytest.approx(state * WEIGHT_BYTES, rel=0.01)


@pytest.mark.slow
def test_sharding_is_among_the_remedies_on_several_cards():
    report = fit(lambda: nn.Sequential(*(make_model() for _ in range(20))), torch.zeros(8, WIDTH), gpu="2GiB", cards=8)
    assert {fix.id: fix.facts.get("fits") for fix in report.findings[0].fixes}["shard-full"] is True


def test_accumulation_keeps_the_gradients_through_forward():
    plain, accumulating = (Usage(trace(accumulate=passes), settings_for()).peak_allocated for passes in (1, 64))
    assert accumulating - plain == pytest.approx(WEIGHT_BYTES, rel=0.2)


def measured(times, context, capacity):
    traced = trace()
    real = replace(traced, allocations=[replace(made, size=times * made.size) for made in traced.allocations])
    peaks = Usage(real, settings_for())
    measurement = Measurement("a card", real, peaks.peak_allocated, peaks.peak_reserved, context)
    settings = settings_for(capacity=capacity, context=context)
    return report_on(Observations(settings, trace=traced, measurement=measurement, largest=Largest(77 * ROWS)))


def test_the_largest_batch_is_withheld_when_the_measurement_contradicts_the_model():
    assert measured(1, 300 * MiB, 16 * GiB).facts["largest_batch"] == 77 * ROWS
    assert measured(7, 300 * MiB, 16 * GiB).facts["largest_batch"] is None


def test_a_context_that_takes_the_job_over_the_card_is_not_a_fit():
    report = measured(1, GiB, GiB + 300 * MiB)
    assert (report.facts["fits"], report.findings[0].id) == (False, "cuda-oom-capacity")


def test_a_short_queue_is_no_leak():
    recent = deque(maxlen=4)

    def remembering(model, batch):
        recent.append(model(batch).detach())
        return step(model, batch)

    assert fit(step=remembering, search=False).findings == []


def test_a_shape_bug_in_a_model_too_large_to_rerun_is_the_users():
    report = fit(lambda: nn.Sequential(nn.Linear(8, 1 << 20), nn.Linear(999, 1 << 30)), torch.zeros(2, 8), None)
    assert (report.verdict, report.findings[0].id) == ("faulty", "user-error")


def test_a_list_index_keeps_the_values():
    def swapping(model, x):
        y = model(x).sigmoid()[:, [1, 0]]
        assert (y > 0).all()
        return y.sum()

    assert fit(lambda: nn.Linear(8, 2), torch.randn(10, 8), swapping).facts["method"] == "cpu"


def test_a_loader_a_namedtuple_and_a_step_that_calls_backward():
    class Net(nn.Linear):
        def forward(self, x, y):
            return (super().forward(x) - y).mean() + x.new_zeros(1, device="cuda").sum()

    pair = namedtuple("Pair", "x y")(torch.zeros(4, 8), torch.zeros(4, 8))
    assert fit(lambda: Net(8, 8), pair, None).verdict == "healthy"
    assert fit(make_batch=DataLoader(make_batch(), batch_size=8), search=False).facts["batch_size"] == 8
    report = fit(step=lambda model, batch: (loss := step(model, batch)).backward() or loss)
    assert (report.verdict, report.findings[0].id) == ("inconclusive", "bad-input")


@pytest.mark.libraries
def test_detection_gets_an_answer():
    import torchvision

    def detector():
        make = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_fpn
        return make(weights_backbone=None, num_classes=3, min_size=96, max_size=96, box_batch_size_per_image=16)

    targets = [{"boxes": torch.tensor([[5.0, 5, 50, 60]]), "labels": torch.tensor([1])}] * 2
    facts = fit(detector, ([torch.rand(3, 96, 96)] * 2, targets), None, gpu="T4").facts
    assert (facts["fits"], facts["method"], facts["batch_size"]) == (True, "cpu", 2)


@pytest.mark.libraries
def test_four_bit_weights_and_an_eight_bit_optimizer(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # on import, it may look for kernels on the Hub
    import bitsandbytes as bnb

    def quantised():
        return nn.Sequential(nn.Linear(WIDTH, 4096), bnb.nn.Linear4bit(4096, 4096, bias=False, quant_type="nf4"))

    report = fit(quantised, torch.zeros(2, WIDTH), None, optimizer="AdamW8bit", search=False)
    ledger, trained = report.facts["ledger"], WIDTH * 4096
    assert ledger["parameters"] == pytest.approx(4 * trained + 4096 * 4096 * (1 / 2 + 1 / 64), rel=0.02)
    assert ledger["optimizer state"] == pytest.approx(2 * trained, rel=0.05)
