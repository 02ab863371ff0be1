"""Small seeded traces, as plain Python rows for the oracles and as a Trace for the code under test."""

import random
from collections import defaultdict
from datetime import UTC, datetime

import numpy as np
import polars as pl

from traceio.trace import SCHEMA, Quality, Trace

NS = 10**9
START = (
    int(datetime(2025, 3, 29, 22, 58, 30, tzinfo=UTC).timestamp()) * NS
)  # Europe's clocks change that night


def trace_of(rows, **fields):
    """`at` is the arrival in ns. Absent columns are null, and `ok` is true."""
    rows = [
        {"id": str(i), "source_row": i, "ok": True, "arrival": row["at"], **row} for i, row in enumerate(rows)
    ]
    columns = {name: [row.get(name) for row in rows] for name in SCHEMA}
    frame = pl.DataFrame(columns, schema={**SCHEMA, "arrival": pl.Int64}).cast(dict(SCHEMA))
    return Trace(frame.lazy(), Quality(len(rows), len(rows)), **fields)


def random_rows(seed, size=600):
    """Bursts with ties, long silences, failures, unknown values and an unnamed model."""
    rng = np.random.default_rng(seed)
    gaps_ms = rng.exponential(rng.choice([0, 200, 20_000, 2e7], size, p=[0.1, 0.6, 0.28, 0.02]))

    def maybe(value):
        return None if rng.random() < 0.1 else value

    rows = []
    for offset in np.cumsum(gaps_ms.astype(np.int64)).tolist():
        inputs, outputs = int(rng.lognormal(5, 2)), int(rng.lognormal(3, 2))
        rows.append(
            {
                "at": START + offset * 10**6,
                "model": maybe(str(rng.choice(["big", "big", "small", "a Thinking one"]))),
                "ok": bool(rng.random() > 0.15),
                "latency_s": maybe(round(0.03 * outputs + rng.exponential(2), 3) * (rng.random() > 0.05)),
                "input_tokens": maybe(inputs),
                "output_tokens": maybe(outputs),
                "token_count": maybe(inputs - int(rng.choice([3, 3, 3, 7]))),
                "max_tokens": maybe(int(rng.choice([1, 20, 256]))),
                "temperature": maybe(float(rng.choice([0, 0.7, 0.7, 1]))),
            }
        )
    return rows


def key_of(row, by):
    moment = datetime.fromtimestamp(row["at"] // NS, UTC)
    keys = {
        "model": row["model"],
        "status": "ok" if row["ok"] else "failed",
        "hour": moment.replace(minute=0, second=0),
        "day": moment.replace(hour=0, minute=0, second=0),
        "month": moment.replace(day=1, hour=0, minute=0, second=0),
    }
    return tuple(keys[name] for name in by)


def grouped(rows, by, *known, ok=True):
    groups = defaultdict(list)
    for row in rows:
        if (row["ok"] or not ok or "status" in by) and all(row[name] is not None for name in known):
            groups[key_of(row, by)].append(row)
    return dict(groups)


def lines_of(table, by):
    groups = defaultdict(list)
    for line in table.iter_rows(named=True):
        groups[tuple(line[name if name in ("model", "status") else "period"] for name in by)].append(line)
    return dict(groups)


def column(rows, name):
    return np.array([row[name] for row in rows])


def paired(table, groups, by):
    """(the table's lines, the oracle's rows) for every group, once both are known to hold the same ones."""
    lines = lines_of(table, by)
    assert groups and lines.keys() == groups.keys()
    assert table.used == sum(map(len, groups.values()))
    return [(lines[key], groups[key]) for key in groups]


def in_sessions(rows, seed=0):
    """The rows with sessions, users, first tokens and cached counts. Some sessions have links."""
    rng = random.Random(seed)
    for at, row in enumerate(rows):
        session = rng.choice([None, *(f"s{at // 30 + n}" for n in range(4))])
        linked = session is not None and int(session[1:]) % 2
        earlier = range(max(at - 9, 0), at)
        row |= {
            "session": session,
            "user": rng.choice(["ann", "bob", None]),
            "after": [str(n) for n in rng.sample(earlier, min(at, rng.randrange(3)))] if linked else None,
            "think_s": rng.choice([None, None, None, rng.random()]),
            "ttft_s": row["latency_s"] and row["latency_s"] * rng.choice([0.1, 0.3, 1]),
            "cached_tokens": rng.choice([None, 0, rng.randrange(200)]),
        }
    return rows
