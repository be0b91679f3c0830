"""Triton kernels for five Caffe layers. Import `tricaffe.torch` or `tricaffe.jax`."""

from tricaffe.ops.portable import portable

__all__ = ["portable"]
__version__ = "0.1.0"
