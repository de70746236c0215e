"""Models that train correctly under DDP, each with a way of looking as if it did not."""

import copy
import random

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from tests.gradients.scenario import Base, Scenario, block, cross_entropy, token_batch


class TiedLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.2, batch_first=True)
        self.head = nn.Linear(16, 12, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(checkpoint(self.layer, self.embed(ids), use_reentrant=True))


class SparseEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 16, sparse=True)
        self.head = nn.Linear(16, 12)

    def forward(self, ids):
        return self.head(self.embed(ids))


class Segments(Base):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(block(), nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), block(), block())

    def body(self, hidden):
        return checkpoint_sequential(self.block, 2, hidden, use_reentrant=True)


class Nested(Base):
    def body(self, hidden):
        def outer(inner):
            return checkpoint(self.block, inner.sin(), use_reentrant=True)

        return checkpoint(outer, hidden, use_reentrant=True)


class RunningScale(Base):
    """Its gradients depend on a buffer, which DDP replaces with rank 0's at every step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(16))
        self.block = nn.utils.spectral_norm(nn.Linear(16, 16))

    def body(self, hidden):
        self.scale.lerp_(hidden.detach().abs().amax(0), 0.5)
        return self.block(hidden / self.scale.clone())


class Experts(Base):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(block() for _ in range(3))

    def body(self, hidden):
        hidden = self.block(hidden) if np.random.rand() < 0.5 else hidden
        return random.choice(self.experts)(hidden)


class ParametersAsInputs(torch.autograd.Function):
    """Recomputes as diffusion code bases do, and hands the gradients back to the main backward pass."""

    @staticmethod
    def forward(ctx, module, hidden, *parameters):
        ctx.module = module
        ctx.save_for_backward(hidden)
        return module(hidden)

    @staticmethod
    def backward(ctx, gradient):
        hidden = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            output = ctx.module(hidden)
        return None, *torch.autograd.grad(output, [hidden, *ctx.module.parameters()], gradient)


class SoundRecompute(Base):
    def body(self, hidden):
        for _ in range(2):
            hidden = ParametersAsInputs.apply(self.block, hidden, *self.block.parameters())
        return hidden


class Repeated(Base):
    def body(self, hidden):
        for _ in range(3):
            hidden = checkpoint(self.block, hidden, use_reentrant=False)
        return hidden


class Distilled(Base):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.block).requires_grad_(False)

    def body(self, hidden):
        with torch.no_grad():
            for old, new in zip(self.teacher.parameters(), self.block.parameters(), strict=True):
                old.lerp_(new, 0.1)
            target = checkpoint(self.teacher, hidden, use_reentrant=True)
        return self.block(hidden) - target / 2


def with_norm(norm):
    model = Base()
    model.block = nn.Sequential(nn.Linear(16, 16), norm(16), nn.ReLU())
    return model


def two_views():
    return torch.randn(8, 8), torch.randn(8, 8)


def contrastive(model, batch):
    first, second = model(torch.cat(batch)).chunk(2)
    others = [torch.empty_like(second) for _ in range(dist.get_world_size())]
    dist.all_gather(others, second.detach())
    others[dist.get_rank()] = second
    return F.cross_entropy(first @ torch.cat(others).T, torch.arange(8) + 8 * dist.get_rank())


def gradient_penalty(model, batch):
    inputs = batch[0].requires_grad_()
    scores = model(inputs)
    (slope,) = torch.autograd.grad(scores.sum(), inputs, create_graph=True)
    return scores.mean() + (slope.norm(dim=1) - 1).square().mean()


def under_autocast(model, batch):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return cross_entropy(model, batch)


def unseeded_batch():
    generator = np.random.default_rng()
    return torch.from_numpy(generator.normal(size=(8, 8))).float(), torch.from_numpy(generator.integers(4, size=8))


def on_the_gpu(model, batch):
    inputs, labels = batch
    return cross_entropy(model, (inputs.cuda() + torch.zeros(8, device="cuda:0"), labels.to("cuda")))


HEALTHY = {
    "tied weights around a reentrant checkpoint": Scenario(TiedLanguageModel, make_batch=token_batch),
    "sparse embedding": Scenario(SparseEmbedding, make_batch=token_batch),
    "checkpoint_sequential with dropout and BatchNorm": Scenario(Segments),
    "nested reentrant checkpoints": Scenario(Nested),
    "buffers that steer the gradients": Scenario(RunningScale),
    "random branches with find_unused_parameters": Scenario(Experts, ddp={"find_unused_parameters": True}),
    "sound hand-written recomputation": Scenario(SoundRecompute),
    "EMA teacher checkpointed under no_grad": Scenario(Distilled),
    "two forwards": Scenario(Base, make_batch=two_views, step=lambda m, b: F.mse_loss(m(b[0]), m(b[1]))),
    "all_gather in a contrastive loss": Scenario(Base, make_batch=two_views, step=contrastive),
    "gradient penalty, non-reentrant": Scenario(Repeated, step=gradient_penalty),
    "autocast with a bias before BatchNorm": Scenario(Segments, step=under_autocast),
    "autocast with a repeated block": Scenario(Repeated, step=under_autocast),
    "bf16 weights": Scenario(
        lambda: Segments().bfloat16(), step=lambda m, b: cross_entropy(m, (b[0].bfloat16(), b[1]))
    ),
    "SyncBatchNorm": Scenario(lambda: with_norm(nn.SyncBatchNorm)),
    "batches from a generator that no seed reaches": Scenario(Base, make_batch=unseeded_batch),
    "hard-coded cuda": Scenario(lambda: Base().cuda(), step=on_the_gpu),
    "static graph and bucket views": Scenario(Nested, ddp={"static_graph": True, "gradient_as_bucket_view": True}),
}
