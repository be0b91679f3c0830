"""What the loops for a CPU share. Numba compiles them."""
