"""What the report and the comparison both read from a run."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from replay.store.folder import Run
from replay.store.summary import Summary


def caveats(*summaries: Summary) -> str:
    """What must stay with a title, wherever a page or a figure is copied to."""
    found = {
        "synthetic trace": any(summary.trace.synthetic for summary in summaries),
        "dummy weights": any(summary.server.dummy_weights for summary in summaries),
        "unfinished": not all(summary.finished for summary in summaries),
    }
    return f" ({', '.join(name for name in found if found[name])})" if any(found.values()) else ""


def settings_of(run: Run) -> dict[str, Any]:
    """What was replayed, how and on what, under dotted names. Unknown keys are included."""
    return dict(_flat("", {key: run.summary[key] for key in ("trace", "settings", "server")}))


def _flat(prefix: str, values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and key != "constraint":
            yield from _flat(f"{prefix}{key}.", value)
        else:
            yield prefix + key, value


def as_text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
