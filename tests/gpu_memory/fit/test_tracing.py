"""What code sees while it is traced, and what the trace makes of it."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.gpu_memory.fit.jobs import ROWS, WEIGHT_BYTES, WIDTH, Ended, fit, make_model, step, trace
from trainkit.errors import BadInput
from trainkit.gpu_memory.fit.diagnosis.accounting import Usage
from trainkit.gpu_memory.fit.observe.feeding import resized, shapes_of, size_of
from trainkit.gpu_memory.fit.records import Settings


def peak(**options):
    return Usage(trace(**options), Settings()).peak_allocated


def test_the_step_sees_cuda_and_its_autocast():
    seen = []

    def looking(model, batch):
        output = model(batch.cuda().to("cuda:0").to(device=batch.device))
        with torch.autocast(batch.device.type, enabled=False):
            exact = model(batch)
        made = torch.tensor([1, 2], device="cuda") + batch.new_tensor([1, 2]) + torch.arange(2, device=batch.device)
        seen.append((batch.is_cuda, str(made.device), output.dtype, output.sum().dtype, exact.dtype, made.tolist()))
        return output.sum()

    trace(step=looking, autocast="float16")
    assert seen == 3 * [(True, "cuda:0", torch.float16, torch.float32, torch.float32, [2, 5])]


def test_torch_is_itself_again_afterwards():
    available = torch.cuda.is_available()
    with pytest.raises(ZeroDivisionError):
        trace(step=lambda model, batch: model(batch).sum() + 1 // 0, autocast="float16")
    assert torch.cuda.is_available() == available
    assert torch.empty(1, device="meta").device.type == "meta"
    assert not torch.is_autocast_enabled()
    assert "to" not in vars(torch.Tensor)


def test_moving_what_is_already_on_the_card_costs_nothing():
    assert peak(make_model=lambda: make_model().cuda(), step=lambda m, x: step(m, x.to("cuda"))) == peak()


def test_a_device_variable_that_says_cpu_is_read_as_the_card():
    moved = trace(make_model=lambda: make_model().to("cpu"), step=lambda m, x: step(m, x.to(torch.device("cpu"))))
    assert Usage(moved, Settings()).peak_allocated == peak()
    assert "to-cpu" in moved.caveats


def test_autocast_for_that_device_variable_is_the_cards():
    def casting(model, batch):
        with torch.autocast("cpu"):
            return step(model, batch)

    assert peak(step=casting, checkpoint=True) == peak(autocast="bfloat16", checkpoint=True) != peak(checkpoint=True)


def test_operators_that_read_lengths_need_no_weights():
    shapes = []

    def speech(model, batch):
        lengths = torch.tensor([6, 4])
        packed = nn.utils.rnn.pack_padded_sequence(batch, lengths)
        scores = nn.utils.rnn.pad_packed_sequence(model(packed)[0])[0]
        shapes.append((packed.data.shape, scores.shape))
        return F.ctc_loss(scores.log_softmax(-1), torch.ones(2, 2, dtype=torch.long), lengths, lengths // 3)

    assert "cudnn-rnn" in trace(lambda: nn.GRU(3, 5), torch.zeros(6, 2, 3), speech).caveats
    assert shapes == 3 * [((10, 3), (6, 2, 5))]


def test_large_weights_get_no_memory_even_when_copied():
    def copied():
        layer = nn.Linear(50_000, 50_000)
        rates = [rate.item() for rate in torch.linspace(0, 0.2, 3)]
        return nn.Sequential(*(nn.Sequential(copy.deepcopy(layer), nn.Dropout(rate)) for rate in rates))

    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = copied()
            assert [block[0].weight.is_meta for block in self.blocks] == [True] * 3
            assert self.blocks[2][1].p == pytest.approx(0.2)

    traced = trace(Stack, torch.zeros(1, 50_000), lambda model, x: model.blocks(x).sum())
    assert traced.settings["parameters"] == 3 * 50_000 * 50_001


def test_a_constructor_that_reads_its_weights_gets_real_ones():
    def rescaled():
        model = make_model()
        model[0][0].weight.data /= model[0][0].weight.std().item()
        return model

    assert fit(rescaled).facts["peak_allocated_bytes"] == peak()


def test_a_torch_that_cannot_swap_tensors_gives_the_same_peak_and_keeps_ties(monkeypatch):
    def tied():
        first, second = (nn.Linear(WIDTH, WIDTH) for _ in range(2))
        second.weight = first.weight
        return nn.Sequential(first, nn.LayerNorm(WIDTH), second)

    options = {"make_model": tied, "real_values": True, "weights": "bfloat16", "steps": 2}
    options["make_batch"] = lambda: torch.zeros(2, WIDTH)
    expected = peak(**options)
    monkeypatch.delattr(torch._C, "_swap_tensor_impl", raising=False)
    assert peak(**options) == expected


def test_lazy_modules_count_as_parameters():
    traced = trace(make_model=lambda: nn.LazyLinear(WIDTH))
    assert 4 * WIDTH * WIDTH in [item.size for item in traced.allocations if item.kind == "parameters"]


def test_selection_by_the_batchs_own_values_needs_no_weights():
    rows = []

    def selecting(model, batch):
        x, keep = batch
        chosen = model(x)[keep > 0]
        rows.append((len(chosen), int(keep.sum()), len(keep.unique())))
        return chosen.mean()

    trace(make_batch=lambda: (torch.zeros(ROWS, WIDTH), (torch.arange(ROWS) < 37).long()), step=selecting)
    assert rows == 3 * [(37, 37, 2)]


def test_a_value_that_is_overwritten_by_the_model_is_no_longer_known():
    def overwriting(model, batch):
        total = torch.zeros(2, device="cuda")
        total[1] += model(batch).sum()
        return total.sum() if total[1] > 0 else -total.sum()

    with pytest.raises(Ended):
        trace(step=overwriting)


def test_logging_the_loss_is_harmless_but_deciding_by_it_is_not():
    def logging(model, batch):
        loss = step(model, batch)
        print(f"{loss:.3f} {2 * loss.item():.3f}", loss)
        return loss

    def deciding(model, batch):
        loss = step(model, batch)
        return loss if 2 * loss.item() < 5 else loss / 2

    assert peak(step=logging) == peak()
    with pytest.raises(Ended) as need:
        trace(step=deciding)
    assert "loss.item() < 5" in need.value.args[0].frames[0].code


class Mixed(nn.Module):
    """Uses operators that only CUDA has."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.gru = nn.LSTM(8, 16, batch_first=True), nn.GRU(16, 16, batch_first=True)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)

    def forward(self, x):
        return self.layer(self.gru(self.lstm(x)[0])[0])


def test_real_values_are_the_ones_that_the_cpu_computes():
    x, seen = torch.randn(3, 5, 8, generator=torch.Generator().manual_seed(1)), []

    def reading(model, batch):
        output = model(batch)
        seen.append(output.detach().cpu())
        return output[output > 0].sum()

    trace(Mixed, x, reading, real_values=True)
    for output in seen:
        torch.testing.assert_close(output, Mixed()(x).detach(), atol=1e-4, rtol=1e-4)
    assert len(seen) == 3


@pytest.mark.parametrize(
    ("optimizer", "copies"), [("AdamW", 2), ("adamw-fused", 2), ("SGD", 0), ("SGD-momentum", 1), ("RMSprop", 1)]
)
def test_optimizer_state(optimizer, copies):
    state = sum(item.size for item in trace(optimizer=optimizer).allocations if item.kind == "optimizer state")
    assert state == pytest.approx(copies * WEIGHT_BYTES, rel=1e-3)


def test_the_default_optimizer_makes_a_temporary_copy_that_the_fused_one_does_not():
    small = {"make_batch": lambda: torch.zeros(1, WIDTH)}
    assert peak(**small) - peak(optimizer="AdamW-fused", **small) == pytest.approx(WEIGHT_BYTES, rel=0.01)


def test_options_change_the_peak_as_they_should():
    assert peak(checkpoint=True) < peak()
    assert peak(weights="bfloat16") < 0.6 * peak()
    assert peak(ddp={}) - peak() == pytest.approx(WEIGHT_BYTES, rel=0.05)
    assert peak(batch_size=2 * ROWS) == peak(make_batch=lambda: torch.zeros(2 * ROWS, WIDTH))
    assert "`checkpoint` changed nothing" in repr(fit(lambda: nn.Linear(WIDTH, WIDTH), checkpoint=True))


def test_empty_cache_in_the_step_is_replayed():
    emptied = trace(step=lambda model, batch: torch.cuda.empty_cache() or step(model, batch))
    reserved = Usage(emptied, Settings()).reserved
    assert any(after < before for before, after in zip(reserved, reserved[1:], strict=False))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"make_model": lambda: "resnet"}, "must return a torch.nn.Module"),
        ({"make_model": lambda: make_model().requires_grad_(False)}, "nothing to train"),
        ({"step": lambda model, batch: model(batch)}, "one element"),
        ({"step": lambda model, batch: F.l1_loss(model(batch), batch).detach()}, "Do not detach"),
        ({"optimizer": "Adamm"}, "must name a class in torch.optim"),
        ({"optimizer": "AdamW-momentum"}, "has no momentum option"),
        ({"make_batch": lambda: torch.tensor(1.0), "batch_size": 2}, "dimension 0"),
    ],
)
def test_unusable_jobs_are_refused(options, message):
    with pytest.raises(BadInput, match=message):
        trace(**options)


@dataclass(frozen=True)
class Sample:
    ids: torch.Tensor
    table: torch.Tensor


@pytest.mark.parametrize(
    ("batch", "dim", "shapes"),
    [
        (Sample(torch.zeros(2, 7), torch.zeros(9)), 0, ((5, 7), (9,))),
        ({"x": [torch.zeros(2, 7), torch.zeros(2)], "scale": 3.0}, 0, ((5, 7), (5,))),
        ((torch.zeros(7, 2, 4), torch.zeros(7, 2)), 1, ((7, 5, 4), (7, 5))),
        (([torch.zeros(3, 8, 9), torch.zeros(3, 6, 6)], [{}, {}]), 0, ((3, 8, 9), (3, 6, 6)) * 2 + ((3, 8, 9),)),
    ],
)
def test_batches_are_resized_by_their_samples(batch, dim, shapes):
    assert size_of(batch, dim) == 2
    assert shapes_of(resized(batch, 5, dim)) == shapes
