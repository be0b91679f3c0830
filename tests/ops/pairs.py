"""Calls that differ in one thing, which a later one must not take from an earlier one.

Each function takes a device, and yields `(call, inputs)` while any switches are set. The first input has a gradient.
"""

import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from bench.runner import deterministic
from tests.support import switches
from tests.support.cases import BOXES, LABELS, uniform
from tricaffe.ops import tuning, tuning_file
from tricaffe.torch import _executor


def _cube(api, x):
    return api.power(x, 3.0, 0.5, 1.0)


def _pool(api, x, boxes):
    return api.roi_align(x, boxes, 2, 0.5, 2)


def _loss(api, embeddings, weight):
    return api.margin_cross_entropy(embeddings, weight, LABELS.to(weight.device), scale=4.0)


def _floats(device, *shape):
    return uniform(*shape).to(device, torch.float32)


def _scene(device):
    return [_floats(device, 2, 3, 10, 19), BOXES.to(device, torch.float32)]


def alignment(device):
    room = _floats(device, 4100)
    for first in (0, 1):
        yield _cube, [room[first : first + 4096]]


def alignment_of_a_map_in_a_list(device):
    def pyramid(api, fine, coarse, boxes):
        return api.multiscale_roi_align([fine, coarse], boxes, 1, [0.5, 0.25], 1, canonical_scale=16, canonical_level=2)

    fine, room = _floats(device, 2, 10, 19, 16).permute(0, 3, 1, 2), _floats(device, 1601)
    for first in (0, 1):
        yield pyramid, [fine, room[first : first + 1600].view(2, 5, 10, 16).permute(0, 3, 1, 2), _scene(device)[1]]


def strides(device):
    room = _floats(device, 32, 64)
    for x in (room[:, :32].contiguous(), room[:, ::2]):
        yield _cube, [x]


def types(device):
    for dtype in (torch.float16, torch.bfloat16):
        yield _cube, [uniform(64).to(device, dtype)]


def box_counts(device):
    x, boxes = _scene(device)
    for count in (5, 3):
        yield _pool, [x, boxes[:count]]


def deterministic_mode(device):
    with switches.roi_backward("scatter"):
        for on in (False, True):
            with deterministic(on):
                yield _pool, _scene(device)


def tf32(device):
    """The second call must be as exact as float32. The first has no say, since all its products are 0."""
    matmul, weight = torch.backends.cuda.matmul, _floats(device, 11, 32)
    before = matmul.fp32_precision
    try:
        for matmul.fp32_precision, factor in (("tf32", 0), ("ieee", 1)):
            yield _loss, [_floats(device, 5, 32) * factor, weight]
    finally:
        matmul.fp32_precision = before


def overridden_table(device):
    for entries in ({}, {"power/4": {"bytes": 512, "warps": 1}}):
        with tuning.overridden(entries):
            yield _cube, [_floats(device, 300)]


def users_table(device):
    yield _pool, _scene(device)
    arch = _executor.machine_of(torch.device(device)).arch
    with tempfile.TemporaryDirectory() as folder, patch.dict("os.environ", TRICAFFE_TUNING=f"{folder}/tuned.json"):
        tuned = tuning_file.Tuned(arch, "", "", {"roi_boxes/nchw32": {"enabled": 0}})
        tuning_file.write(Path(folder, "tuned.json"), tuned)
        yield _pool, _scene(device)


def margins(device):
    """A number beyond float32's range reaches the kernel in more parts."""
    cosine, labels = uniform(5, 11).to(device), LABELS.to(device)
    for margin, scale in ((0.5, 2.0), (0.2, 1.0), (0.2, 1e60), (1e-40, 1.0)):
        yield lambda api, x, m=margin, s=scale: api.angular_margin(x, labels, m, scale=s), [cosine]


def margin_as_a_tensor(device):
    cosine, labels, margin = _floats(device, 5, 11), LABELS.to(device), torch.tensor(0.5)
    for value in (0.5, 0.25):
        yield lambda api, x, m: api.angular_margin(x, labels, m), [cosine, margin.fill_(value)]


def options_that_change_in_place(device):
    """Each is one object throughout. The reference takes plain numbers."""
    for scale, bins in ((np.array(0.5), [2, 2]), (torch.tensor(0.5), np.array([2, 2])), (0.5, [2, 2])):

        def pool(api, *inputs, scale=scale, bins=bins):
            given = (bins, scale) if "tricaffe" in api.__name__ else (tuple(map(int, bins)), float(scale))
            return api.roi_align(*inputs, *given, 2)

        yield pool, _scene(device)
        if not isinstance(scale, float):
            scale[...] = 0.25
            yield pool, _scene(device)
        bins[1] = 1
        yield pool, _scene(device)


PAIRS = [
    alignment,
    alignment_of_a_map_in_a_list,
    strides,
    types,
    box_counts,
    deterministic_mode,
    tf32,
    overridden_table,
    users_table,
    margins,
    margin_as_a_tensor,
    options_that_change_in_place,
]
