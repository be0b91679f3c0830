"""RoIAlign for volumes. Each axis is sampled as in `roi_align`, by the code in `boxes`."""
