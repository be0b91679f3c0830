"""The nearest classes by cosine, without the matrix of all cosines."""
