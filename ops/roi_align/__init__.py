"""RoIAlign: the Caffe, torchvision and rotated geometries, over one map or several."""
