"""Train a class-sharded CosFace loss with accelerate, on made-up identities. It needs accelerate.

    torchrun --nproc-per-node 2 docs/examples/accelerate_training.py --checkpoint run --epochs 5

Run it again with more epochs, and it goes on from the checkpoint.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

import tricaffe.torch as tc

CLASSES, FEATURES, EMBEDDING_SIZE = 101, 64, 32


class Recogniser(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = torch.nn.Linear(FEATURES, EMBEDDING_SIZE)
        self.head = tc.nn.ShardedCosFaceLoss(CLASSES, EMBEDDING_SIZE, scale=32.0)

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self.head(self.backbone(inputs), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, required=True, help="a directory that every rank can reach")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    accelerator = Accelerator(cpu=not torch.cuda.is_available())  # this makes the process group
    torch.manual_seed(0)
    labels = torch.arange(480) % CLASSES
    data = TensorDataset(torch.randn(CLASSES, FEATURES)[labels] + 0.1 * torch.randn(len(labels), FEATURES), labels)
    model = Recogniser()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, 40))

    saved = {int(path.name): path for path in args.checkpoint.glob("[0-9]*")}  # by the epochs that were done
    if done := max(saved, default=0):
        accelerator.load_state(saved[done])
    for epoch in range(done, args.epochs):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(loss := model(*batch))
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        accelerator.print(f"epoch {epoch}: loss {loss.item():.3f}")
    accelerator.save_state(args.checkpoint / str(args.epochs))
    accelerator.wait_for_everyone()


if __name__ == "__main__":
    main()
