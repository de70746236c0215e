import pytorch_lightning as pl
import torch
from torch import nn

assert pl.__version__.startswith("1.9")


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 1)

    def training_step(self, batch, index):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


trainer = pl.Trainer(accelerator="gpu", devices=2, strategy="ddp", max_epochs=50, logger=False)
trainer.fit(Regressor(), torch.utils.data.DataLoader(torch.randn(256, 8), batch_size=4))
