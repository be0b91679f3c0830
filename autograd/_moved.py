"""Stored files name a class or function by its private module. This keeps the names that have moved resolving."""

import sys
from importlib import import_module
from types import ModuleType

# By the stored name of a module: where its contents are now, and those of them that a file can name.
_MOVED = {
    "torch.nn._layers": {
        "torch.nn._elementwise": "Power Tile BucketOneHot CosinAddm AngularMargin",
        "torch.nn._pooling.planes": "CaffeRoIAlign RoIAlign RoIAlignRotated",
    },
    "torch.nn._losses": {"torch.nn._heads.losses": "ArcFaceLoss CosFaceLoss CurricularFaceLoss"},
    "torch.nn._sharded": {"torch.nn._heads.sharded": "ShardedArcFaceLoss _distribute_weight _take_own_shard"},
    "torch.nn._poolers": {"torch.nn._pooling.multiscale": "MultiScaleRoIAlign"},
    "torch.nn._pyramid": {"torch.nn._pooling.pyramid": "pool_named_maps read_scales"},
    "torch.nn._extractors": {
        "torch.nn._pooling.extractors": "RoIAlignRotatedDegrees Extractor Detectron2Pooler MMDetExtractor"
    },
    "ops.margin_loss.head": {"ops.margin_loss.whole": "Stats"},
}


class _Forwarder(ModuleType):
    """It imports on demand, since the new homes import PyTorch and torchvision."""

    __file__ = __file__

    def __getattr__(self, name: str) -> object:
        for home, names in _MOVED[self.__name__.removeprefix("tricaffe.")].items():
            if name in names.split():
                return getattr(import_module(f"tricaffe.{home}"), name)
        raise AttributeError(name)


sys.modules |= {f"tricaffe.{name}": _Forwarder(f"tricaffe.{name}") for name in _MOVED}
