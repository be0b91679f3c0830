"""An optimiser's step on some rows of a parameter, in place. Only PyTorch has it."""
