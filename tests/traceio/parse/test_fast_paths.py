"""Every fast path gives what the plain definition gives."""

import io
import itertools
import json
import random
import re

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import traceio
from tests.traceio.reader_rows import lines, mooncake, refusal, swiss, table, write
from traceio.ingest import ordering
from traceio.parse import batch, csvbatches, jsonbatches, textfile
from traceio.swissai.rows import read_batches, read_rows
from traceio.values import coerce, idlists, isotimes, vectors

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)

ODD_TEXT = [
    "",
    " 7 ",
    "+7",
    "-0",
    "007",
    "1e3",
    "1_0",
    "0x1",
    "1,234",
    "1.000",
    "1,5",
    "nan",
    "inf",
    "\\N",
    "\u0663",
]
integers = (
    st.integers(-(2**65), 2**65) | st.integers(-5, 5000) | st.sampled_from([2**63 - 1, -(2**63), 2**63])
)
floats = st.floats() | st.integers(-99, 10**6).map(lambda n: n / 1000)
number_texts = (
    (integers | floats).map(str) | st.sampled_from(ODD_TEXT) | st.text("0123456789.,-e ", max_size=6)
)
time_texts = st.builds(
    "{}-{}{}{}{}{}".format,
    st.sampled_from(["2025", "1969", "2099", "0001", "2300"]),
    st.sampled_from(["08-21", "08-21", "02-29", "13-01", "8-1"]),
    st.sampled_from("TT t"),
    st.sampled_from(["14:34:25", "00:00:00", "23:59:59", "23:59:60", "24:00:00", "14:34"]),
    st.just("") | st.text("0123456789", max_size=10).map(".".__add__),
    st.sampled_from(
        ["", "Z", "Z", "+00:00", "-00:00", "+05:30", "-0800", "+01", "+14:59", "+25:00", "+00:00Z"]
    ),
)
scalars = (
    st.none() | st.booleans() | integers | floats | number_texts | st.sampled_from(["null", "\ud800", '"\n'])
)
values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.just("a"), scalars)
id_lists = st.lists(st.integers(0, 99), max_size=4) | st.lists(integers | scalars, max_size=3)
number_columns = st.one_of(
    st.lists(st.none() | kind, min_size=1, max_size=12).map(lambda v, dtype=dtype: pl.Series(v, dtype=dtype))
    for kind, dtype in (
        (number_texts, pl.String),
        (floats, pl.Float64),
        (integers.filter(coerce.INT64.__contains__), pl.Int64),
    )
)


def assert_agree(result, source, plain):
    expected, problems = [], set()
    for at, value in enumerate(source.to_list()):
        try:
            expected.append(plain(value))
        except ValueError:
            expected.append(None)
            problems.add(at)
    assert (result.values.to_list(), set(result.problems)) == (expected, problems)


@settings(quick, max_examples=200)
@given(number_columns, st.sampled_from([None, ".", ",", "?"]), st.sampled_from(list(coerce.NS_PER_UNIT)))
def test_numbers(source, decimal, unit):
    mark = decimal if source.dtype == pl.String else "."
    assert_agree(vectors.counts(source, decimal), source, lambda v: coerce.count(v, mark))
    assert_agree(vectors.durations(source, decimal), source, lambda v: coerce.duration(v, mark))
    assert_agree(
        vectors.elapsed_ns(source, unit, decimal), source, lambda v: coerce.elapsed_ns(v, unit, mark)
    )
    assert vectors.integers(source).to_list() == list(map(coerce.integer, source))
    assert vectors.numbers(source).to_list() == list(map(coerce.number, source))


@settings(quick, max_examples=300)
@given(st.lists(time_texts | st.sampled_from([None, "\\N", "soon"]), min_size=1, max_size=3), st.booleans())
def test_times(texts, compiled):
    source = pl.Series(texts, dtype=pl.String)
    result, spellings = vectors.instants_ns(source, compiled=compiled)
    assert_agree(result, source, coerce.instant_ns)
    assert sorted(spellings.elements()) == sorted(
        map(coerce.time_spelling, source.filter(result.values.is_not_null()))
    )


def test_compiled_time_parser():
    draw = random.Random(0)
    texts = []
    for _ in range(5000):
        year, month, day = (
            draw.randint(1895, 2105),
            draw.choice([2, 3, draw.randint(0, 13)]),
            draw.randint(0, 32),
        )
        clock = ":".join(f"{draw.randint(0, most):02}" for most in (24, 60, 60))
        text = f"{year}-{month:02}-{day:02}{draw.choice('T ')}{clock}{'.1234567891'[: draw.randrange(12)]}"
        text += draw.choice(["", "Z", "+00:00"])
        at = draw.randrange(4 * len(text))
        texts.append(text if at > len(text) else text[:at] + draw.choice(["", *"0:-/.Z"]) + text[at + 1 :])
    assert isotimes.plain_instants(pl.Series([None], dtype=pl.String))[0].to_list() == [None]
    times, marked = isotimes.plain_instants(pl.Series(texts))
    taken = [text for text, time in zip(texts, times, strict=True) if time is not None]
    assert times.drop_nulls().to_list() == list(map(coerce.instant_ns, taken))
    assert len(taken) > 2000 and marked == list(map(coerce.time_spelling, taken)).count("UTC mark")


@quick
@given(
    st.lists(id_lists.map(json.dumps) | st.text("[]12, .-", max_size=7) | st.none(), min_size=1, max_size=6)
)
def test_block_ids(texts):
    source = pl.Series(texts, dtype=pl.String)
    assert_agree(vectors.block_ids(source), source, coerce.block_ids)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vectors, "_KERNEL_BYTES", 0)
        assert_agree(vectors.block_ids(source), source, coerce.block_ids)


@pytest.mark.parametrize(
    ("convert", "value", "expected"),
    [
        (coerce.text, 256, "256"),
        (coerce.text, "null", "null"),
        (coerce.number, "0.7", 0.7),
        (coerce.number, "null", None),
        (coerce.number, True, None),
        (coerce.number, [0.5], None),
        (coerce.integer, 2**63, None),
        (coerce.integer, "9007199254740993", 9007199254740993),
        (coerce.integer, 1.5, None),
        (coerce.count, "1 234", 1234),
        (coerce.count, "1.234.567", 1234567),
        (coerce.duration, "1.234,5", 1234.5),
        (coerce.instant_ns, "1970-01-01T01:00:00.000000001+01:00", 1),
        (coerce.instant_ns, "Thu, 01 Jan 1970 00:00:02 GMT", 2 * 10**9),
        (coerce.instant_ns, "Jan 1, 1970 12:01 AM", 60 * 10**9),
        (coerce.instant_ns, "02.01.1970", 86_400 * 10**9),
        (coerce.block_ids, [2**64 - 1, "3", 4.0], [-1, 3, 4]),
        (coerce.succeeded, 429, False),
    ],
)
def test_plain_definitions(convert, value, expected):
    assert convert(value) == expected


changes = st.dictionaries(st.sampled_from([*swiss(0), "token_count", "MODEL", "extra"]), values, max_size=1)
records = st.builds(
    lambda n, parameters, ids, change: swiss(n, model_parameters=parameters, bucket_ids=ids) | change,
    st.integers(0, 3),
    st.dictionaries(st.sampled_from([*coerce.PARAMETERS, "n", "Seed"]), values, max_size=3),
    st.lists(st.integers(0, 99), max_size=3) | id_lists | st.none(),
    changes,
)


def outcome(action):
    try:
        return action()
    except traceio.TraceError as error:
        return str(error)


@settings(quick, max_examples=120)
@given(st.lists(records, min_size=1, max_size=4))
def test_builder_batches_equal_its_rows(rows):
    data = lines(rows).encode()
    with pytest.MonkeyPatch.context() as patch:
        # The same rows again and again, so that the fast decoder meets each once it knows the keys.
        patch.setattr(textfile, "CHUNK_BYTES", 300)
        data *= 4096 // len(data) + 2
        fast = outcome(
            lambda: [r for t in read_batches([io.BytesIO(data)], "buckets") for r in t.to_pylist()]
        )
        assert fast == outcome(lambda: list(read_rows(io.BytesIO(data), "buckets")))


def test_builder_refuses_another_format():
    with pytest.raises(traceio.TraceError, match="mooncake format"):
        next(read_rows(io.BytesIO(lines([mooncake(0)]).encode()), "trace"))


def read_both_ways(path, owner, method):
    def read():
        trace = traceio.read(path, skip_bad=True, cache=False)
        return trace.requests.collect().rows(), trace.quality.skip_reasons, trace.quality.coerced

    fast = outcome(read)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, lambda *_: None)
        assert fast == outcome(read)


@quick
@given(st.lists(records, min_size=1, max_size=3))
def test_typed_json_decoder_equals_plain_parsing(tmp_path_factory, rows):
    path = write(tmp_path_factory.getbasetemp() / "rows.jsonl", [swiss(9), *rows])
    read_both_ways(path, jsonbatches._Decoder, "decode")


@quick
@given(st.lists(st.lists(st.sampled_from(["1", " 2", "", "x", "2.5"]), min_size=2, max_size=4), max_size=4))
def test_regular_csv_equals_plain_parsing(tmp_path_factory, rows):
    text = lines(["arrival_s,input_tokens,model", "0,1,m", *map(",".join, rows)])
    read_both_ways(write(tmp_path_factory.getbasetemp() / "rows.csv", text), csvbatches._Table, "_regular")


HEADER = "id,arrival_s,input_tokens,output_tokens\n"


@pytest.mark.parametrize(
    ("text", "rows", "skipped"),
    [
        (HEADER + "a,0,5,6\nb,1,7\nc,2,8,9,", [("a", 5), ("c", 8)], {"wrong field count": 1}),
        (f"{HEADER[2:]}a,0,5,6\n{HEADER[2:]}b,1,7,8\n", [("0", 5), ("1", 7)], {}),
        (HEADER + "x^1,0,5,6\nx^2,1,7,8\n", [("x^1", 5), ("x^2", 7)], {}),
        (HEADER + "a,0,5,6\n\x1a,,,\n", [("a", 5)], {}),
        (HEADER + "a,0,5,6\nb\x1f,1,7,8\n", [("a", 5), ("b", 7)], {}),
        (HEADER + "a,0,5,6\nb\rc,1,7,8\n", [("a", 5)], {"not CSV": 1}),
    ],
    ids=["short and long", "joined pandas files", "like zlib", "DOS end", "separator", "lone return"],
)
def test_csv_that_only_looks_regular(tmp_path, text, rows, skipped):
    trace = traceio.read(write(tmp_path / "t.csv", text), skip_bad=True)
    assert trace.requests.select("id", "input_tokens").collect().rows() == rows
    assert trace.quality.skip_reasons == skipped


@pytest.mark.parametrize("disk", ["roomy", "full", "full late"])
@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("instants", [1, 40, 3000])
def test_sorting_in_runs_equals_a_stable_sort(tmp_path, monkeypatch, instants, cache, disk):
    draw = random.Random(instants)
    rows = [swiss(draw.randrange(instants), id=str(draw.randrange(400))) for _ in range(600)]
    for n, row in enumerate(rows[300:]):
        row |= {"token_count": 20, "bucket_ids": [n, 2**31 if n == 150 and instants == 40 else 1]}
    path = write(tmp_path / "t.jsonl", rows)
    whole = traceio.read(path, cache=False)
    monkeypatch.setattr(textfile, "CHUNK_BYTES", 8000)
    monkeypatch.setattr(batch, "BATCH_BYTES", 15_000)
    for name, size in (("RUN_BYTES", 25_000), ("PIECE_BYTES", 3000), ("WINDOW_BYTES", 14_000)):
        monkeypatch.setattr(ordering, name, size)
    monkeypatch.setattr(ordering, "IN_MEMORY_BYTES", 40_000)
    taken_back, refused = [], []

    def put_away(piece, path, write=ordering._put_away):
        if disk == "full" or (disk != "roomy" and piece["source_row"].max() > 400):
            refused.append(path)
            raise OSError("No space left on device")
        return write(piece, path)

    monkeypatch.setattr(ordering, "_put_away", put_away)
    monkeypatch.setattr(ordering, "_take_back", lambda p, f=ordering._take_back: taken_back.append(p) or f(p))
    trace = traceio.read(path, cache=cache)
    firsts = {}
    for n, row in enumerate(rows):
        firsts.setdefault((row["id"], row["created_at"]), n)
    assert len(taken_back) > 5 if disk == "roomy" else refused and not taken_back
    frame = trace.requests.collect()
    assert frame["source_row"].to_list() == sorted(firsts.values(), key=lambda n: rows[n]["created_at"])
    assert frame["block_ids"].to_list() == [rows[n].get("bucket_ids") for n in frame["source_row"]]
    assert_frame_equal(frame, whole.requests.collect())
    assert trace.quality == whole.quality


@quick
@given(
    st.lists(st.lists(st.integers(0, 99) | st.integers(0, 10**18 - 1), max_size=5), min_size=2, max_size=9),
    st.sampled_from([",", ", "]),
)
def test_compiled_id_parser(lists, separator):
    texts = pl.Series([json.dumps(ids, separators=(separator, ":")) for ids in lists])
    assert idlists.plain_id_lists(texts[1:]).to_list() == lists[1:]
    assert idlists.plain_id_lists(pl.Series([*texts, f"[{10**18}]"])) is None


def test_compiled_id_parser_takes_exactly_the_plain_lists():
    for size in range(6):
        for letters in itertools.product("[]1, -", repeat=size):
            text = "".join(letters)
            lists = idlists.plain_id_lists(pl.Series(["[7]", text]))
            plain = re.fullmatch(r"\[(1+(, ?1+)*)?\]", text)
            assert (lists is not None and lists.to_list()) == (bool(plain) and [[7], json.loads(text)]), text


@pytest.mark.parametrize(
    ("module", "content"),
    [
        (jsonbatches, [swiss(0), swiss(1)]),
        (csvbatches, "arrival_s,input_tokens\n0,20\n1,21\n"),
        (csvbatches, ",arrival_s,input_tokens\r\n0,0,20\r\r\n1,1,21"),
    ],
    ids=["json", "csv", "csv from Windows"],
)
def test_ordinary_rows_take_the_fast_path(tmp_path, monkeypatch, module, content):
    """Without this, the comparisons above could be of the plain way with itself."""
    monkeypatch.setattr(module, "from_rows", None)
    assert table(write(tmp_path / "rows", content))["input_tokens"].to_list() == [20, 21]


def test_parsing_stops_at_the_first_bad_row(tmp_path, monkeypatch):
    monkeypatch.setattr(textfile, "CHUNK_BYTES", 5000)
    decode, blocks = jsonbatches._Decoder.decode, []

    def counted(decoder, *block):
        blocks.append(block)
        return decode(decoder, *block)

    monkeypatch.setattr(jsonbatches._Decoder, "decode", counted)
    assert "line 2" in refusal(write(tmp_path / "t.jsonl", [swiss(0), "{", *map(swiss, range(300))]))
    assert len(blocks) == 1
