"""A hook for mmdetection's and mmrotate's configs. Importing this module needs mmengine, and registers the hook."""

from contextlib import ExitStack
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from .nn import replace_functions
from .nn._swaps.poolers import replace_any

__all__ = ["TricaffeHook"]


@HOOKS.register_module()
class TricaffeHook(Hook):
    """Swaps any poolers of the runner's model as a run begins, and calls `replace_functions` for that run.

    Args:
        **options: Those of `replace_poolers`.
    """

    priority = "HIGHEST"  # before another hook copies the model

    def __init__(self, **options: Any) -> None:
        self.options, self._swaps = options, ExitStack()

    def before_run(self, runner: Any) -> None:
        replace_any(runner.model, self.options)
        self._swaps.enter_context(replace_functions())  # beside that of any run that raised

    def after_run(self, runner: Any) -> None:
        self._swaps.close()
