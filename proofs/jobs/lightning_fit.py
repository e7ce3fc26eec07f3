"""A Lightning fit with DDP, DataLoader workers, accumulation, validation, synchronised logging and checkpoints."""

import os

import lightning
import torch
from torch.utils.data import DataLoader
from training import DEVICE, network, report


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, rows):
        return self.network(rows).square().mean()

    def validation_step(self, rows):
        self.log("loss", self.training_step(rows), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


model, rows = Model(), torch.randn(100, 32)
devices = int(os.environ["LOCAL_WORLD_SIZE"])
trainer = lightning.Trainer(
    accelerator=DEVICE,
    strategy="ddp",
    devices=devices,
    num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
    max_epochs=3,
    accumulate_grad_batches=2,
    gradient_clip_val=1,
    enable_progress_bar=False,
    logger=False,
)
trainer.fit(model, DataLoader(rows, 8, shuffle=True, num_workers=2), DataLoader(rows, 8))
report("Lightning", model.parameters(), trainer.callback_metrics["loss"].item())
