"""Tile: copies of an array joined along one axis."""
