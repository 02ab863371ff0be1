"""Batch generation: answer every row of a data set and store the answers beside it."""

from replay.generate.job import Generation, generate

__all__ = ["Generation", "generate"]
