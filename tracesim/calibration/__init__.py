"""From real runs, or a probe of a server, to a profile."""
