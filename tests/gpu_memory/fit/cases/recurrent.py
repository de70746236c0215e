"""An LSTM and a GRU over embeddings. The mock driver has no cuDNN RNNs."""

import torch
import torch.nn.functional as F
from torch import nn

AUTOCAST = None

torch.backends.cudnn.enabled = False


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5000, 256)
        self.lstm = nn.LSTM(256, 512, 2, batch_first=True, dropout=0.1, bidirectional=True)
        self.gru, self.head = nn.GRU(1024, 512, batch_first=True), nn.Linear(512, 50)

    def forward(self, ids):
        return self.head(self.gru(self.lstm(self.embed(ids))[0])[0])


def make_model():
    return Tagger()


def make_batch():
    return torch.randint(0, 5000, (512, 12))


def step(model, ids):
    return F.cross_entropy(model(ids).flatten(0, 1), ids.flatten() % 50)
