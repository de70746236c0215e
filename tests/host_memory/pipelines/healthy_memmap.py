import tempfile

import numpy as np
from torch.utils.data import DataLoader, Dataset

EPOCHS = 3


class Tokens(Dataset):
    def __init__(self):
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        for _ in range(150):
            self.file.write(bytes(1 << 20))
        self.file.flush()
        self.tokens = np.memmap(self.file, np.uint8, "r").reshape(-1, 1 << 16)

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return int(self.tokens[index, ::4096].sum())


def make_loader():
    return DataLoader(Tokens(), batch_size=32, shuffle=True, num_workers=2, persistent_workers=True)
