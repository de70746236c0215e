import os

from torch.utils.data import DataLoader, Dataset

EPOCHS = 3


class Shards(Dataset):
    def __init__(self):
        self.readers = []

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.readers.append(open(os.devnull, "rb"))  # noqa: SIM115
        return len(self.readers[-1].read())


def make_loader():
    return DataLoader(Shards(), batch_size=2)
