"""`python write.py FOLDER N` stores what the installed release makes, as format N, each with a call and its result.

To add a format, install its commit beside the oldest PyTorch, and run this. It never writes a file again. Run it once
more where `make test-detectors` runs, for the swapped extractors.
"""

import copy
import io
import itertools
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from zipfile import ZIP_DEFLATED, ZipFile

import torch

import tricaffe.torch as tc


def modules():
    maps, boxes = torch.randn(1, 1, 16, 16), torch.tensor([[0, 1.5, 2.2, 20.1, 17.3]])
    rows, labels = torch.rand(3, 4), torch.tensor([1, -1, 3])
    pyramid = {"a": maps, "b": maps[..., ::2, ::2]}, boxes, [(64, 64)]
    yield "power", tc.nn.Power(2.0, 0.5, 1.0), (rows,)
    yield "tile", tc.nn.Tile(2), (rows,)
    yield "one hot", tc.nn.BucketOneHot([0, 0.3, 1]), (rows,)
    yield "cosin_add_m", tc.nn.CosinAddm(0.4), (rows, labels)
    yield "margin", tc.nn.AngularMargin(0.3, scale=4.0), (rows, labels)
    yield "caffe", tc.nn.CaffeRoIAlign(2, 0.5), (maps, boxes)
    yield "roi_align", tc.nn.RoIAlign(2, 0.5, memory_format=torch.channels_last), (maps, boxes)
    yield "rotated", tc.nn.RoIAlignRotated(2, 0.5), (maps, torch.tensor([[0, 9, 8, 7, 6, 0.5]]))
    yield "pyramid", tc.nn.MultiScaleRoIAlign(["a", "b"], 2), pyramid
    for name in ("ArcFaceLoss", "CosFaceLoss", "ShardedArcFaceLoss"):
        yield name, getattr(tc.nn, name)(5, 4, 0.3, sub_centers=2), (rows, labels)
    if hasattr(tc.nn, "CurricularFaceLoss"):  # from format 2 on
        yield "kept scales", tc.nn.MultiScaleRoIAlign(["a", "b"], 2, keep_scales=True), pyramid
        yield "top-k", tc.nn.ArcFaceLoss(5, 4, inter_top_k=2), (rows, labels)
        for head in (tc.nn.CurricularFaceLoss(5, 4), tc.nn.ShardedArcFaceLoss(5, 4, curricular=True)):
            head(rows, labels)  # which moves t
            yield f"curricular {type(head).__name__}", head.eval(), (rows, labels)
    if hasattr(tc.nn, "RoIAlign3d"):  # from format 3 on
        yield (
            "volume",
            tc.nn.RoIAlign3d(2),
            (maps[None].expand(1, 1, 3, 16, 16), torch.tensor([[0, 1, 2, 0, 9, 8, 2.0]])),
        )
        yield "sharded cosface", tc.nn.ShardedCosFaceLoss(5, 4, full_state_dict=True), (rows, labels)
        yield "sparse", tc.nn.ArcFaceLoss(5, 4, sample_rate=0.5, sparse_grad=True).eval(), (rows, labels)


class Together(torch.nn.ModuleList):
    def forward(self, inputs):
        return [module(*own) for module, own in zip(self, inputs, strict=True)]


def saved(save, graph):
    """Without what only serves tracebacks, which names this machine's folders."""
    for node in graph.graph.nodes if save is torch.export.save else ():
        node.meta.pop("stack_trace", None)
    save(graph, file := io.BytesIO())
    with ZipFile(file) as whole, ZipFile(slim := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):
                archive.writestr(name, whole.read(name))
    return torch.frombuffer(bytearray(slim.getvalue()), dtype=torch.uint8)


def graphs():
    """By name: the bytes of a file, its inputs and its results."""
    chosen = [(name, module, x) for name, module, x in modules() if "sharded" not in name.lower()]
    model = Together(module.train("curricular" in name or module.training) for name, module, _ in chosen)
    inputs = [x for *_, x in chosen]
    found = {"exported": (saved(torch.export.save, torch.export.export(model, (inputs,))), (inputs,))}
    results = {"exported": [x.detach() for x in model(inputs)]}
    for name, module, x in chosen:
        if name in ("roi_align", "pyramid", "volume") and hasattr(type(module), "_channels_last"):
            found[name], results[name] = (saved(torch.jit.save, torch.jit.script(module)), x), module(*x)
    return {name: (*found[name], results[name]) for name in found}


def extractors():
    from detectron2.modeling.poolers import ROIPooler
    from mmdet.models.roi_heads.roi_extractors import SingleRoIExtractor

    maps = [torch.randn(1, 1, 16, 16), torch.randn(1, 1, 8, 8)]
    rois = torch.tensor([[0, 1.5, 2.2, 20.1, 17.3], [0, 3, 4, 250, 240]])
    turned = [SimpleNamespace(tensor=torch.tensor([[30, 20, 25, 9, 40.0], [90, 99, 240, 230, -10]]))]
    yield "mmdet", SingleRoIExtractor({"type": "RoIAlign", "output_size": 2}, 1, [8, 16]), (maps, rois)
    yield "detectron2", ROIPooler(2, [1 / 8, 1 / 16], 0, "ROIAlignV2"), (maps, [SimpleNamespace(tensor=rois[:, 1:])])
    yield "detectron2 rotated", ROIPooler(2, [1 / 8, 1 / 16], 2, "ROIAlignRotated"), (maps, turned)


def optimisers():
    """By name: a head and its optimiser after two steps, a further gradient, and the weight after that one's step."""
    found = {}
    for kind, dtype in itertools.product(("SGD", "AdamW"), (torch.float32, torch.bfloat16)):
        head, options = tc.nn.ArcFaceLoss(5, 4, dtype=dtype), {"momentum": 0.9} if kind == "SGD" else {}
        optimizer = getattr(tc.optim, kind)(head.parameters(), 0.1, lazy=True, **options)
        for grad in torch.randn(3, 5, 4).to(dtype):
            before, head.weight.grad = copy.deepcopy((head, optimizer)), grad.to_sparse(1)
            optimizer.step()
        found[f"{kind} {dtype}"] = *before, grad, head.weight.detach()
    return found


def with_results(found):
    return {name: (module, inputs, module(*inputs).detach()) for name, module, inputs in found}


def swapped():
    return with_results((name, tc.nn.replace_poolers(Together([x]))[0], inputs) for name, x, inputs in extractors())


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    kinds = (
        {"extractors": swapped} if find_spec("mmdet") else {"format": lambda: with_results(modules()), "graphs": graphs}
    )
    kinds |= {"optimisers": optimisers} if hasattr(tc, "optim") and "format" in kinds else {}
    for kind, make in kinds.items():
        if not (path := Path(sys.argv[1], f"{kind}{sys.argv[2]}.pt")).exists():
            torch.save(make(), path)
