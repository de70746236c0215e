import torch
from torch.utils.data import DataLoader, Dataset

EPOCHS = 4


class Spectrograms(Dataset):
    def __init__(self):
        self.paths = [f"clips/{index}.wav" for index in range(800)]
        self.loaded = {}

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        if path not in self.loaded:
            self.loaded[path] = torch.rand(80, 128)
        return self.loaded[path]


def make_loader():
    return DataLoader(Spectrograms(), batch_size=8, shuffle=True, num_workers=2, persistent_workers=True)
