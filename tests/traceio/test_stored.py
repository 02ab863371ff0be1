"""The Parquet cache, converted files, and the commands that show them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import traceio
from tests.traceio.reader_rows import lines, mooncake, refusal, swiss, table, write
from traceio import copies, stored
from traceio.cli import commandline, commands
from traceio.ingest import building, ordering
from traceio.trace import SCHEMA

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1.parquet"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DATASYS_TRACE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path):
    rows = [swiss(2), swiss(1, model="other", model_parameters={"top_p": "null", "n": 2}), swiss(2)]
    return write(tmp_path / "t.jsonl", rows)


@pytest.fixture
def command(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as caught:
            commandline.run_command(commands.main, list(map(str, arguments)))
        return caught.value.code, *capsys.readouterr()

    return run


def files(folder):
    return [path for path in folder.rglob("*.parquet") if path.is_file()]


def test_a_second_read_parses_nothing(source, cache, monkeypatch):
    first = traceio.read(source)
    monkeypatch.setattr(building, "Build", None)
    second = traceio.read(source)
    assert_frame_equal(second.requests.collect(), first.requests.collect())
    assert (second.quality, second.fingerprint) == (first.quality, first.fingerprint)
    assert len(files(cache)) == 1


def test_a_change_of_the_same_size_and_time_is_noticed(source, cache):
    before, facts = traceio.read(source), source.stat()
    write(source, source.read_text().replace("other", "newer"))
    os.utime(source, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    assert table(source)["model"][0] == "newer"
    assert traceio.read(source).fingerprint != before.fingerprint
    assert len(files(cache)) == 1


def test_a_large_trace_outlives_a_change_to_its_source(source, monkeypatch):
    monkeypatch.setattr(stored, "_SMALL_BYTES", 0)
    before = traceio.read(source)
    assert len(table(write(source, [swiss(0)]))) == 1
    assert len(before.requests.collect()) == 2


def test_the_fingerprint_follows_content_and_options(tmp_path):
    one, other = (write(tmp_path / name, [mooncake(1)]) for name in "ab")
    assert traceio.read(one).fingerprint == traceio.read(other, cache=False).fingerprint
    assert traceio.read(one).fingerprint != traceio.read(one, time_unit="s").fingerprint
    assert table(one, time_unit="s")["arrival"][0] != table(one)["arrival"][0]


@pytest.mark.parametrize("small_bytes", [0, 1 << 20])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:100], lambda data: b"", lambda data: bytes(200) + data[200:]]
)
def test_a_damaged_copy_is_made_again(source, cache, monkeypatch, damage, small_bytes):
    monkeypatch.setattr(stored, "_SMALL_BYTES", small_bytes)
    expected = table(source)
    (copy,) = files(cache)
    copy.write_bytes(damage(copy.read_bytes()))
    assert_frame_equal(table(source), expected)


@pytest.mark.parametrize("small_bytes", [0, 1 << 20])
@pytest.mark.parametrize("lost", ["00000.parquet", "00002.parquet", "facts.json"])
def test_a_copy_that_lost_a_piece_is_made_again(tmp_path, cache, monkeypatch, lost, small_bytes):
    monkeypatch.setattr(stored, "_SMALL_BYTES", small_bytes)
    monkeypatch.setattr(ordering, "WINDOW_BYTES", 1)
    source = write(tmp_path / "t.jsonl", [swiss(n) for n in (3, 1, 2)])
    expected = table(source)
    assert expected["source_row"].to_list() == [1, 2, 0] and len(files(cache)) == 3
    (copy,) = (cache / "traces").iterdir()
    (copy / lost).unlink()
    assert_frame_equal(table(source), expected)
    assert (copy / lost).exists() and list((cache / "traces").iterdir()) == [copy]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_costs_only_the_copy(source, cache, monkeypatch, capsys):
    def fill_up(frame, path, write=copies._write_piece):
        path.symlink_to("/dev/full")
        return write(frame, path)

    monkeypatch.setattr(copies, "_write_piece", fill_up)
    assert len(table(source)) == 2
    assert "No space left on device" in capsys.readouterr().err
    assert not list((cache / "traces").iterdir())


def test_an_unwritable_cache_costs_only_the_copy(source, cache, capsys):
    cache.write_text("a file where the folder should be")
    assert len(table(source)) == 2
    assert "DATASYS_TRACE_CACHE" in capsys.readouterr().err


def test_processes_that_read_at_once(samples, cache):
    line = [sys.executable, "-m", "traceio", "check", samples / "trace.jsonl", "--json"]
    processes = [subprocess.Popen(line, stdout=subprocess.PIPE) for _ in range(3)]
    records = [json.loads(process.communicate()[0]) for process in processes]
    assert records == [records[0]] * 3
    assert len(files(cache)) == 1


def test_convert_keeps_the_trace_and_its_raw_parameters(source, tmp_path, command):
    out = tmp_path / "out [1].parquet"
    assert command("convert", source, out)[0] == 0
    trace, back = traceio.read(source), traceio.read(out)
    assert_frame_equal(back.requests.collect(), trace.requests.collect())
    assert (back.quality, back.format, back.fingerprint) == (trace.quality, "swissai", trace.fingerprint)
    assert json.loads(pl.read_parquet(out.read_bytes())["model_parameters"][0]) == {"top_p": "null", "n": 2}
    assert "without its duplicates" in refusal(out, keep_duplicates=True)
    assert "already converted" in refusal(out, time_unit="s")
    # With no -o, a file that exists is one more source, never the output.
    assert command("convert", source, out)[0] == 2


def test_convert_keeps_a_selection_and_kept_duplicates(source, tmp_path, command):
    out = tmp_path / "out.parquet"
    assert command("convert", source, "-o", out, "--keep-duplicates", "--only-model", "org/model")[0] == 0
    back = traceio.read(out)
    assert (back.num_requests, back.left_out, back.selection) == (2, 1, ("model org/model",))
    traceio.convert(back.select(status="failed"), out)
    assert (traceio.read(out).num_requests, back.requests.collect().height) == (0, 2)


def test_converted_files_combine(tmp_path):
    for n in range(2):
        traceio.convert(traceio.read(write(tmp_path / "m", [mooncake(n)])), tmp_path / f"{n}.parquet")
    trace = traceio.read(f"{tmp_path}/*.parquet")
    assert (trace.num_requests, trace.block_size, trace.relative_clock) == (2, 512, True)


def test_format_1_stays_readable():
    trace = traceio.read(FORMAT_1)
    assert (trace.format, trace.block_size, trace.quality.read, trace.quality.duplicates) == (
        "swissai",
        16,
        3,
        1,
    )
    assert trace.requests.select("id", "latency_s", "block_ids", "temperature").collect().rows() == [
        ("request-1", 0.3, [7, 1], 0.7),
        ("request-2", 0.3, [7, 2], 0.7),
    ]


def test_a_newer_format_is_refused(tmp_path):
    metadata = {"datasys_trace": json.dumps({"format_version": 3})}
    pl.DataFrame({"a": [1]}).write_parquet(tmp_path / "new.parquet", metadata=metadata)
    assert "format version 3" in refusal(tmp_path / "new.parquet")


def test_check(source, command):
    write(source, source.read_text() + lines(["{"]))
    status, out, err = command("check", source)
    assert (status, out) == (2, "")
    assert err.startswith("Error: t.jsonl, line 4")
    status, out, err = command("check", source, "--skip-bad", "--json", "--only-model", "other")
    assert json.loads(out)["rows"] == {"read": 4, "used": 2, "duplicates": 1, "skipped": 1, "selected": 1}
    assert "left out 1" in err
    status, out, _ = command("check", source, "--skip-bad")
    assert status == 0
    assert 'top_p text "null": nulled 1' in " ".join(out.split())
    assert "t.jsonl, line 4" in out


def test_an_empty_selection_says_what_there_is(source, command):
    status, _, err = command("check", source, "--only-model", "absent")
    assert status == 2
    assert "org/model" in err


def test_column_option(tmp_path, command):
    path = write(tmp_path / "log.csv", "t,n\n5,3\n")
    assert command("check", path, "--column", "arrival=t,input_tokens=n", "--time-unit", "s")[0] == 0
    assert "The roles are" in command("check", path, "--column", "when=t")[2]


def test_convert_never_overwrites_its_source(source, command):
    before = source.read_bytes()
    assert command("convert", source, "-o", source)[0] == 2
    assert source.read_bytes() == before


def test_columns_that_a_file_or_a_frame_lacks_are_null():
    assert "id_scope" not in pl.read_parquet_schema(FORMAT_1)
    hand_made = traceio.Trace(pl.LazyFrame({"id": ["a", "b"]}), traceio.Quality(2, 2))
    assert table(FORMAT_1).schema == hand_made.requests.collect_schema() == SCHEMA
    assert table(hand_made)["id_scope"].to_list() == [None, None]


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_large_converted_trace_outlives_a_write_over_its_file(tmp_path, monkeypatch, use_cache):
    monkeypatch.setattr(stored, "_SMALL_BYTES", 0)
    out = tmp_path / "out.parquet"
    first, second = (traceio.read(write(tmp_path / "m", list(map(mooncake, range(n))))) for n in (50, 3))
    traceio.convert(first, out)
    opened = traceio.read(out, cache=use_cache)
    traceio.convert(second, out)
    assert len(table(out, cache=use_cache)) == 3
    out.write_bytes(b"")
    assert_frame_equal(table(opened), table(first))


@pytest.mark.parametrize("phrases_only", [False, True])
def test_the_kinds_of_a_selection_survive_converting(source, tmp_path, phrases_only):
    out = tmp_path / "out.parquet"
    traceio.convert(traceio.read(source).select(model="sample 1", until="2030-01-01"), out)
    facts = stored.read_facts(out)
    assert facts["format_version"] == 1
    if phrases_only:
        del facts["selected_by"]
        pl.read_parquet(out.read_bytes()).write_parquet(out, metadata={"datasys_trace": json.dumps(facts)})
    assert traceio.read(out).select(status="ok").selected_by == {"model", "until", "status"}
