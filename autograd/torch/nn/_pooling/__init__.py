"""The poolers, and their TorchScript forms."""
