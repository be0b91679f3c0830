"""Train a class-sharded ArcFace loss with Hugging Face's Trainer, on made-up identities. It needs transformers.

    torchrun --nproc-per-node 2 docs/examples/transformers_training.py --checkpoint run --epochs 5

Run it again with more epochs, and it goes on from the checkpoint.
"""

import argparse
from pathlib import Path

import torch
from transformers import PretrainedConfig, PreTrainedModel, Trainer, TrainingArguments

import tricaffe.torch as tc

CLASSES, FEATURES, EMBEDDING_SIZE = 101, 64, 32


class Config(PretrainedConfig):
    model_type = "recogniser"


class Recogniser(PreTrainedModel):
    config_class = Config

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.backbone = torch.nn.Linear(FEATURES, EMBEDDING_SIZE)
        self.head = tc.nn.ShardedArcFaceLoss(CLASSES, EMBEDDING_SIZE, 0.3, scale=32.0)
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        """Without this, `from_pretrained` leaves a head that the checkpoint lacks uninitialised."""
        if module is self.head:
            module.reset_parameters()
        else:
            super()._init_weights(module)

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": self.head(self.backbone(inputs), labels)}


class ShardedTrainer(Trainer):
    """The Trainer calls `state_dict()` only on the rank that saves, but every rank must."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        weights = self.model.state_dict()
        if self.args.should_save:
            self._save(output_dir, weights)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self.args.should_save:
            self.optimizer.state_dict()
        super()._save_optimizer_and_scheduler(output_dir)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, required=True, help="a directory that every rank can reach")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    settings = TrainingArguments(  # this makes the process group
        str(args.checkpoint),
        num_train_epochs=args.epochs,
        per_device_train_batch_size=40,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        save_strategy="epoch",
        use_cpu=not torch.cuda.is_available(),
    )
    torch.manual_seed(0)
    labels = torch.arange(480) % CLASSES
    inputs = torch.randn(CLASSES, FEATURES)[labels] + 0.1 * torch.randn(len(labels), FEATURES)
    data = torch.utils.data.StackDataset(inputs=inputs, labels=labels)
    trainer = ShardedTrainer(Recogniser(Config()), settings, train_dataset=data)
    trainer.train(resume_from_checkpoint=any(args.checkpoint.glob("checkpoint-*")))
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()

    model = Recogniser.from_pretrained(args.checkpoint).to(settings.device)
    found = model.head.predict(model.backbone(inputs.to(settings.device))).cpu()  # every rank must call this
    trainer.accelerator.print(f"accuracy of the reloaded model: {(found == labels).float().mean():.2f}")


if __name__ == "__main__":
    main()
