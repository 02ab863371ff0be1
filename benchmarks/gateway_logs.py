"""Reading nested logs at one size and at ten times it: python -m benchmarks.gateway_logs [FORMAT ...]"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.harness import Results, measure, scratch

TURNS = 20  # in a session
Records = Iterator[dict[str, Any]]
_READ = "import sys, traceio; print(traceio.read(sys.argv[1]).num_requests)"


def _spend_row(n: int) -> Records:
    usage = {"prompt_tokens": 500 + n % 900, "completion_tokens": 1 + n % 200}
    times = {"startTime": 1772442000 + n / 8, "endTime": 1772442002 + n / 8}
    metadata = {"usage_object": usage | {"prompt_tokens_details": {"cached_tokens": 256}}}
    row = {"request_id": f"{n:032x}", "call_type": "acompletion", "model": "m", "messages": {}}
    yield row | times | usage | {"metadata": metadata}


def _span_batch(n: int) -> Records:
    """A client's span and the server's, of one call."""
    counts = {"input_tokens": 500 + n % 900, "output_tokens": 1 + n % 200}
    start = 1772442000 * 10**9 + n * 125_000_000
    span = {
        "traceId": f"{n:032x}",
        "startTimeUnixNano": str(start),
        "endTimeUnixNano": str(start + 2 * 10**9),
        "attributes": [
            {"key": f"gen_ai.usage.{k}", "value": {"intValue": str(v)}} for k, v in counts.items()
        ],
    }
    client, server = f"{2 * n:016x}", f"{2 * n + 1:016x}"
    spans = [span | {"spanId": server, "parentSpanId": client}, span | {"spanId": client}]
    yield {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def _weka_session(n: int) -> Records:
    if n % TURNS == 0:
        turns = [
            {"t": 3 * k, "in": 640 + 64 * k, "out": 8, "hash_ids": list(range(10 + k)), "api_time": 1}
            for k in range(TURNS)
        ]
        yield {"id": f"s{n}", "block_size": 64, "hash_id_scope": "local", "requests": turns}


def _claude_lines(n: int) -> Records:
    """A prompt and its reply."""
    usage = {"input_tokens": 4, "cache_read_input_tokens": 500 + n % 900, "output_tokens": 1 + n % 200}
    for k, (role, more) in enumerate([("user", {}), ("assistant", {"id": f"msg_{n:024}", "usage": usage})]):
        time = datetime.fromtimestamp(1772442000 + 2 * n + k, UTC).isoformat()
        line = {"timestamp": time, "sessionId": f"s{n // TURNS}", "type": role, "uuid": f"{2 * n + k:032x}"}
        yield line | {"message": {"role": role, **more}}


# Each with the requests of its smaller size.
_LOGS = {
    "litellm": (_spend_row, 30_000),
    "otel": (_span_batch, 100_000),
    "weka": (_weka_session, 30_000),
    "claude-code": (_claude_lines, 30_000),
}


def _scale(results: Results, name: str, records: Callable[[int], Records], size: int) -> None:
    runs = []
    for requests in (size, 10 * size):
        with scratch() as folder:
            path = Path(folder, "log.jsonl")
            with path.open("w") as file:
                file.writelines(json.dumps(record) + "\n" for n in range(requests) for record in records(n))
            run = measure([sys.executable, "-c", _READ, path], env={"DATASYS_TRACE_CACHE": folder})
        results.check(f"{name}, {requests:,} requests", int(run.stdout) == requests, str(run))
        runs.append(run)
    results.at_most(f"{name}: CPU time at ten times the size", runs[1].cpu_s / runs[0].cpu_s, 12)
    results.at_most(f"{name}: memory at ten times the size", runs[1].peak_gb / runs[0].peak_gb, 1.3)


def main(names: list[str]) -> None:
    if not _LOGS.keys() >= set(names):
        sys.exit(f"{__doc__}\nThe formats: {', '.join(_LOGS)}")
    results = Results("Synthetic logs, first read")
    for name in names or _LOGS:
        _scale(results, name, *_LOGS[name])
    results.finish()


if __name__ == "__main__":
    main(sys.argv[1:])
