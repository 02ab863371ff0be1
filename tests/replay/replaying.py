"""Small traces and ways to replay them, for the tests of the replayer."""

import json
import subprocess
import sys
import time

import msgspec
import polars as pl

import replay
from replay.planning.settings import Settings
from replay.runner import Replay
from traceio.trace import SCHEMA, Quality, Trace

# Not a Hub name either, so prompts use the fallback ids and nothing is looked up.
NO_TOKENIZER = "/no/such/tokenizer"


def trace_of(*rows, block_size=16, **facts):
    """A trace from rows such as `{"at": 0.5, "input_tokens": 20}`, with the other columns filled in."""
    filled = [
        {"id": f"r{number}", "source_row": number, "ok": True, "input_tokens": 20, "output_tokens": 4}
        | {"arrival": round(row.get("at", 0) * 1e9)}
        | {key: value for key, value in row.items() if key != "at"}
        for number, row in enumerate(rows)
    ]
    frame = pl.DataFrame(filled, {**SCHEMA, "arrival": pl.Int64}).cast(SCHEMA)
    return Trace(frame.lazy(), Quality(len(rows), len(rows)), block_size=block_size, **facts)


def blocks(length, ids, **more):
    return {"input_tokens": length, "block_ids": list(ids), **more}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def mooncake(path, count, gap_ms=10, output=4):
    """Each row has its own length, by which a server's records tell it from the others."""
    rows = (
        {"timestamp": n * gap_ms, "input_length": 513 + n, "output_length": output, "hash_ids": [0, n + 1]}
        for n in range(count)
    )
    return write_lines(path, rows)


def start(*arguments, **options):
    words = [sys.executable, "-m", "replay", "--tokenizer", NO_TOKENIZER, *map(str, arguments)]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def finish(process):
    stdout, stderr = process.communicate(timeout=120)
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def command(*arguments, **options):
    return finish(start(*arguments, **options))


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def plan_of(trace, **settings):
    """The totals of a dry run with no server, and its text."""
    engine = replay.Engine(model="any", tokenizer=NO_TOKENIZER, max_model_len=settings.pop("context", None))
    text = []
    facts = Replay(trace, Settings(**settings), engine, None, text.append).dry_run()
    return msgspec.to_builtins(facts), " ".join(text[0].split())
