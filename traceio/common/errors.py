"""The errors that the three packages raise on purpose."""


class TraceError(ValueError):
    """Bad usage or input. The message gives the file, line, value and remedy in a line or two."""
