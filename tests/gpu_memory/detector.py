"""A detector that fragments its memory and runs out. Its snapshot is the one that lesson 3 opens.

export MOCK_CUDA_CAPACITY=8GiB
tests/mock_cuda/run PYTHON tests/gpu_memory/detector.py trainkit/lessons/allocator_snapshot.pickle.xz
"""

import lzma
import pickle
import random
import sys
from pathlib import Path

import torch
from record_snapshots import without_local_paths
from torch import nn


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 256, 3, stride=2, padding=1)
        self.stages = nn.ModuleList(nn.Conv2d(256, 256, 3, stride=stride, padding=1) for stride in (1, 2, 1))
        self.head = nn.Conv2d(256, 9 * 4, 1)

    def forward(self, images):
        features = self.stem(images).relu()
        for stage in self.stages:
            features = stage(features).relu()
        return self.head(features).reshape(len(images), -1, 4)


@torch.no_grad()
def match(anchors, boxes):
    offsets = anchors[:, None] - boxes
    return offsets.norm(dim=2).argmin(dim=1)


def train():
    rng, model = random.Random(4), Detector().cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(60):
        side, crowd = rng.randrange(480, 1334, 32), int(rng.expovariate(1 / 120)) + 1
        boxes = torch.empty(crowd, 4, device="cuda")
        predicted = model(torch.empty(4, 3, side, side, device="cuda"))
        targets = boxes[match(predicted[0], boxes)]
        (predicted - targets).abs().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        train()
    except torch.cuda.OutOfMemoryError:
        snapshot = without_local_paths(torch.cuda.memory._snapshot())
        Path(sys.argv[1]).write_bytes(lzma.compress(pickle.dumps(snapshot)))
