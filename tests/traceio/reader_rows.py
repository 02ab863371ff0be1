"""Small made-up rows for the reader's tests."""

import json

import pytest

import traceio


def swiss(n, **changes):
    row = {
        "reported_token_input": 20 + n,
        "reported_token_output": 5,
        "id": f"request-{n}",
        "status": "DEFAULT",
        "created_at": f"2025-08-21T14:{n // 60:02}:{n % 60:02}.590Z",
        "finished_at": f"2025-08-21 14:{n // 60:02}:{n % 60:02}.890",
        "model": "org/model",
        "model_parameters": {"temperature": 0.7, "max_tokens": "null", "top_p": 1},
    }
    return row | changes


def mooncake(n, **changes):
    row = {"timestamp": 1000 * n, "input_length": 1200, "output_length": 7 + n, "hash_ids": [0, 1, 2 + n]}
    return row | changes


def lines(rows):
    return "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)


def write(path, content):
    content = lines(content) if isinstance(content, list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def table(source, **options):
    return traceio.read(source, **options).requests.collect()


def refusal(source, **options):
    with pytest.raises(traceio.TraceError) as caught:
        traceio.read(source, **options)
    assert str(caught.value).count("\n") <= 1
    return str(caught.value)
