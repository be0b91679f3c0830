"""Triton kernels for five Caffe layers. Import `tricaffe.torch` or `tricaffe.jax`."""

__version__ = "0.1.0"
