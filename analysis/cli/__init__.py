"""`python -m analysis`."""
