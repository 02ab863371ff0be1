"""Wherever a Parquet source is cut, reading it in place gives what its sorted copy gives."""

import dataclasses
import json
import math
import os
import pickle
import random
import re
from collections import Counter
from datetime import datetime, timedelta

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import analysis
import traceio
from analysis.cli.commands import TABLE_NAMES
from analysis.core import labels, ranks, stream
from analysis.core.rows import held
from analysis.tables.overview import overview
from tests.traceio.reader_rows import swiss
from traceio import stored
from traceio.common.errors import TraceError
from traceio.inplace import census, numbers, opening, part, repeats, scanned
from traceio.values import coerce

IN_ORDER = ("fit", "concurrency", "gaps", "gap_cdf", "burstiness", "in_flight", "idle", "busiest")
TABLES = [
    (kind, name)
    for kind in ("latency", "tokens", "arrivals")
    for name in TABLE_NAMES[kind].split()
    if name not in IN_ORDER
]
CHUTES = {"id": "invocation_id", "arrival": "started_at", "end": "completed_at", "model": "chute_id"}
CHUTES |= {"input_tokens": "it", "output_tokens": "ot", "cached_tokens": "ct", "ttft_s": "ttft"}


def shard(draw, chutes, ids, start, bad, size=90):
    def maybe(value, *odd):
        return draw.choice([None, *odd]) if draw.random() < 0.15 else value

    rows, step, shuffled = [], draw.choice([0.3, 40, 9000]), draw.random() < 0.5
    for n in range(size):
        arrival = start + timedelta(seconds=step * (draw.randrange(60) if shuffled else n // 2))
        number = {"rising": n, "few": draw.randrange(40), "far": draw.getrandbits(62)}.get(ids, n % 70)
        row = {
            "id": maybe(f"r{number}", "null", "1e+20", "x" * 30) if ids == "text" else number,
            "arrival": arrival if n < 20 or draw.random() > 0.03 else None,
            "end": maybe(arrival + timedelta(seconds=draw.choice([2, draw.expovariate(0.2), 1 + n / 1e5]))),
            "model": maybe(draw.choice(["a", "a", "b"]), " None ", "c"),
            "input_tokens": maybe(draw.choice([draw.randrange(50), 10**6 + n]), 0, -1),
            "output_tokens": maybe(draw.randrange(9), 0),
            "cached_tokens": maybe(draw.randrange(30)),
            "ttft_s": maybe(draw.random(), -0.0, -1.0, 70.0),
            "user_id": draw.randrange(5),
            "team": maybe(draw.choice("xy")),
        }
        if n > 20 and draw.random() < bad:
            row |= draw.choice([{"input_tokens": 2**63 - 1}, {"ttft_s": float("inf")}])
        if chutes:
            row = {CHUTES.get(name, name): value for name, value in row.items()}
            row["function_name"] = maybe("chat", " Chat_Stream", "get_models", "get_models", "null")
        else:
            row["status"] = maybe("200", "error", "503", *["soon"] * (n > 20 and bad > 0))
            row |= {"max_tokens": maybe(4), "token_count": maybe(7), "session": maybe(f"s{n % 9}")}
        rows.append(rows[draw.randrange(n)] if n and ids != "rising" and draw.random() < 0.05 else row)
    return pl.DataFrame(rows, infer_schema_length=None)


def source(draw, folder, bad=0.0):
    chutes, ids = draw.random() < 0.5, draw.choice(["rising", "few", "far", "text", None])
    start = datetime(draw.choice([1970, 2025]), 1, 30)
    for number in range(draw.choice([1, 2])):
        rows = shard(draw, chutes, ids, start.replace(year=1971) if draw.random() < 0.1 else start, bad)
        rows = rows.drop("id", "invocation_id", strict=False) if ids is None else rows
        if draw.random() < 0.2:
            rows = rows.drop("ct", "status", "ttft_s", strict=False)
        if chutes and number == 1 and draw.random() < 0.3:
            rows = rows.with_columns(function_name=pl.lit("get_models"))
        rows.write_parquet(folder / f"{number}.parquet", row_group_size=draw.choice([13, 40, 200]))
    return folder


@pytest.fixture
def in_place(monkeypatch):
    def read(source, draw=None, **options):
        monkeypatch.setattr(opening, "PART_ROWS", draw.choice([40, 70, 500]) if draw else 150)
        monkeypatch.setattr(part, "SLICE_ROWS", draw.choice([50, 100, 500]) if draw else 500)
        draw = draw or random.Random(0)
        monkeypatch.setattr(repeats, "BUCKET_ROWS", draw.choice([50, 500]))
        monkeypatch.setattr(ranks, "MOST_HELD", draw.choice([3, 500]))
        with monkeypatch.context() as patch:
            patch.setattr(opening, "FEWEST_ROWS", 1)
            return traceio.read(source, jobs=draw.choice([1, 3]), **options)

    return read


def outcome(read, *args, **options):
    try:
        return read(*args, **options)
    except TraceError as error:
        return str(error)


def selection(draw, trace):
    times = trace.requests.collect()["arrival"].dt.replace_time_zone(None).to_list()
    early, late = sorted(draw.sample(times, 2))
    choices = {"model": ["a", "c"], "status": "ok", "since": early, "until": late + timedelta(seconds=1)}
    return dict(draw.sample(sorted(choices.items()), draw.choice([0, 1, 2])))


def assert_same_table(ours, theirs):
    assert (ours.name, ours.title, ours.account) == (theirs.name, theirs.title, theirs.account)
    assert_frame_equal(ours, theirs, rel_tol=1e-12, abs_tol=0)


@pytest.mark.parametrize("seed", range(int(os.environ.get("DATASYS_TEST_SEEDS", 16))))
def test_rows_quality_and_errors_are_those_of_the_copy(seed, tmp_path, in_place, capsys):
    draw = random.Random(seed)
    folder = source(draw, tmp_path, bad=draw.choice([0, 0.05]))
    options = {
        "skip_bad": draw.random() < 0.7,
        "keep_duplicates": draw.random() < 0.3,
        "keep_columns": "team",
    }
    theirs, told = outcome(traceio.read, folder, cache=False, **options), capsys.readouterr().err
    ours = outcome(in_place, folder, draw, **options)
    assert capsys.readouterr().err == told
    if isinstance(theirs, str):
        assert ours == theirs
        return
    assert isinstance(ours, scanned.ScannedTrace)
    chosen = selection(draw, theirs)
    ours, theirs = ours.select(**chosen), theirs.select(**chosen)
    assert json.dumps(stored.describe(ours)) == json.dumps(stored.describe(theirs))
    assert (ours.files, ours._repr_html_()) == (theirs.files, theirs._repr_html_())
    assert "_sorted" not in vars(ours)
    assert_frame_equal(ours.requests, theirs.requests)
    assert_frame_equal(ours._stored, theirs._stored, check_column_order=False)
    assert_frame_equal(ours.select(sample=0.5).requests, theirs.select(sample=0.5).requests)
    assert type(dataclasses.replace(ours, name="other")) is traceio.Trace


@pytest.mark.parametrize("seed", range(int(os.environ.get("DATASYS_TEST_SEEDS", 6))))
def test_tables_are_those_of_the_copy_and_make_none(seed, tmp_path, in_place, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(labels, "MOST_LABELS", 3)
    folder = source(draw, tmp_path, bad=draw.choice([0, 0, 0.05]))
    options = {"skip_bad": True, "keep_columns": "team"}
    theirs = traceio.read(folder, cache=False, **options)
    chosen = selection(draw, theirs)
    ours, theirs = in_place(folder, draw, **options).select(**chosen), theirs.select(**chosen)
    monkeypatch.setattr(scanned, "most_sorted_rows", lambda: -1)
    summaries = analysis.summary(ours), analysis.summary(theirs)
    assert_same_table(*summaries)
    assert overview(ours, summaries[1]) == overview(theirs, summaries[1])
    for kind, name in TABLES[seed % 6 :: 6]:
        by = draw.choice([None, None, "model", "status,month", "user", "team,model"])
        groups = draw.choice([None, None, {"first": "a"}])
        assert_same_table(
            *(getattr(analysis, kind)(t, by, table=name, groups=groups) for t in (ours, theirs))
        )


def typed_log(draw, size=120):
    """A log in any of the types that a writer may choose, with values at the edges of what is sound."""

    def column(usual, odd, kinds):
        values = [None if draw.random() < 0.2 else draw.choice(usual) for _ in range(size)]
        kind = draw.choice(kinds)
        if draw.random() < 0.3:
            values[draw.randrange(60, size)] = draw.choice(odd)
        values = [None] * size if draw.random() < 0.05 else values
        return pl.Series(values, dtype=pl.Float64 if kind.is_float() else pl.Int64, strict=False).cast(
            kind, strict=False
        )

    def counts():
        kinds = [pl.Int64, pl.Int64, pl.Int32, pl.Float64, pl.Float64]
        return column([0, 0, -1, 3, 900, 2**31 - 1], [2**31, -(2**31), 2.5, math.nan, -math.inf], kinds)

    unit = draw.choice(["ms", "us"])
    clock = draw.choice([pl.Int64, pl.Datetime(unit), pl.Datetime(unit, "Europe/Zurich"), pl.Datetime("ns")])
    limit = coerce.MAX_NS // coerce.NS_PER_UNIT[getattr(clock, "time_unit", unit)]
    far = [None, limit - 1, limit, 1 - limit, -limit]
    arrival = [draw.choice(far) if n == 70 and draw.random() < 0.3 else 7 * n for n in range(size)]
    rows = {"arrival": pl.Series(arrival).cast(clock), "input_tokens": counts(), "output_tokens": counts()}
    seconds = [0, -0.0, -2, 0.1, 3, 7001], [math.nan, math.inf, 1e300], [pl.Float64, pl.Int64, pl.Int32]
    words = pl.Series(["a", " NULL", None, *map(str, range(200))])
    others = {
        "end": column(range(0, 2000, 7), far, [pl.Int64]).cast(clock),
        draw.choice(["latency_s", "latency_ms", "think_s"]): column(*seconds),
        draw.choice(["ttft_s", "ttft_ms"]): column(*seconds),
        "cached_tokens": counts(),
        "id": column(range(size), [-1], [pl.Int64, pl.Int32]),
        "model": words.gather(column([0, 1, 2, 190], [3], [pl.Int64])).cast(
            draw.choice([pl.String, pl.Categorical, pl.Enum(words.drop_nulls())])
        ),
        "status": column([200, 200, 500], [429], [pl.Int64]),
        "user": column([1], [2], [pl.Int64]).scatter(range(draw.choice([0, 100])), None),
    }
    rows |= {name: values for name, values in others.items() if draw.random() < 0.6}
    return pl.DataFrame(rows), {"time_unit": unit} if clock == pl.Int64 else {}


def test_compiled_numbers_are_those_of_the_copy(tmp_path, in_place, monkeypatch, capsys):
    took = Counter()

    def typed(*args, real=numbers.typed):
        took[(found := real(*args)) is not None] += 1
        return found

    monkeypatch.setattr(numbers, "typed", typed)
    monkeypatch.setattr(part, "_GLANCE_ROWS", 8)
    for seed in range(int(os.environ.get("DATASYS_TEST_SEEDS", 40))):
        rows, options = typed_log(draw := random.Random(seed))
        rows.write_parquet(path := tmp_path / f"{seed}.parquet", row_group_size=60)
        options |= {"skip_bad": draw.random() < 0.8, "cache": False}
        theirs, told = outcome(traceio.read, path, **options), capsys.readouterr().err
        ours = outcome(in_place, path, draw, **options)
        assert capsys.readouterr().err == told, seed
        if isinstance(theirs, str):
            assert ours == theirs, seed
            continue
        assert json.dumps(stored.describe(ours)) == json.dumps(stored.describe(theirs)), seed
        # Without a selection, the rows in order would be those of the copy itself.
        selected = (trace.select(since=theirs.requests.collect()["arrival"][1]) for trace in (ours, theirs))
        assert_frame_equal(*(trace.requests for trace in selected), check_exact=True)
    assert took[True] > took[False] > 0


@pytest.mark.parametrize("column", ["model", "team"])
def test_row_groups_may_have_more_categories_together_than_their_codes_hold(column, tmp_path, in_place):
    """As where pandas frames are appended to a file, each with categories of its own."""

    def group(first):
        names = pa.array([f"n{first + n}" for n in range(100)]).dictionary_encode()
        rows = {"arrival": [datetime(2025, 1, 1)] * 100, "input_tokens": range(first, first + 100)}
        codes = names.cast(pa.dictionary(pa.int8(), pa.string()))
        return pa.table(rows | {"output_tokens": [1] * 100, column: codes})

    pq.write_table(pa.concat_tables(map(group, (0, 100))), path := tmp_path / "t.parquet", row_group_size=100)
    trace = in_place(path, keep_columns=() if column == "model" else column)
    totals = analysis.tokens(trace, column, table="totals")
    assert dict(totals.select(column, "input_tokens").rows()) == {f"n{n}": n for n in range(200)}


def test_a_summary_takes_two_passes_after_the_first(chutes, in_place, monkeypatch):
    trace, opened = in_place(chutes), Counter()

    def tables(self, *args, tables=part.RowGroups._tables):
        opened[self.start] += 1
        return tables(self, *args)

    monkeypatch.setattr(part.RowGroups, "_tables", tables)
    overview(trace, analysis.summary(trace))
    assert opened == {0: 2, 150: 2, 300: 2}


@pytest.mark.parametrize("by", [None, "model"])
def test_close_values_are_told_apart_over_several_passes(tmp_path, in_place, monkeypatch, by):
    draw = random.Random(0)
    rows = shard(draw, True, "rising", datetime(2025, 1, 1), 0, size=40)
    close = [1 + draw.randrange(9) * 2.0 ** -draw.choice([14, 20]) for _ in range(40)]
    rows.with_columns(ttft=pl.Series(close)).write_parquet(path := tmp_path / "t.parquet")
    monkeypatch.setattr(ranks, "MOST_SPLIT", 4)
    traces = in_place(path), traceio.read(path, cache=False)
    for name in ("ttft", "ttft_cdf"):
        assert_same_table(*(analysis.latency(trace, by, table=name) for trace in traces))


@pytest.mark.parametrize("kind", ["swissai", "mapped"])
def test_parameters_sums_and_watched_columns_read_as_in_the_copy(kind, tmp_path, in_place, monkeypatch):
    options = {}
    rows = pl.DataFrame([swiss(n % 50, model_parameters=json.dumps({"seed": n % 3})) for n in range(60)])
    if kind == "mapped":
        rows = shard(random.Random(0), False, "text", datetime(2025, 1, 1), 0).rename({"input_tokens": "new"})
        rows = rows.with_columns(finish_reason=pl.col("team").replace("x", "abort"))
        options = {"columns": {"input_tokens": "new+cached_tokens"}}
    rows.write_parquet(path := tmp_path / "t.parquet", row_group_size=20)
    theirs = traceio.read(path, cache=False, **options)
    with monkeypatch.context() as patch:
        patch.setattr(scanned, "most_sorted_rows", lambda: 0)
        ours = in_place(path, random.Random(1), **options)
        assert_same_table(analysis.summary(ours), analysis.summary(theirs))
    assert json.dumps(stored.describe(ours)) == json.dumps(stored.describe(theirs))
    assert_frame_equal(ours.select(status="ok").requests, theirs.select(status="ok").requests)


@pytest.fixture
def chutes(tmp_path):
    rows = shard(random.Random(1), True, "rising", datetime(1970, 1, 1), 0, size=400)
    later = pl.duration(minutes=pl.int_range(pl.len()))
    rows = rows.with_columns(started_at=datetime(1970, 1, 1) + later).with_columns(completed_at="started_at")
    rows.write_parquet(path := tmp_path / "chutes.parquet", row_group_size=25)
    return path


def test_a_window_opens_only_its_parts_and_columns(chutes, in_place, monkeypatch):
    trace, opened = in_place(chutes), []

    def tables(self, columns, size, tables=part.RowGroups._tables):
        opened.append((self.start, {name for names in columns.values() for name in names}))
        return tables(self, columns, size)

    monkeypatch.setattr(part.RowGroups, "_tables", tables)
    analysis.tokens(trace.select(since=160 * 60, until=190 * 60), table="input_cdf")
    assert {start for start, _ in opened} == {150}
    assert set().union(*(names for _, names in opened)) == {"started_at", "function_name", "it"}


@pytest.mark.parametrize("year", [1970, 2025])
def test_work_in_order_is_refused_past_the_limit_with_a_selection_that_fits(
    chutes, in_place, monkeypatch, year
):
    pl.read_parquet(chutes).with_columns(pl.col("^.*_at$").dt.replace(year=year)).write_parquet(chutes)
    monkeypatch.setattr(scanned, "most_sorted_rows", lambda: 100)
    monkeypatch.setattr(census, "MARK_ROWS", 5)
    trace = in_place(chutes)
    with pytest.raises(TraceError, match="holds about 100") as refusal:
        analysis.arrivals(trace, table="gaps")
    fewer = trace.select(until=re.search(r"--until (\S+)\.$", str(refusal.value))[1])
    assert 50 < analysis.arrivals(fewer, table="gaps").used < 100


def test_a_table_of_too_many_lines_is_made_in_stretches_or_from_the_copy(chutes, in_place, monkeypatch):
    ours, theirs = in_place(chutes), traceio.read(chutes, cache=False)
    monkeypatch.setattr(stream, "MOST_LINES", 70)
    assert_same_table(analysis.arrivals(ours), analysis.arrivals(theirs))
    assert "_sorted" not in vars(ours)
    assert_same_table(analysis.summary(ours, "minute"), analysis.summary(theirs, "minute"))
    assert "_sorted" in vars(ours)


def test_too_many_repeated_ids_take_the_copy_or_get_advice_that_works(chutes, in_place, monkeypatch):
    pl.read_parquet(chutes).with_columns(invocation_id=7).write_parquet(chutes)
    monkeypatch.setattr(repeats, "MOST_REPEATS", 50)
    assert in_place(chutes, cache=False).quality == traceio.read(chutes, cache=False).quality
    monkeypatch.setattr(scanned, "most_sorted_rows", lambda: 100)
    with pytest.raises(TraceError, match="--column id= "):
        in_place(chutes)
    assert in_place(chutes, columns={"id": ""}).num_requests > 300


def test_the_first_pass_is_kept_and_a_changed_source_is_noticed(chutes, in_place, monkeypatch, tmp_path):
    monkeypatch.setenv("DATASYS_TRACE_CACHE", str(tmp_path / "cache"))
    first = in_place(chutes)
    (record,) = (tmp_path / "cache/traces").iterdir()
    with monkeypatch.context() as patch:
        patch.setattr(opening, "Census", None)
        assert stored.describe(in_place(chutes)) == stored.describe(first)
    record.write_text(record.read_text().replace('"read": 400', '"read": 401'))
    assert in_place(chutes).quality.read == 400
    pl.read_parquet(chutes).head(300).write_parquet(chutes)
    for use in (analysis.summary, lambda trace: trace.requests):
        with pytest.raises(TraceError, match="has changed"):
            use(first)
    assert in_place(chutes).quality.read == 300
    assert not record.exists()


def test_a_change_outside_the_window_is_noticed_before_all_files_are_sorted(tmp_path, in_place):
    def write(name, days):
        times = [datetime(2025, 1, day) for day in days]
        rows = {"arrival": times, "session": "s", "input_tokens": 1, "output_tokens": 1}
        pl.DataFrame(rows).write_parquet(tmp_path / f"{name}.parquet")

    write("a", [1, 2])
    write("b", [8, 9])
    window = in_place(tmp_path).select(since="2025-01-05T00:00:00Z")
    write("a", [1, 2, 7])
    with pytest.raises(TraceError, match=r"a\.parquet has changed"):
        window.requests.collect()


def test_a_kept_column_counts_as_held(chutes, in_place):
    assert held(in_place(chutes, keep_columns="team"), "user", "session", "team") == ["user", "team"]


def test_every_task_and_result_can_be_sent_to_another_process(chutes, in_place, monkeypatch):
    def sent(value):
        return pickle.loads(pickle.dumps(value))

    def run(tasks):
        yield from (sent(sent(task)()) for task in tasks)

    pl.read_parquet(chutes).with_columns(pl.col("invocation_id") % 390).write_parquet(chutes)
    theirs = traceio.read(chutes, cache=False)
    monkeypatch.setattr(traceio.reading, "runner", lambda jobs, ray: run)
    ours = in_place(chutes)
    assert ours.quality == theirs.quality
    assert_same_table(analysis.summary(ours, "model"), analysis.summary(theirs, "model"))


def test_counts_pass_32_bits(chutes, in_place, monkeypatch):
    """Each part stands in for 2^26 copies of itself."""
    trace = in_place(chutes)
    plain = analysis.summary(trace)

    def sums(self, rows, real=stream._Adding.of):
        return real(self, rows).with_columns(pl.selectors.integer() * 2**26)

    def bins(self, frames, real=ranks._Pass.part):
        return [table.with_columns(pl.col("_n", "_sum") * 2**26) for table in real(self, frames)]

    monkeypatch.setattr(stream._Adding, "of", sums)
    monkeypatch.setattr(ranks._Pass, "part", bins)
    many = analysis.summary(trace)
    assert many.used == plain.used * 2**26 > 2**32
    assert many["count"].to_list() == [count * 2**26 for count in plain["count"]]
    values = trace.requests.collect()["input_tokens"].drop_nulls().sort()
    assert many["p90"][1] == values[int(0.9 * (len(values) * 2**26 - 1)) >> 26]
