"""A simulator of vLLM, and the calibration that ties it to a real card."""
