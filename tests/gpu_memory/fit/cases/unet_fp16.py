"""A U-Net with both kinds of upsampling, under float16 autocast."""

import torch
import torch.nn.functional as F
from torch import nn

AUTOCAST = torch.float16


def stage(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
        nn.Conv2d(outputs, outputs, 3, padding=1),
        nn.GroupNorm(8, outputs),
        nn.SiLU(),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down1, self.down2, self.bottom = stage(3, 32), stage(32, 64), stage(64, 128)
        self.widen, self.up2, self.up1 = nn.ConvTranspose2d(128, 64, 2, 2), stage(128, 64), stage(96, 32)
        self.head = nn.Conv2d(32, 21, 1)

    def forward(self, x):
        fine = self.down1(x)
        coarse = self.down2(F.max_pool2d(fine, 2))
        x = self.up2(torch.cat([self.widen(self.bottom(F.avg_pool2d(coarse, 2))), coarse], 1))
        return self.head(self.up1(torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), fine], 1)))


def make_model():
    return UNet()


def make_batch():
    return torch.randn(8, 3, 256, 256), torch.randint(0, 21, (8, 256, 256))


def step(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])
