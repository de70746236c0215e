"""Models that fail or train wrongly under DDP, in ways that the files in cases/ do not."""

import random
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from tests.gradients.healthy_models import Experts, gradient_penalty, two_views, under_autocast
from tests.gradients.scenario import Base, Scenario, block, classification_batch, cross_entropy, token_batch

FIND_UNUSED = {"find_unused_parameters": True}
NO_REENTRANCE = {"non-reentrant", "no-checkpoint"}
recompute = partial(checkpoint, use_reentrant=True)


class Detector(nn.Module):
    """A DETR-style tracker, called once per frame, whose queries carry over from frame to frame."""

    def __init__(self):
        super().__init__()
        self.project = nn.Conv2d(3, 16, 4, stride=4)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.decoder = nn.TransformerDecoderLayer(16, 2, 32, batch_first=True)
        self.queries = nn.Embedding(5, 16)
        self.boxes = nn.Linear(16, 4)

    def forward(self, clip):
        tracks, boxes = self.queries.weight.expand(clip.shape[1], -1, -1), []
        for frame in clip:
            memory = recompute(self.encoder, self.project(frame).flatten(2).transpose(1, 2))
            tracks = self.decoder(tracks, memory)
            boxes.append(self.boxes(tracks).sigmoid())
        return {"boxes": boxes}


class Wrapped(Base):
    def __init__(self):
        super().__init__()
        self.block = checkpoint_wrapper(self.block, checkpoint_impl=CheckpointImpl.REENTRANT)

    def body(self, hidden):
        return self.block(self.block(hidden))


class TiedHeadInCheckpoint(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 16)
        self.block = block()

    def forward(self, ids):
        return recompute(lambda hidden: F.linear(hidden, self.embed.weight), self.block(self.embed(ids)))


class Once(Base):
    def body(self, hidden):
        return recompute(self.block, hidden)


class Masked(Base):
    def scaled(self, hidden, scale=1.0):
        return self.block(hidden) * scale

    def body(self, hidden):
        return checkpoint(self.scaled, hidden, scale=0.5, use_reentrant=True)


class Captures(Base):
    def body(self, hidden):
        context = hidden.tanh()
        return recompute(lambda inner: self.block(inner) * context, hidden) + context


class ReturnsDict(Base):
    def body(self, hidden):
        return hidden + recompute(lambda inner: {"out": self.block(inner)}, hidden)["out"]


class ZeroAdapter(nn.Module):
    """LoRA's A gets no gradient while B is zero, and it is the only parameter that the fault touches."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 4).requires_grad_(False)
        self.a = nn.Linear(8, 2, bias=False)
        self.b = nn.Linear(2, 4, bias=False)
        nn.init.zeros_(self.b.weight)

    def down(self, inputs):
        noisy = inputs * (1 + self.training * torch.rand_like(inputs))
        return self.a(noisy)

    def forward(self, inputs):
        return self.base(inputs) + self.b(checkpoint(self.down, inputs, use_reentrant=False, preserve_rng_state=False))


class PythonNoise(Base):
    def body(self, hidden):
        return recompute(lambda inner: self.block(inner * random.uniform(0.5, 1.5)), hidden)


class LayerDrop(Base):
    """Its coin lands the other way in the recomputation."""

    flips = 0

    def maybe(self, hidden):
        self.flips += 1
        return self.block(hidden) if self.flips % 2 else hidden * 2

    def body(self, hidden):
        return recompute(self.maybe, hidden)


class TensorsInAList(Base):
    def body(self, hidden):
        return recompute(lambda pair: pair[0] * pair[1], [hidden, self.block(hidden)])


class LateBinding(Base):
    def __init__(self):
        super().__init__()
        self.second = block()

    def body(self, hidden):
        for layer in (self.block, self.second):
            hidden = checkpoint(lambda inner: layer(inner), hidden, use_reentrant=False)  # noqa: B023
        return hidden


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, module, hidden):
        ctx.module = module
        ctx.save_for_backward(hidden)
        return module(hidden)

    @staticmethod
    def backward(ctx, gradient):
        hidden = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.module(hidden).backward(gradient)
        return None, hidden.grad


save_memory = Recompute.apply


class ForgetsDropout(Base):
    def __init__(self):
        super().__init__()
        self.block.append(nn.Dropout(0.5))

    def body(self, hidden):
        return save_memory(self.block, hidden)


class ForgetsDropoutTwice(ForgetsDropout):
    def body(self, hidden):
        return super().body(super().body(hidden))


class FrozenStem(Base):
    def __init__(self):
        super().__init__()
        self.stem.requires_grad_(False)

    def body(self, hidden):
        return save_memory(self.block, hidden)


class TwoHeads(Base):
    def __init__(self):
        super().__init__()
        self.critic = nn.Linear(16, 4)

    def forward(self, inputs, criticise=False):
        return (self.critic if criticise else self.head)(self.block(self.stem(inputs)))


class KeepsAuxiliaryLoss(Base):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(16, 2)

    def body(self, hidden):
        self.balance = self.router(hidden).square().mean()
        return self.block(hidden)


class ByRank(Base):
    def body(self, hidden):
        return self.block(hidden) if dist.get_rank() == 0 else hidden


class TwoFaults(Base):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(2, 2)

    def body(self, hidden):
        return recompute(self.block, recompute(self.block, hidden))


class Unfreezes(Base):
    def __init__(self):
        super().__init__()
        self.stem.requires_grad_(False)
        self.calls = 0

    def forward(self, inputs):
        self.calls += 1
        self.stem.requires_grad_(self.calls > 3)
        return super().forward(inputs)


def with_batchnorm():
    model = Base()
    model.block.append(nn.BatchNorm1d(16))
    return model


def validates_on_rank_0(model, batch):
    loss = cross_entropy(model, batch)
    if dist.get_rank() == 0:
        with torch.no_grad():
            model(batch[0])
    return loss


def skips_empty_batch(model, batch):
    loss = cross_entropy(model, batch)
    return torch.zeros((), requires_grad=True) if dist.get_rank() == 1 else loss


def gathers_ragged(model, batch):
    loss = cross_entropy(model, batch)
    dist.all_reduce(torch.ones(3 + dist.get_rank()))
    return loss


def never_syncs(model, batch):
    with model.no_sync():
        return cross_entropy(model, batch)


def bypasses(model, batch):
    return cross_entropy(model.module, batch)


def one_batch():
    torch.manual_seed(0)
    return classification_batch()


FAULTY = {
    "DETR-style tracker through a stored partial": Scenario(
        Detector,
        "ddp-ready-twice",
        "encoder.",
        NO_REENTRANCE | {"static-graph"},
        lambda: torch.randn(3, 2, 3, 8, 8),
        lambda model, clip: sum((boxes - 0.3).abs().mean() for boxes in model(clip)["boxes"]),
    ),
    "checkpoint_wrapper used twice, under autocast": Scenario(
        Wrapped, "ddp-ready-twice", "block.", NO_REENTRANCE | {"static-graph"}, step=under_autocast
    ),
    "tied weight inside and outside a checkpoint": Scenario(
        TiedHeadInCheckpoint, "ddp-ready-twice", "embed.weight", NO_REENTRANCE | {"static-graph"}, token_batch
    ),
    "two forwards through one checkpoint": Scenario(
        Once,
        "ddp-ready-twice",
        "block.",
        NO_REENTRANCE | {"static-graph"},
        two_views,
        lambda model, views: F.mse_loss(model(views[0]), model(views[1])),
    ),
    "two forwards with a head each": Scenario(
        TwoHeads,
        "ddp-ready-twice",
        "head.",
        {"find-unused-off", "static-graph"},
        step=lambda model, batch: cross_entropy(model, batch) + model(batch[0], criticise=True).mean(),
        ddp=FIND_UNUSED,
    ),
    "auxiliary loss kept in an attribute": Scenario(
        KeepsAuxiliaryLoss,
        "ddp-ready-twice",
        "router.",
        {"find-unused-off", "static-graph"},
        step=lambda model, batch: cross_entropy(model, batch) + model.module.balance,
        ddp=FIND_UNUSED,
    ),
    "two faults at once": Scenario(
        TwoFaults, "ddp-ready-twice", "block.", {"non-reentrant+find-unused-on", "static-graph"}
    ),
    "keyword for a reentrant checkpoint": Scenario(Masked, "checkpoint-kwarg", "scale", NO_REENTRANCE),
    "gradient penalty": Scenario(Once, "checkpoint-autograd-grad", "block.", NO_REENTRANCE, step=gradient_penalty),
    "tensor captured by a closure": Scenario(Captures, "checkpoint-captured-tensor", "block.", NO_REENTRANCE),
    "checkpoint that returns a dict": Scenario(
        ReturnsDict, "checkpoint-no-grad", "block.", NO_REENTRANCE, ddp=FIND_UNUSED
    ),
    "hand-written Function after a frozen layer": Scenario(FrozenStem, "checkpoint-no-grad", "block.", ddp=FIND_UNUSED),
    "fault hidden behind a zero LoRA matrix": Scenario(
        ZeroAdapter, "checkpoint-recompute-mismatch", "a.weight", {"no-checkpoint"}
    ),
    "Python's random in a checkpoint": Scenario(
        PythonNoise, "checkpoint-recompute-mismatch", "block.", {"no-checkpoint"}
    ),
    "layer drop in a checkpoint": Scenario(
        LayerDrop, "checkpoint-recompute-mismatch", "block.", {"find-unused-on+no-checkpoint"}
    ),
    "tensors passed in a list": Scenario(TensorsInAList, "checkpoint-no-grad", "stem.", NO_REENTRANCE),
    "repeated Function that static_graph would only silence": Scenario(
        ForgetsDropoutTwice, "ddp-ready-twice", "block."
    ),
    "late-binding lambda": Scenario(LateBinding, "checkpoint-recompute-mismatch", "block.", {"no-checkpoint"}),
    "hand-written Function that forgets dropout": Scenario(ForgetsDropout, "checkpoint-recompute-mismatch", "block."),
    "branch by rank": Scenario(ByRank, "ddp-unused-params", "block.", {"find-unused-on", "static-graph"}),
    "random experts under static_graph": Scenario(
        Experts, "ddp-static-graph-changed", None, {"static-graph-off+find-unused-on"}, ddp={"static_graph": True}
    ),
    "layer unfrozen after wrapping": Scenario(Unfreezes, "ddp-unsynced-grads", "stem."),
    "always under no_sync": Scenario(Base, "ddp-unsynced-grads", "stem.", step=never_syncs),
    "bypass hidden by one fixed batch": Scenario(Base, "ddp-unsynced-grads", "stem.", set(), one_batch, bypasses),
    "validation on rank 0 with buffers": Scenario(
        with_batchnorm, "ddp-rank-mismatch", None, {"no-buffer-sync"}, step=validates_on_rank_0
    ),
    "constant loss on one rank": Scenario(Base, "ddp-rank-mismatch", step=skips_empty_batch),
    "collective of different sizes": Scenario(Base, "ddp-rank-mismatch", step=gathers_ragged),
}
