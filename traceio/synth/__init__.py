"""Synthetic files in the layout of the published ones."""
