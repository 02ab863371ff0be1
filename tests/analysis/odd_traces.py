"""Traces with odd shapes and odd text."""

from tests.analysis.traffic import NS, START, in_sessions, random_rows, trace_of

FULL = {"at": START, "model": "m", "latency_s": 2.0, "input_tokens": 9, "output_tokens": 4, "max_tokens": 4}
KEY = "sk-" + "a1B2c3D4" * 4
MARKUP = [
    "<script>alert(1)</script>",
    "$\\frac{$",
    "=1+1",
    "_hidden",
    "[/bold]\x1b[31m",
    "模型",
    "x" * 500,
    KEY,
]
TRACES = {
    "ordinary": trace_of(in_sessions(random_rows(3, 200))),
    "empty": trace_of([]),
    "one row": trace_of([FULL]),
    "all failed": trace_of([{"at": START + i * NS, "ok": False, "latency_s": 0.0} for i in range(20)]),
    "zeros": trace_of([{**FULL, "latency_s": 0.0, "input_tokens": 0, "output_tokens": 0}] * 5),
    "only times": trace_of([{"at": i * i * NS} for i in range(30)], relative_clock=True),
    "no times": trace_of([{**FULL, "at": 0}] * 3, relative_clock=True, timed=False),
}
MARKED = trace_of(
    [{**row, "model": MARKUP[i % 8]} for i, row in enumerate(random_rows(4, 120))], name="<b>x</b>"
)
