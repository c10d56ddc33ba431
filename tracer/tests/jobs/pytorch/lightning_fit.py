"""Lightning on a tiny model. Prints its own counts."""

import json

import lightning
import torch
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    evaluations = 0

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def validation_step(self, batch):
        return self.layer(batch).square().mean()

    def on_validation_end(self):
        self.evaluations += 1

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


model = Model()
trainer = lightning.Trainer(
    accelerator="cpu", max_epochs=3, accumulate_grad_batches=2, logger=False, enable_progress_bar=False
)
trainer.fit(model, DataLoader(torch.randn(18, 4), batch_size=2), DataLoader(torch.randn(6, 4), batch_size=2))
print(json.dumps({"steps": trainer.global_step, "evaluations": model.evaluations}))
