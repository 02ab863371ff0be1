"""Values that have more than one reading, or lost something on their way."""

import json

import polars as pl
import pytest

import analysis
import replay
import traceio
from tests.traceio.reader_rows import mooncake, refusal, table, write


@pytest.mark.parametrize("head", ["timestamp_s,input_tokens", "n,prompt"])
@pytest.mark.parametrize(
    ("cells", "decimal", "expected"),
    [
        (["1,000", "4,096"], ".", [1000, 4096]),
        (["1.000", "4.096"], ",", [1000, 4096]),
        (["1,000", "1,048,576"], None, [1000, 1_048_576]),
        (["4,096", "256.000"], None, [4096, 256]),
    ],
)
def test_max_tokens_has_thousands_and_temperature_decimals(tmp_path, head, cells, decimal, expected):
    text = f"{head},temperature,max_tokens\n" + "".join(f'1,5,"0,700","{cell}"\n' for cell in cells)
    rows = table(write(tmp_path / "t.csv", text), decimal=decimal)
    assert rows.select("max_tokens", "temperature").rows() == [(count, 0.7) for count in expected]
    if "prompt" in head:
        assert [json.loads(body)["max_tokens"] for body in rows["body"]] == expected


@pytest.mark.parametrize("head", ["timestamp_s,input_tokens", "n,prompt"])
def test_a_max_tokens_with_two_readings_asks_for_the_mark(tmp_path, head):
    message = refusal(write(tmp_path / "t.csv", f'{head},max_tokens\n1,5,"1,000"\n'))
    assert "line 2: max_tokens '1,000'" in message
    assert "--decimal" in message


def test_class_labels_are_read_as_their_names(tmp_path):
    import datasets

    columns = {"timestamp_s": [0, 1, 2], "input_tokens": [5] * 3, "status": ["DEFAULT", "ERROR", "DEFAULT"]}
    rows = datasets.Dataset.from_dict(columns | {"model": [1, 0, -1]}).class_encode_column("status")
    rows = rows.cast_column("model", datasets.ClassLabel(names=["a", "b"]))
    rows.to_parquet(tmp_path / "t.parquet")
    for source in (rows, rows.to_iterable_dataset(), rows.data.table, tmp_path / "t.parquet"):
        assert table(source).select("ok", "model").rows() == [(True, "b"), (False, "a"), (True, None)]


def whole_blocks(*lengths):
    return [
        mooncake(n, input_length=size, hash_ids=list(range(size // 16))) for n, size in enumerate(lengths)
    ]


def test_ids_for_whole_blocks_only(tmp_path, loopback):
    path = write(tmp_path / "t.jsonl", whole_blocks(40, 10, 40, 100))
    assert "--block-size 16 fits" in refusal(path)
    trace = traceio.read(path, block_size=16)
    reuse = analysis.reuse(trace).select("blocks", "prefix_hits", "tokens", "prefix_hit_tokens")
    assert reuse.row(0) == (10, 4, 190, 64)
    assert analysis.reuse(trace)["repeat_requests"].item() == 0  # nothing is known of the tails
    server = loopback()
    replay.run(trace, url=server.url, out=tmp_path / "run", tokenizer="no-tokenizer/", concurrency=1)
    first, short, again, long = (body["prompt"] for body in server.bodies()[-4:])
    assert list(map(len, (first, short, again, long))) == [40, 10, 40, 100]
    assert first[:32] == again[:32] == long[:32]
    assert first[32:] != again[32:]


def test_rows_that_state_a_wrong_block_size_are_not_told_to_override_it(tmp_path):
    path = write(tmp_path / "t.jsonl", [row | {"block_size": 64} for row in whole_blocks(40, 100)])
    assert "Correct the rows' block_size: 16 fits" in refusal(path)


def test_block_ids_that_a_float_has_rounded_are_refused(tmp_path):
    rows = [mooncake(0, hash_ids=[1.0, 2.0, float(2**60 + 1)])]
    csv = "timestamp,input_length,hash_ids\n0,5,[1.15292E+18]\n"
    for source in (write(tmp_path / "t.jsonl", rows), pl.DataFrame(rows), write(tmp_path / "t.csv", csv)):
        assert "a float has rounded" in refusal(source)
    exact = [mooncake(0, hash_ids=[1.0, 2.0**53 - 1, str(2**60 + 1)])]
    assert table(write(tmp_path / "t.jsonl", exact))["block_ids"].to_list() == [[1, 2**53 - 1, 2**60 + 1]]


def test_request_ids_that_a_float_has_rounded_make_no_duplicates():
    ids = [float(2**60 + n) for n in range(3)]
    trace = traceio.read(pl.DataFrame({"id": ids, "timestamp_s": 5, "input_tokens": 1}))
    assert (trace.num_requests, trace.quality.coerced) == (3, {"id": {"rounded by a float: nulled": 3}})
