import queue
import threading

import torch
from torch.utils.data import DataLoader, Dataset

EPOCHS = 5


class Prefetcher:
    def __init__(self, loader):
        self.ready = queue.Queue(10)
        threading.Thread(target=self.fill, args=(loader,), daemon=True).start()

    def fill(self, loader):
        while True:
            for batch in loader:
                self.ready.put(batch)

    def __iter__(self):
        return (self.ready.get() for _ in range(30))


class Clips(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return torch.ones(4, 3, 64, 64)


def make_loader():
    return Prefetcher(DataLoader(Clips(), batch_size=8, num_workers=2))
