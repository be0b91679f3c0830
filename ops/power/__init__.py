"""Power: (shift + scale·x)^power."""
