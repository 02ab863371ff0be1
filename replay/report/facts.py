"""What the report and the comparison both read from a run."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import polars as pl

from replay.store.folder import REQUESTS, Run


def scan(run: Run) -> pl.LazyFrame:
    return pl.scan_parquet(run.path / REQUESTS, glob=False)


def caveats(*runs: Run) -> str:
    """What must stay with a title, wherever a page or a figure is copied to."""
    found = {
        "synthetic trace": any(run.summary["trace"]["synthetic"] for run in runs),
        "dummy weights": any(run.summary["server"]["dummy_weights"] for run in runs),
        "unfinished": not all(run.summary["finished"] for run in runs),
    }
    return f" ({', '.join(name for name in found if found[name])})" if any(found.values()) else ""


def settings_of(summary: dict[str, Any]) -> dict[str, Any]:
    """What was replayed, how and on what, under dotted names."""
    return dict(_flat("", {key: summary[key] for key in ("trace", "settings", "server")}))


def _flat(prefix: str, values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and key != "constraint":
            yield from _flat(f"{prefix}{key}.", value)
        else:
            yield prefix + key, value


def as_text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
