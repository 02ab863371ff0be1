"""Reading gateway logs at one size and at ten times it: python -m benchmarks.gateway_logs"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.harness import Results, measure, scratch

REQUESTS = 100_000
_READ = "import sys, traceio; print(traceio.read(sys.argv[1]).num_requests)"


def _spend_row(n: int) -> dict[str, Any]:
    usage = {"prompt_tokens": 500 + n % 900, "completion_tokens": 1 + n % 200}
    times = {"startTime": 1772442000 + n / 8, "endTime": 1772442002 + n / 8}
    metadata = {"usage_object": usage | {"prompt_tokens_details": {"cached_tokens": 256}}}
    row = {"request_id": f"{n:032x}", "call_type": "acompletion", "model": "m", "messages": {}}
    return row | times | usage | {"metadata": metadata}


def _span_batch(n: int) -> dict[str, Any]:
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
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def _scale(results: Results, name: str, record: Callable[[int], dict[str, Any]]) -> None:
    runs = []
    for requests in (REQUESTS, 10 * REQUESTS):
        with scratch() as folder:
            path = Path(folder, "log.jsonl")
            with path.open("w") as file:
                file.writelines(json.dumps(record(n)) + "\n" for n in range(requests))
            run = measure([sys.executable, "-c", _READ, path], env={"DATASYS_TRACE_CACHE": folder})
        results.check(f"{name}, {requests:,} requests", int(run.stdout) == requests, str(run))
        runs.append(run)
    results.at_most(f"{name}: CPU time at ten times the size", runs[1].cpu_s / runs[0].cpu_s, 12)
    results.at_most(f"{name}: memory at ten times the size", runs[1].peak_gb / runs[0].peak_gb, 2)


def main() -> None:
    results = Results("Synthetic gateway logs, first read")
    _scale(results, "LiteLLM", _spend_row)
    _scale(results, "OTLP", _span_batch)
    results.finish()


if __name__ == "__main__":
    main()
