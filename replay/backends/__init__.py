"""What answers requests: a server at a URL, one that we start, or the in-process engine."""
