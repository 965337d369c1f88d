"""An ordinary Lightning script. It does not import elasticd, and it has no flag to resume."""

import os

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))

    def training_step(self, batch):
        inputs, targets = batch
        return nn.functional.mse_loss(self.net(inputs), targets)

    def validation_step(self, batch):
        inputs, targets = batch
        self.log("val_loss", nn.functional.mse_loss(self.net(inputs), targets), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.8)]


def make_data(count: int) -> TensorDataset:
    inputs = torch.randn(count, 8)
    return TensorDataset(inputs, inputs.sum(dim=1, keepdim=True))


if __name__ == "__main__":
    L.seed_everything(0)
    model = Regression()
    trainer = L.Trainer(
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
        max_epochs=6,
        accumulate_grad_batches=2,
        callbacks=[
            ModelCheckpoint(every_n_train_steps=8),
            ModelCheckpoint(filename="best-{epoch}", monitor="val_loss", save_top_k=2),
            EarlyStopping("val_loss"),
        ],
    )
    train_loader = DataLoader(make_data(256), batch_size=8, shuffle=True)
    trainer.fit(model, train_loader, DataLoader(make_data(32), batch_size=8))
    if trainer.is_global_zero:
        torch.save(model.state_dict(), "model.pt")
