"""How rows are stored or split changes no answer."""

import json
import random
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import analysis
import traceio
from tests.traceio.reader_rows import mooncake, refusal, swiss, table, write
from traceio.export.hub import export_hub
from traceio.export.mooncake import export_mooncake

RELEASED = Path(__file__).parents[2] / "released" / "format-1"
KINDS = ("mooncake", "bailian", "untimed", "swissai", "log", "chat")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made_up(kind, seed):
    """Files of one kind have the same times, count their ids from 0, and draw on the same block ids."""
    draw, rows = random.Random(seed), []
    for n in range(24):
        ids = [draw.randrange(2) for _ in range(draw.randint(1, 4))]
        tokens, output, second = 16 * len(ids) - draw.randrange(16), draw.randint(1, 9), n * 7 % 24 // 2
        lengths = {"input_length": tokens, "output_length": output, "hash_ids": ids, "block_size": 16}
        model = draw.choice(["a", "b"])
        row = {
            "mooncake": lengths | {"timestamp": second * 1000, "model": model},
            "bailian": lengths | {"chat_id": n + n // 12, "timestamp": second + 0.5},
            "untimed": lengths,
            "swissai": swiss(second, id=f"{seed}-{n}", token_count=tokens, bucket_ids=ids, model="None")
            | {"status": draw.choice(["DEFAULT", "DEFAULT", "ERROR"]), "reported_token_input": tokens + 40},
            "log": {"arrival": f"2025-03-01T00:00:{second:02}Z", "input_tokens": tokens, "block_ids": ids}
            | {"output_tokens": output, "block_size": 16, "latency_s": 0.5, "status": "ok"},
            "chat": {"messages": [{"role": "user", "content": str(ids)}], "max_tokens": output},
        }
        rows.append(row[kind])
    return rows


def answers(trace):
    facts = (trace.format, trace.block_size, trace.timed, trace.relative_clock, trace.records_failures)
    reuse = analysis.reuse(trace).to_dicts() if trace.block_size else None
    summary = analysis.summary(trace).with_columns(pl.selectors.float().round(9)).to_dicts()
    return facts, trace.num_requests, summary, reuse


def converted(source, name, **options):
    traceio.convert(traceio.read(source, **options), name)
    return name


def stored_somehow(files, draw, name):
    """Other files with the same requests."""
    trace, way = traceio.read(files), draw.choice(["as is", "convert", "split", "frame", "pandas", "saved"])
    if way == "convert":
        return [converted(trace, f"{name}.parquet")]
    if way in ("frame", "pandas"):
        return [converted(table(trace) if way == "frame" else trace.to_pandas(), f"{name}.parquet")]
    if way == "saved":
        table(trace).write_ndjson(f"{name}.jsonl")
        return [f"{name}.jsonl"]
    if way == "split":
        rows = table(trace)
        cut = draw.randrange(1, len(rows))
        return [converted(part, f"{name}-{at}.parquet") for at, part in enumerate([rows[:cut], rows[cut:]])]
    return files


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_no_way_of_storing_changes_an_answer(kind, seed):
    draw = random.Random(f"{kind} {seed}")
    groups = [[write(Path(f"{n}.jsonl"), made_up(kind, 3 * seed + n))] for n in range(3)]
    whole = traceio.read([file for (file,) in groups])
    expected = answers(whole)
    assert expected[1] == 72
    for step in range(3):
        groups = [stored_somehow(files, draw, f"{step}-{at}") for at, files in enumerate(groups)]
        assert answers(traceio.read([file for files in groups for file in files])) == expected
        groups = [[file for files in groups[:2] for file in files], *groups[2:]]
    assert answers(traceio.read(pl.concat(table(f"{n}.jsonl") for n in range(3)))) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_converting_before_a_join_gives_the_very_same_table(kind):
    x, y, z = (write(Path(f"{n}.jsonl"), made_up(kind, n)) for n in range(3))
    expected = table([x, y, z])
    assert_frame_equal(table([converted([x, y], "xy.parquet"), z]), expected)
    assert_frame_equal(table(expected), expected)


@pytest.mark.parametrize("kind", ["mooncake", "bailian", "untimed", "log"])
def test_files_with_the_same_rows_stay_different_sources(kind):
    x, y, z = (write(Path(f"{n}.jsonl"), made_up(kind, 0)) for n in range(3))
    expected = answers(traceio.read([x, y, z]))
    assert expected[3][0]["prefix_hits"] == 3 * analysis.reuse(traceio.read(x))["prefix_hits"].item()
    assert answers(traceio.read([converted([x, y], "xy.parquet"), z])) == expected
    assert answers(traceio.read([converted(file, f"{file}.parquet") for file in (x, y, z)])) == expected


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_shared_ids_make_one_log_of_its_pieces(kind):
    rows = made_up(kind, 1)
    expected = answers(traceio.read(write(Path("whole.jsonl"), rows)))
    pieces = [write(Path(f"{at}.jsonl"), rows[at : at + 8]) for at in (0, 8, 16)]
    assert "--shared-ids" in analysis.reuse(traceio.read(pieces)).note
    for source in (pieces, traceio.read(pieces), converted(pieces, "apart.parquet")):
        assert answers(traceio.read(source, shared_ids=True)) == expected
    shared = traceio.read(converted(pieces, "shared.parquet", shared_ids=True))
    assert answers(shared) == expected
    assert "--shared-ids" not in analysis.reuse(shared).note


def test_a_hub_export_is_one_trace_in_any_number_of_shards(monkeypatch):
    monkeypatch.setattr("traceio.export.hub._SHARD_BYTES", 1)
    monkeypatch.setattr("traceio.parse.batch.BATCH_BYTES", 1)
    monkeypatch.setattr("traceio.parse.textfile.CHUNK_BYTES", 1024)
    source = write(Path("buckets.jsonl"), made_up("swissai", 0))
    export_hub([str(source)], Path("hub"), {})
    assert len(traceio.read("hub").files) > 2
    assert answers(traceio.read("hub")) == answers(traceio.read(source))


def test_a_hub_export_of_a_reuse_file_keeps_its_model():
    row = {"id": "a", "created_at": "2025-08-21T14:34:25Z", "bucket_ids": [1], "reused_buckets": 0}
    source = write(Path("llama3-70b_bucket-reuse.jsonl"), [row | {"total_buckets": 1}])
    export_hub([str(source)], Path("hub"), {})
    assert table("hub")["model"].to_list() == ["meta-llama/Llama-3.3-70B-Instruct"]


def test_read_options_are_for_the_files_beside_a_converted_one():
    x, z = (write(Path(name), "t,n\n5,3\n") for name in "xz")
    options = {"columns": {"arrival": "t", "input_tokens": "n"}, "time_unit": "s"}
    assert_frame_equal(table([converted(x, "x.parquet", **options), z], **options), table([x, z], **options))


def test_a_trace_comes_back_from_datasets():
    import datasets

    trace = traceio.read([write(Path(f"{n}.jsonl"), made_up("mooncake", n)) for n in range(2)])
    stored = datasets.Dataset.from_parquet(converted(trace, "t.parquet"), cache_dir="cache")
    for rows in (
        stored,
        datasets.Dataset.from_pandas(trace.to_pandas()),
        datasets.Dataset.from_polars(table(trace)),
    ):
        assert answers(traceio.read(rows)) == answers(trace)
        assert answers(traceio.read(rows.to_iterable_dataset())) == answers(trace)


def test_the_shards_of_a_split_share_their_ids():
    rows = pl.DataFrame(made_up("mooncake", 0))
    for at, shard in enumerate(rows.iter_slices(8)):
        shard.write_parquet(f"train-{at:05}.parquet")
    assert answers(traceio.read("train-*.parquet")) == answers(traceio.read(rows))


@pytest.mark.parametrize("kind", ["log", "bailian", "mooncake"])
def test_mooncake_exports_join_as_their_sources_do(kind):
    sources = [write(Path(f"{n}.jsonl"), made_up(kind, n)) for n in range(2)]
    for source in sources:
        export_mooncake(traceio.read(source), source.with_suffix(".out"))
    export_mooncake(traceio.read(sources), Path("both"))
    for source in ("*.out", "both"):
        for column in ("requests", "prefix_hits"):
            assert analysis.reuse(traceio.read(source))[column].equals(
                analysis.reuse(traceio.read(sources))[column]
            )


def test_a_released_converted_file_joins_as_its_sources_do():
    old, other = RELEASED / "converted.parquet", RELEASED / "monday.jsonl"
    hits = sum(analysis.reuse(traceio.read(file))["prefix_hits"].item() for file in (old, other))
    for source in ([old, other], pl.concat([table(old), table(other)])):
        trace = traceio.read(source)
        assert (trace.format, trace.num_requests, trace.records_failures) == ("mooncake", 11, False)
        assert analysis.reuse(trace)["prefix_hits"].item() == hits


def test_overlapping_dumps_are_still_counted_once():
    rows = [swiss(n, id=str(n)) for n in range(6)]
    dumps = [write(Path("early.jsonl"), rows[:4]), write(Path("late.jsonl"), rows[2:])]
    for files in (dumps, [converted(dump, f"{dump}.parquet") for dump in dumps]):
        assert table(files)["id"].to_list() == list("012345")
    long_ids = [mooncake(n, id=f"{n:032}") for n in range(3)]
    assert len(table([write(dump, long_ids) for dump in dumps])) == 3


@pytest.mark.parametrize("kind", ["mooncake", "bailian", "log"])
def test_overlapping_selections_of_one_source_are_counted_once(kind):
    def second(n):
        return f"2025-03-01T00:00:{n:02}Z" if kind == "log" else n

    whole, other = (traceio.read(write(Path(f"{n}.jsonl"), made_up(kind, n))) for n in range(2))
    early = converted(whole.select(until=second(8)), "early.parquet")
    joined = traceio.read([early, converted(whole.select(since=second(4)), "late.parquet")])
    assert (answers(joined), joined.quality.duplicates) == (answers(whole), 8)
    apart = traceio.read([early, converted(other.select(since=second(4)), "other.parquet")])
    assert apart.num_requests == 32


def test_a_logs_own_scopes_hold_within_its_file():
    files = [write(Path(name), [mooncake(n, chat="pq"[n % 2]) for n in range(4)]) for name in "xy"]
    trace = traceio.read(files, columns={"id_scope": "chat"})
    assert analysis.reuse(trace)["prefix_hits"].item() == 4 * 2


def test_a_joined_sample_is_still_a_sample():
    source = write(Path("m.jsonl"), made_up("mooncake", 0))
    sample = converted(traceio.read(source).select(sample=0.5), "sample.parquet")
    nothing = converted(traceio.read(source).select(model="absent"), "nothing.parquet")
    assert traceio.read([nothing, sample, source]).selected_by == {"sample"}


def test_stacked_frames_must_be_parts_of_one_trace():
    timed, untimed = (table(write(Path(kind), made_up(kind, 0))) for kind in ("mooncake", "untimed"))
    assert "not parts of one trace" in refusal(pl.concat([untimed, timed]))
    assert traceio.read(pl.concat([timed, table(write(Path("b"), made_up("bailian", 0)))])).format == "table"


def test_times_given_to_an_untimed_frame_count():
    rows = table(write(Path("u.jsonl"), made_up("untimed", 0)))
    trace = traceio.read(rows.with_columns(pl.col("arrival") + pl.duration(seconds="source_row")))
    assert trace.describe_span() == "a relative clock from 0 s to 23 s"


def test_one_time_in_1970_leaves_a_trace_dated(capsys):
    source = write(Path("t.jsonl"), [swiss(0, created_at="1970-01-01T00:00:00Z"), swiss(1), swiss(2)])
    facts = json.loads(pl.read_parquet_metadata(converted(source, "new.parquet"))["datasys_trace"])
    del facts["quality"]["stray_times"]
    released = {"datasys_trace": json.dumps(facts | {"relative_clock": True})}
    pl.read_parquet("new.parquet").write_parquet("old.parquet", metadata=released)
    for file in (source, "old.parquet"):
        capsys.readouterr()
        trace = traceio.read(file)
        assert (trace.relative_clock, trace.select(since="2025-01-01").num_requests) == (False, 2)
        assert "1 of the times" in capsys.readouterr().err
