import torch
from torch.utils.data import DataLoader

EPOCHS = 3

kept = []


class Validation:
    loader = DataLoader(torch.rand(240, 3, 64, 64), batch_size=4, num_workers=1)

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        kept.clear()
        return iter(self.loader)


def make_loader():
    return Validation()


def step(batch):
    kept.append(batch)
