"""The errors that the three packages raise on purpose."""

from pathlib import Path


class TraceError(ValueError):
    """Bad usage or input. The message gives the file, line, value and remedy in a line or two."""


def damaged_parquet(path: Path) -> TraceError:
    return TraceError(f"{path.name} is a cut-off or damaged Parquet file. Copy or write it again.")
