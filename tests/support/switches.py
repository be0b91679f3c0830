"""Context managers that choose which code a call runs."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest
import torch

import tricaffe
from bench.gpu import REHEARSAL
from tricaffe.ops import tuning
from tricaffe.ops.launch import Machine

HAS_GPU = torch.cuda.is_available()
AS_ON_A_GPU = HAS_GPU or REHEARSAL  # a rehearsal collects and runs the tests that a GPU would


@contextmanager
def route(name):
    """Yields the device. "formula" is what RoIAlign runs on devices that are not here."""
    with tricaffe.portable() if name == "portable" else nullcontext(), pytest.MonkeyPatch.context() as change:
        if name == "kernels" and not HAS_GPU:
            change.setenv("TRITON_INTERPRET", "1")
        if name == "formula":
            change.setattr("tricaffe.ops.host.LOOPS", {})
        yield "cuda" if HAS_GPU and name == "kernels" else "cpu"


@contextmanager
def small_blocks():
    """Blocks so small that a test's few elements span several programs, loop trips and chunks."""
    streaming = {"bytes": 512, "warps": 1}
    products = {"rows": 16, "classes": 16, "depth": 16, "warps": 1}
    entries = {name: streaming for name, fields in tuning.TABLE["default"].items() if fields.keys() == streaming.keys()}
    entries |= dict.fromkeys(("loss_statistics", "loss_logits", "loss_centres", "loss_embeddings", "top_k"), products)
    entries["roi_gather"] = entries["roi_scatter"] = entries["roi3d_gather"] = {"bins": 4, "channels": 4, "warps": 1}
    entries["paste"] = {"rows": 2, "steps": 2, "columns": 8, "warps": 1}
    entries["keypoints"] = {"cell_rows": 4, "cell_columns": 4, "rows": 4, "columns": 8, "warps": 1}
    entries["loss"] = {"granule": 16, "most_classes": 48}
    entries["roi_rows"] = {"rows": 2, "channels": 4, "step": 2, "warps": 1}
    entries["roi_boxes"] = {"taps": 8, "channels": 2, "warps": 1}
    entries["roi3d_rows"] = {"enabled": 1, "least_channels": 0, "channels": 2, "warps": 2}
    entries["roi_tiles"] = {"height": 4, "width": 8, "channels": 16, "entries": 16, "warps": 1}
    entries["roi3d_tiles"] = entries["roi_tiles"] | {"depth": 2}
    with (
        patch.multiple("tricaffe.torch._arrays", PIECE=24, CPU_ENTRIES=64),
        patch("tricaffe.ops.arrays.CPU_ENTRIES", 64),
        tuning.overridden(entries),
    ):
        yield


def gpu_blocks(processors=4):
    """PyTorch's interpreter plans as for an H100. A GPU keeps its own block sizes."""
    machine = Machine("sm_90", processors)
    return nullcontext() if HAS_GPU else patch("tricaffe.torch._executor.machine_of", lambda device: machine)


@contextmanager
def wide_offsets():
    """With the limit at 0, every launch takes its 64-bit variant."""
    with patch("tricaffe.ops.launch.INT32_REACH", 0), tuning.overridden({}):
        yield


def roi_forward(kernel):
    """For the bilinear mean of few samples on NCHW maps: "rows", "boxes", or "ordered" boxes, whatever the sizes."""
    order = {"least_boxes": 0 if kernel == "ordered" else 2**62, "least_channels": 0}
    return tuning.overridden({"roi_boxes": {"enabled": int(kernel != "rows")}, "roi_order": order})


def roi_backward(kernel):
    """RoIAlign's "scatter" or "tiles" kernel, whatever the sizes."""
    limits = {"least_tiles": 2**62 if kernel == "scatter" else 0, "tiles_per_atomic": 2**62}
    return tuning.overridden({"roi_backward": limits})
