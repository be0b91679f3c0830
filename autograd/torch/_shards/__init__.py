"""A sharded head's weight: a tensor of the whole shape, of which each rank stores some rows."""
