"""Sending requests when they are due, and watching the run."""
