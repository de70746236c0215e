"""The CS336 course's medium transformer at 256 tokens, with hand-written layers and optimizer."""

import math

import torch
from torch import nn

WIDTH, HIDDEN, DEPTH, HEADS, BATCH, LENGTH, VOCAB = 1024, 4096, 24, 16, 4, 256, 10000
AUTOCAST = None


class PlainAdamW(torch.optim.Optimizer):
    """One parameter at a time, with new tensors for both moments, as the course's optimizer does."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            kept, grad = self.state[weight], weight.grad
            weight -= 1e-5 * weight
            old_mean, old_square = kept.get("mean", torch.zeros_like(grad)), kept.get("square", torch.zeros_like(grad))
            mean = 0.9 * old_mean + 0.1 * grad
            square = 0.999 * old_square + 0.001 * grad.square()
            weight -= 1e-3 * mean / (square.sqrt() + 1e-8)
            kept.update(mean=mean, square=square)


OPTIONS = {"optimizer": PlainAdamW, "steps": 6}


def dense(inputs, outputs):
    return nn.Parameter(torch.empty(outputs, inputs))


def project(x, weight):
    return torch.einsum("...i,oi->...o", x, weight)


def norm(x, gain):
    dtype, x = x.dtype, x.float()
    x = x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()
    return (gain * x).to(dtype)


def rotate(x, table):
    even, odd = x.unflatten(-1, (-1, 2)).movedim(-1, 0).unbind(0)
    cos, sin = table.unbind(0)
    return torch.cat((cos * even - sin * odd, sin * even + cos * odd), -1)


def softmax(x):
    shifted = x - x.max(-1, keepdim=True).values
    raised = shifted.exp()
    return raised / raised.sum(-1, keepdim=True)


def swish(x):
    return x * x.sigmoid()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (dense(WIDTH, WIDTH) for _ in range(4))
        self.gate, self.down, self.up = dense(WIDTH, HIDDEN), dense(HIDDEN, WIDTH), dense(WIDTH, HIDDEN)
        self.gain1, self.gain2 = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.ones(WIDTH))

    def attend(self, x, table):
        q, k, v = (project(x, w).unflatten(-1, (HEADS, -1)).transpose(1, 2) for w in (self.q, self.k, self.v))
        q = rotate(q, table)
        k = rotate(k, table)
        place = torch.arange(LENGTH, device=x.device)
        scores = torch.einsum("...qd,...kd->...qk", q, k) / math.sqrt(WIDTH // HEADS)
        scores = torch.where((place[:, None] >= place)[None], scores, -math.inf)
        mixed = torch.einsum("...qk,...kd->...qd", softmax(scores), v)
        del scores
        return project(mixed.transpose(1, 2).flatten(2).contiguous(), self.o)

    def forward(self, x, table):
        x = x + self.attend(norm(x, self.gain1), table)
        y = norm(x, self.gain2)
        return x + project(swish(project(y, self.gate)) * project(y, self.up), self.down)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.ParameterList([dense(WIDTH, VOCAB)])
        self.register_buffer("table", torch.ones(2, LENGTH, WIDTH // HEADS // 2))
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.last = nn.ParameterList([torch.ones(WIDTH), dense(WIDTH, VOCAB)])

    def forward(self, ids):
        x = self.embed[0][ids, :]
        for block in self.blocks:
            x = block(x, self.table)
        return project(norm(x, self.last[0]), self.last[1])


def make_model():
    return Net()


def make_batch():
    return torch.randint(0, VOCAB, (BATCH, LENGTH)), torch.randint(0, VOCAB, (BATCH, LENGTH))


def log_softmax(x):
    x = x - x.max(-1, keepdim=True).values
    return x - x.exp().sum(-1, keepdim=True).log()


def step(model, batch):
    logits = model(batch[0])
    return (-log_softmax(logits)).gather(-1, batch[1][..., None]).mean()
