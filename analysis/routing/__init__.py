"""Which replica of a fleet gets each request."""
