"""Triton kernels for five Caffe layers. Import `tricaffe.torch` or `tricaffe.jax`."""

from tricaffe.ops.portable import portable

from . import _moved  # noqa: F401

__all__ = ["portable"]
__version__ = "0.5.0"
