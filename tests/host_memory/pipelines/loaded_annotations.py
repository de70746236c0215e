import torch
from torch.utils.data import DataLoader, Dataset

EPOCHS = 3


class Annotated(Dataset):
    def __init__(self):
        self.annotations = [{"id": index} for index in range(400)]

    def __len__(self):
        return len(self.annotations)

    def __getitem__(self, index):
        record = self.annotations[index]
        record["image"] = torch.rand(3, 64, 64)
        return record["image"].mean()


def make_loader():
    return DataLoader(Annotated(), batch_size=8, shuffle=True, num_workers=2, persistent_workers=True)
