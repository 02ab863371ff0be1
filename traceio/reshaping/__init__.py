"""Workloads derived from a trace. These modules work on the rows alone."""
