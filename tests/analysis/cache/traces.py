"""Small traces with block ids, in memory and as files."""

import json
from datetime import UTC, datetime, timedelta

import polars as pl

from tests.analysis.cache import twins
from traceio.trace import SCHEMA, Quality, Trace

START = datetime(2025, 8, 1, tzinfo=UTC)


def make_trace(lists, block_size=4, seconds=None, **columns):
    count = len(lists)
    given = {
        "id": [f"r{n}" for n in range(count)],
        "source_row": range(count),
        "source_file": [0] * count,
        "arrival": [START + timedelta(seconds=s) for s in seconds or range(count)],
        "ok": [True] * count,
        "block_ids": lists,
        **columns,
    }
    frame = pl.DataFrame(
        [pl.Series(name, given.get(name, [None] * count), kind) for name, kind in SCHEMA.items()]
    )
    return Trace(frame.lazy(), Quality(count, count), block_size=block_size)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def reuse_file(path, wrong=()):
    """A SwissAI reuse file whose time steps back once and whose first row is exported twice."""
    requests = twins.random_requests(3, scopes=1)
    requests = [(0, [4, 5, 6]), (0, [4, 5, 6]), *requests]
    rows = [
        {
            "id": f"r{max(n, 1)}",
            "created_at": f"2025-08-01T00:{(max(n, 1) + 30) % 59:02d}:00.000Z",
            "bucket_ids": ids,
            "total_buckets": len(ids),
            "reused_buckets": hits + (n in wrong),
            "reuse_percentage": 0.0,
        }
        for n, ((_, ids), hits) in enumerate(zip(requests, twins.lru(requests), strict=True))
    ]
    return write_rows(path, rows)
