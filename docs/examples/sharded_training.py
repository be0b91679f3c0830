"""Train a DDP backbone beside a class-sharded ArcFace loss, on made-up identities.

    torchrun --nproc-per-node 2 docs/examples/sharded_training.py --checkpoint run

Run it again, with any number of processes, and it goes on from the checkpoint.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

from tricaffe.torch.nn import ShardedArcFaceLoss

CLASSES, FEATURES, EMBEDDING_SIZE, BATCH = 1001, 64, 32, 120


def train(steps: int, checkpoint: Path, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    identities = torch.randn(CLASSES, FEATURES).to(device)
    backbone = DistributedDataParallel(torch.nn.Linear(FEATURES, EMBEDDING_SIZE, device=device))
    head = ShardedArcFaceLoss(
        CLASSES, EMBEDDING_SIZE, margin=0.3, scale=32.0, sample_rate=0.5, full_state_dict=False, device=device
    )
    model = torch.nn.ModuleDict({"backbone": backbone, "head": head})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)

    def state(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    done = 0
    if finished := sorted(checkpoint.glob("*/.metadata")):  # written last, so an interrupted save has none
        saved = state(0)
        dcp.load(saved, checkpoint_id=finished[-1].parent)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        done = saved["step"]

    for step in range(done, done + steps):
        torch.manual_seed(1 + step * ranks + rank)
        labels = torch.randint(CLASSES, (BATCH // ranks,), device=device)
        inputs = identities[labels] + 0.1 * torch.randn(len(labels), FEATURES, device=device)
        loss, stats = head(backbone(inputs), labels, return_stats=True)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        if rank == 0 and step % 10 == 0:
            accuracy = (stats.label_cosine > stats.rival_cosine).float().mean()  # rank 0's rows, the sampled classes
            print(f"step {step}: loss {loss.item():.3f}, accuracy {accuracy.item():.2f}")
    dcp.save(state(done + steps), checkpoint_id=checkpoint / f"step_{done + steps:09}")

    labels = torch.arange(rank, CLASSES, ranks, device=device)  # the ranks' row counts may differ
    with torch.no_grad():
        _, nearest = head.top_k(backbone(identities[labels]), 5)
    found = (nearest == labels[:, None]).sum()
    dist.all_reduce(found)
    if rank == 0:
        print(f"top-5 accuracy {found.item() / CLASSES:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, required=True, help="a directory that every rank can reach")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl")
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    train(args.steps, args.checkpoint, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
