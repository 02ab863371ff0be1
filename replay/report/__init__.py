"""A run as people read it, on a page and in the terminal."""
