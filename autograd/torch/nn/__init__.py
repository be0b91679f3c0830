"""The modules: `tc.nn`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._elementwise import AngularMargin, BucketOneHot, CosinAddm, Power, Tile
from ._heads.losses import ArcFaceLoss, CosFaceLoss, CurricularFaceLoss
from ._heads.sharded import ShardedArcFaceLoss, ShardedCosFaceLoss
from ._pooling.planes import CaffeRoIAlign, RoIAlign, RoIAlignRotated
from ._pooling.volumes import RoIAlign3d
from ._swaps.functions import replace_functions, replace_mask_targets

if TYPE_CHECKING:
    from ._pooling.multiscale import MultiScaleRoIAlign
    from ._swaps.poolers import replace_poolers, restore_poolers

__all__ = [
    "AngularMargin",
    "ArcFaceLoss",
    "BucketOneHot",
    "CaffeRoIAlign",
    "CosFaceLoss",
    "CosinAddm",
    "CurricularFaceLoss",
    "MultiScaleRoIAlign",
    "Power",
    "RoIAlign",
    "RoIAlign3d",
    "RoIAlignRotated",
    "ShardedArcFaceLoss",
    "ShardedCosFaceLoss",
    "Tile",
    "replace_functions",
    "replace_mask_targets",
    "replace_poolers",
    "restore_poolers",
]

# These import torchvision where it is installed, which takes seconds: only their users pay for that.
_LAZY = {"MultiScaleRoIAlign": "_pooling.multiscale"} | dict.fromkeys(
    ("replace_poolers", "restore_poolers"), "_swaps.poolers"
)


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f".{_LAZY[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
