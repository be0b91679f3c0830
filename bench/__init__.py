"""Benchmarks, the kernel report and the tuner: `python -m bench --help`."""
