"""The peak of each heatmap, as if it had been resized to its box."""
