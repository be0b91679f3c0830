"""`trainer_worker.py LIBRARY DIRECTORY`, under torchrun: the library's example, with and without a stop."""

import functools
import importlib
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import tricaffe.torch as tc


def example(library):
    return importlib.import_module(f"docs.examples.{library}_training")


def train(library, checkpoint, epochs, *flags, kind=lambda sharded, plain: sharded):
    """Returns what was saved. `kind` picks the head's class. Every head starts with the same centres."""

    def build(sharded, plain, classes, size, *args, **options):
        start = {"weight": torch.randn(classes, size, generator=torch.Generator().manual_seed(1), device="cpu")}
        head = kind(sharded, plain)(classes, size, *args, **options)
        if not head.weight.is_meta:  # as it is in `from_pretrained`
            head.load_state_dict(start)
            head._is_hf_initialized = True
            torch.manual_seed(2)  # the two kinds draw differently, and transformers draws the backbone next
        return head

    pairs = {f"Sharded{name}": getattr(tc.nn, name) for name in ("ArcFaceLoss", "CosFaceLoss")}
    heads = {name: functools.partial(build, getattr(tc.nn, name), plain) for name, plain in pairs.items()}
    with (
        mock.patch.object(sys, "argv", ["", f"--checkpoint={checkpoint}", f"--epochs={epochs}", *flags]),
        mock.patch.multiple(tc.nn, **heads),
    ):
        example(library).main()
    if library == "lightning":
        return torch.load(checkpoint)["state_dict"]
    return load_file(checkpoint / (str(epochs) if library == "accelerate" else "") / "model.safetensors")


def whole(_, plain):
    return plain


def averages(directory):
    """The head is in the copy that each callback averages."""
    last = train("lightning", directory / "last", 3)
    for kind in ("ema", "swa"):
        averaged = train("lightning", directory / kind, 3, f"--average={kind}")
        wanted = train("lightning", directory / f"whole {kind}", 3, f"--average={kind}", kind=whole)
        torch.testing.assert_close(averaged, wanted)
        assert not torch.allclose(averaged["head.weight"], last["head.weight"], atol=1e-3)
    copied = torch.load(directory / "swa")["callbacks"]["StochasticWeightAveraging"]["average_model_state"]
    torch.testing.assert_close(copied["head.weight"], averaged["head.weight"])
    with (
        mock.patch.object(example("lightning").BuildFirst, "setup", lambda *_, **__: None),
        pytest.raises(ValueError, match=r"StochasticWeightAveraging copied the model before it had head\.weight"),
    ):
        train("lightning", directory / "late", 3, "--average=swa")


def evaluations(checkpoint):
    """Outside `fit`, Lightning copies rank 0's parameters by itself."""
    import lightning

    class Evaluated(example("lightning").Recogniser):
        def test_step(self, batch):
            return self.validation_step(batch)

        def predict_step(self, batch):
            return self(batch[0])

    trainer, model = lightning.Trainer(strategy="ddp", devices=2, logger=False), Evaluated()
    data = torch.utils.data.DataLoader(example("lightning").identities(), 40)
    found = [run(model, data, ckpt_path=checkpoint) for run in (trainer.validate, trainer.test, trainer.predict)]
    assert found[0] == found[1] and found[0][0]["accuracy"] > 0.5 and len(found[2]) == 6
    torch.testing.assert_close(
        model.head.unsharded().weight.detach(), torch.load(checkpoint)["state_dict"]["head.weight"]
    )


def alone(library, directory):
    """What two ranks trained predicts and exports in one process."""
    if library == "lightning":
        model = example(library).Recogniser.load_from_checkpoint(directory / "unbroken")
        weights = torch.load(directory / "unbroken")["state_dict"]
    else:
        model = example(library).Recogniser.from_pretrained(directory / "unbroken")
        weights = load_file(directory / "unbroken" / "model.safetensors")

    class Served(torch.nn.Module):
        def forward(self, x):
            return self.model.head.predict(self.model.backbone(x))

    served, x = Served(), torch.randn(9, 64)
    served.model = torch.nn.ModuleDict(dict(model.named_children()))
    embeddings = torch.nn.functional.linear(x, weights["backbone.weight"], weights["backbone.bias"])
    wanted = (embeddings @ torch.nn.functional.normalize(weights["head.weight"]).T).argmax(1)
    assert torch.equal(served(x), wanted) and torch.equal(torch.export.export(served, (x,)).module()(x), wanted)
    print("opened alone")


def pretrained(checkpoint, weights):
    """A head that was saved comes back, and one that was not is drawn anew."""
    load = example("transformers").Recogniser.from_pretrained
    torch.testing.assert_close(load(checkpoint).head.unsharded().weight.detach(), weights["head.weight"])
    torch.distributed.barrier()
    if torch.distributed.get_rank() == 0:
        save_file({name: x for name, x in weights.items() if "head" not in name}, checkpoint / "model.safetensors")
    torch.distributed.barrier()
    centres = load(checkpoint).head.unsharded().weight
    assert len(centres.unique(dim=0)) == len(centres) and 0.009 < centres.std() < 0.011


def main(library, directory):
    unbroken = train(library, directory / "unbroken", 2)
    stopped = {name: x.clone() for name, x in train(library, directory / "stopped", 1).items()}
    assert not torch.allclose(stopped["head.weight"], unbroken["head.weight"], atol=1e-3)
    torch.testing.assert_close(train(library, directory / "stopped", 2), unbroken, rtol=0, atol=0)
    torch.testing.assert_close(train(library, directory / "whole", 2, kind=whole), unbroken)
    if library == "lightning":
        evaluations(directory / "unbroken")
        averages(directory)
    if library == "transformers":
        pretrained(directory / "stopped", unbroken)
    print(f"rank {torch.distributed.get_rank()} passed")


if __name__ == "__main__":
    (alone if "alone" in sys.argv[3:] else main)(sys.argv[1], Path(sys.argv[2]))
