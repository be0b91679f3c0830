"""What the ops on boxes share: one axis's samples, batches of boxes, long sums, and the plumbing of the CPU's loops."""
