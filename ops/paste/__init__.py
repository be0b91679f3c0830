"""Masks pasted into their boxes on an image: RoIAlign's way back."""
