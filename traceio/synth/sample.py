"""The trace named `sample`, on which every command can be tried with no download."""

from pathlib import Path

from traceio.common.cache import cache_dir

SAMPLE = "sample"

_ROWS = 2000
_SPAN_S = 900  # dense enough to load a server


def sample_file() -> Path:
    """Made on first use. Its name and each of its ids say that it is synthetic."""
    path = cache_dir() / "samples" / "1" / "synthetic-sample.jsonl"
    if not path.is_file():
        from traceio.synth.files import BUCKETS, synth

        path.parent.mkdir(parents=True, exist_ok=True)
        synth(path, BUCKETS, _ROWS, span_s=_SPAN_S)
    return path
