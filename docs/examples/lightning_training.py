"""Train a class-sharded ArcFace loss with Lightning, on made-up identities. It needs lightning.

    torchrun --nproc-per-node 2 docs/examples/lightning_training.py --checkpoint run.ckpt --epochs 5

Run it again with more epochs, and it goes on from the checkpoint. `Recogniser.load_from_checkpoint` opens that in one
process too.
"""

import argparse
import os
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch.utils.data import DataLoader, TensorDataset

import tricaffe.torch as tc

CLASSES, FEATURES, EMBEDDING_SIZE = 101, 64, 32


class Recogniser(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = torch.nn.Linear(FEATURES, EMBEDDING_SIZE)

    def configure_model(self) -> None:
        """Lightning has made the process group by now. It may call this more than once."""
        if not hasattr(self, "head"):
            self.head = tc.nn.ShardedArcFaceLoss(CLASSES, EMBEDDING_SIZE, 0.3, scale=32.0)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = self.head(self.backbone(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.head.predict(self.backbone(inputs))

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("accuracy", (self(batch[0]) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class BuildFirst(lightning.Callback):
    """StochasticWeightAveraging copies the model before `configure_model`, where it would lack the head."""

    def setup(self, trainer: lightning.Trainer, model: lightning.LightningModule, stage: str) -> None:
        model.configure_model()


def identities() -> TensorDataset:
    lightning.seed_everything(0)
    labels = torch.arange(480) % CLASSES
    return TensorDataset(torch.randn(CLASSES, FEATURES)[labels] + 0.1 * torch.randn(len(labels), FEATURES), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--average", choices=("ema", "swa"), help="keep an average of the weights")
    args = parser.parse_args()
    averaging = {
        "ema": [WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9))],
        "swa": [BuildFirst(), StochasticWeightAveraging(swa_lrs=0.05, swa_epoch_start=2)],
    }
    data = identities()
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        max_epochs=args.epochs,
        gradient_clip_val=1.0,
        callbacks=averaging.get(args.average),
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Recogniser(), DataLoader(data, 40), ckpt_path=args.checkpoint if args.checkpoint.exists() else None)
    trainer.save_checkpoint(args.checkpoint)


if __name__ == "__main__":
    main()
