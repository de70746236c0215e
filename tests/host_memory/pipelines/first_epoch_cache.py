import torch
from torch.utils.data import DataLoader, Dataset

EPOCHS = 3


class Images(Dataset):
    def __init__(self):
        self.decoded = [None] * 800

    def __len__(self):
        return 800

    def __getitem__(self, index):
        if self.decoded[index] is None:
            self.decoded[index] = torch.rand(3, 64, 64)
        return self.decoded[index]


def make_loader():
    return DataLoader(Images(), batch_size=8, shuffle=True)
