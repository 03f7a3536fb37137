"""Fits a small network to made-up data with a Lightning Trainer."""

import argparse

import distlab
import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from telemetry import Telemetry
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRAINING_SIZE = 384
VALIDATION_SIZE = 101


class Regressor(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def loss_on(self, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, targets = batch
        return nn.functional.mse_loss(self.network(inputs), targets)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = self.loss_on(batch)
        self.log("train_loss", loss, sync_dist=True)
        distlab.record("train_loss", loss, step=self.global_step)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        loss, size = self.loss_on(batch), len(batch[0])
        # Lightning averages the ranks' sizes in their own type, so as integers it would take 101 samples for 100.
        self.log("val_loss", loss, batch_size=float(size), sync_dist=True)
        # Lightning logs an epoch's values at its last training step.
        distlab.record("val_loss", loss, weight=size, step=self.global_step - 1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05)

    def shard(self, size: int, seed: int) -> DataLoader:
        inputs = torch.randn(size, 8, generator=torch.Generator().manual_seed(seed))
        own = inputs[self.global_rank :: self.trainer.world_size]
        return DataLoader(TensorDataset(own, own.sin().sum(1, keepdim=True)), batch_size=16)

    def train_dataloader(self) -> DataLoader:
        # Every rank must take the same number of steps.
        return self.shard(TRAINING_SIZE - TRAINING_SIZE % self.trainer.world_size, seed=0)

    def val_dataloader(self) -> DataLoader:
        return self.shard(VALIDATION_SIZE, seed=1)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--devices", type=int, default=1)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    trainer = lightning.Trainer(
        strategy="ddp",
        num_nodes=arguments.nodes,
        devices=arguments.devices,
        # Lightning's own sampler pads the shards with repeats, which would count twice in val_loss.
        use_distributed_sampler=False,
        max_epochs=3,
        num_sanity_val_steps=0,
        log_every_n_steps=1,
        logger=CSVLogger("logs", name="regressor"),
        callbacks=[Telemetry()],
        enable_progress_bar=False,
    )
    trainer.fit(Regressor())


if __name__ == "__main__":
    main()
