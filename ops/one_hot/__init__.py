"""Bucketed one-hot, with the surrogate gradient of MyCaffe."""
