"""Reuse of block ids, and what caches of any size make of it."""
