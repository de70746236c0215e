"""Lightning on four cards, validating every tenth epoch."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Autoencoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(16, 8192), nn.Linear(8192, 16)

    def training_step(self, x):
        loss = F.mse_loss(self.decoder(self.encoder(x).relu()), x)
        self.log("loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def validation_step(self, x):
        self.log("validation", F.mse_loss(self.decoder(self.encoder(x).relu()), x), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


data = torch.zeros(200_000, 16)
trainer = L.Trainer(
    accelerator="gpu",
    devices=4,
    precision="16-mixed",
    max_epochs=100,
    check_val_every_n_epoch=10,
    accumulate_grad_batches=32,
    gradient_clip_val=1.0,
    num_sanity_val_steps=0,
)
trainer.fit(Autoencoder(), DataLoader(data, batch_size=32), DataLoader(data, batch_size=4096))
