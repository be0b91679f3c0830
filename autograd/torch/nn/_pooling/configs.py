"""Catch a mistake that mmdetection's configs invite."""

import functools
import inspect
import traceback
from collections.abc import Callable
from typing import Any, ParamSpec

import torch

Arguments = ParamSpec("Arguments")


def needs_aligned_in_a_config(init: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """A config that only changes `type` to our class would get torchvision's default where it had mmcv's."""

    @functools.wraps(init)
    def checked(*arguments: Any, **options: Any) -> None:
        if len(arguments) == 1 and "aligned" not in options and _is_building_an_extractor():
            raise ValueError(
                "aligned must be given to a RoIAlign in an mmdetection config: our default is False, and mmcv's is "
                "True. Or keep type='RoIAlign', and add dict(type='tricaffe.torch.mmdet.TricaffeHook') to custom_hooks"
            )
        init(*arguments, **options)

    return checked


def _is_building_an_extractor() -> bool:
    frames = () if torch.compiler.is_compiling() else traceback.walk_stack(inspect.currentframe())
    builders = [
        frame.f_globals.get("__name__", "") for frame, _ in frames if frame.f_code.co_name == "build_roi_layers"
    ]
    return any(name.partition(".")[0] in ("mmdet", "mmrotate") for name in builders)
