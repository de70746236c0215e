from torch.utils.data import DataLoader, Dataset

EPOCHS = 2


class Captions(Dataset):
    def __init__(self, n):
        self.records = [
            {
                "file": f"train2017/{i:012d}.jpg",
                "caption": f"photo {i} of " + "a dog on a sofa " * 24,
                "label": i % 1000,
            }
            for i in range(n)
        ]

    def __len__(self):
        return len(self.records)

    def __getitem__(self, i):
        rec = self.records[i]
        return len(rec["file"]), len(rec["caption"]), rec["label"]


def make_loader():
    return DataLoader(Captions(100_000), batch_size=512, shuffle=True, num_workers=2)
