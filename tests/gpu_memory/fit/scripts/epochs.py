"""An ordinary loop: long epochs, GradScaler, clipping, an EMA copy, a late zero_grad, validation every 5th epoch."""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=256)
parser.add_argument("--batches", type=int, default=100_000)
parser.add_argument("--validation-batches", type=int, default=40)
parser.add_argument("--epochs", type=int, default=100)
parser.add_argument("--keep", action="store_true")
options = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"


class Zeros(Dataset):
    def __init__(self, batches, size):
        self.batches, self.size = batches, size

    def __len__(self):
        return self.batches

    def __getitem__(self, _):
        return torch.zeros(self.size, 512), torch.zeros(self.size, dtype=torch.long)


@torch.no_grad()
def validate(model, loader):
    right, kept = 0, []
    for x, y in loader:
        logits = model(x.to(device))
        right += (logits.argmax(1) == y.to(device)).sum().item()
        if options.keep:
            kept.append(logits)
    return right / len(loader)


def main():
    model = nn.Sequential(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 8192)).to(device)
    average = copy.deepcopy(model).eval().requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler()
    training = DataLoader(Zeros(options.batches, options.batch), batch_size=None, pin_memory=True)
    validation = DataLoader(Zeros(options.validation_batches, 32 * options.batch), batch_size=None)
    best = -1
    for epoch in range(options.epochs):
        for x, y in training:
            with torch.autocast("cuda", torch.float16):
                logits = model(x.to(device))
                loss = F.cross_entropy(logits, y.to(device))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            with torch.no_grad():
                torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.01)
        if (epoch + 1) % 5 == 0 and (accuracy := validate(average, validation)) > best:
            best = accuracy
            torch.save(average.state_dict(), "best.pt")


main()
