"""Small models, as people paste them."""

IMPORTS = "import torch\nfrom torch import nn\n"

READY_TWICE = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Refiner(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 8)
        self.refine = nn.Linear(8, 8)

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            x = checkpoint(self.refine, x, use_reentrant=True)
        return x
"""
