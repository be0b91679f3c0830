"""A hook for mmdetection's and mmrotate's configs. Importing this module needs mmengine, and registers the hook."""

from contextlib import ExitStack
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from tricaffe.ops.checks import choice

from .nn import replace_functions
from .nn._swaps.poolers import replace_any

__all__ = ["TricaffeHook"]


@HOOKS.register_module()
class TricaffeHook(Hook):
    """Swaps any poolers of the runner's model as a run begins, and calls `replace_functions` for that run.

    Args:
        **options: Those of `replace_poolers`. `memory_format` may be a name, such as `"channels_last"`.
    """

    priority = "HIGHEST"  # before another hook copies the model

    def __init__(self, **options: Any) -> None:
        if isinstance(name := options.get("memory_format"), str):
            layouts = "contiguous_format", "channels_last"
            options["memory_format"] = getattr(torch, choice("memory_format", name.removeprefix("torch."), layouts))
        self.options, self._swaps = options, ExitStack()

    def swap(self, model: torch.nn.Module) -> None:
        """Make the swaps without a runner, as for a model from `init_detector`."""
        replace_any(model, self.options)
        self._swaps.enter_context(replace_functions())  # beside that of any run that raised

    def before_run(self, runner: Any) -> None:
        self.swap(runner.model)

    def after_run(self, runner: Any) -> None:
        self._swaps.close()
