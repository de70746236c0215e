"""No DataLoader and no `range`: a counter on `self` decides when to step and when to validate."""

import sys

import torch
from torch import nn

PERIODIC = sys.argv[1] == "periodic"


class Loop:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(512, 4096), nn.ReLU(), nn.Linear(4096, 1)).cuda()
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.seen = 0

    def validate(self):
        self.model.eval()
        with torch.inference_mode():
            print(self.model(torch.zeros(16_384, 512).cuda()).mean().item())
        self.model.train()

    def run(self):
        while self.seen < 10_000_000:
            self.model(torch.zeros(64, 512).cuda()).mean().backward()
            if (self.seen + 1) % 1024 == 0:
                self.optimizer.step()
                self.optimizer.zero_grad()
                if PERIODIC and self.seen % 65_536 == 65_535:
                    self.validate()
            self.seen += 1
        if not PERIODIC:
            self.validate()


Loop().run()
