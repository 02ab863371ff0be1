"""Which files are read, and what happens when they change or end early."""

import bz2
import gzip
import lzma

import pytest

import traceio
from tests.traceio.reader_rows import lines, mooncake, refusal, table, write
from traceio.ingest.watching import WatchedFile
from traceio.parse import textfile

ROWS = [mooncake(n) for n in range(200)]


def test_rotated_logs_are_read_and_the_rest_is_listed(tmp_path, capsys):
    logs = tmp_path / "logs"
    (logs / "old").mkdir(parents=True)
    for name in ("app.jsonl.1", "app.jsonl-20250101", "day2.json", "old/z.jsonl", "app.jsonl.bak"):
        write(logs / name, ROWS[:2])
    write(logs / "app.jsonl.2.gz", gzip.compress(lines(ROWS[:2]).encode()))
    write(logs / "app.jsonl", "")
    for _ in ("first read", "from the cache"):
        assert len(table(logs)) == 6
        listed = capsys.readouterr().err.replace(f"{logs}/", "")
        assert "Passed over app.jsonl, day2.json, old/, app.jsonl.bak." in listed
    assert len(table([logs, logs / "old", logs / "day2.json"])) == 10
    assert "Passed over app.jsonl, app.jsonl.bak." in capsys.readouterr().err.replace(f"{logs}/", "")


@pytest.fixture
def meanwhile(monkeypatch):
    """Do something once the first bytes of a file have been read."""
    monkeypatch.setattr(textfile, "CHUNK_BYTES", 1024)

    def arrange(action):
        actions, saw = [action], WatchedFile.saw

        def saw_and_act(self, data):
            saw(self, data)
            if actions:
                actions.pop()()

        monkeypatch.setattr(WatchedFile, "saw", saw_and_act)

    return arrange


@pytest.mark.parametrize("skip_bad", [False, True])
@pytest.mark.parametrize("new", [lines(ROWS).replace("1200", "1300"), " " * 7 + lines(ROWS), ""], ids=len)
def test_a_file_rewritten_during_a_read_is_refused(tmp_path, meanwhile, new, skip_bad):
    path = write(tmp_path / "t.jsonl", ROWS)
    meanwhile(lambda: write(path, new))
    assert "rewritten while it was read" in refusal(path, skip_bad=skip_bad)
    assert table(write(path, ROWS))["input_tokens"].to_list() == [1200] * 200


@pytest.mark.parametrize("unfinished", [0, 20])
def test_a_live_log_is_read_up_to_its_last_whole_line(tmp_path, meanwhile, unfinished):
    path, last = write(tmp_path / "t.jsonl", ROWS), lines([mooncake(201)])

    def append(text):
        with path.open("a") as file:
            file.write(text)

    meanwhile(lambda: append(lines([mooncake(200)]) + last[:unfinished]))
    assert len(table(path)) == 201
    append(last[unfinished:])
    assert len(table(path)) == 202


@pytest.mark.parametrize("grown", [0, 1])
def test_any_file_of_several_may_grow_after_it_is_read(tmp_path, monkeypatch, grown):
    paths, check = [write(tmp_path / f"{n}.jsonl", ROWS[n::2]) for n in (0, 1)], WatchedFile.refuse_rewritten

    def grow_and_check(self):
        write(paths[grown], [*ROWS[grown::2], mooncake(200)])
        check(self)

    monkeypatch.setattr(WatchedFile, "refuse_rewritten", grow_and_check)
    assert len(table(paths)) == 200


def test_a_torn_archive_gives_its_whole_rows_with_skip_bad(tmp_path):
    csv = "timestamp_s,output_tokens,input_tokens\n0,1,1000\n1,1,1000\n2,1,1000\n"
    for text in (csv, lines(ROWS[:3])):
        whole = write(tmp_path / "0.gz", gzip.compress(text.encode()))
        packed = gzip.compress(text.encode(), compresslevel=0)
        for kept, rows in ((len(packed) - 10, 5), (len(packed) - 8, 6), (12, 3)):
            shards = [whole, write(tmp_path / "1.gz", packed[:kept])]
            assert "--skip-bad" in refusal(shards)
            trace = traceio.read(shards, skip_bad=True)
            assert (trace.quality.read, trace.quality.skip_reasons) == (rows + 1, {"cut off": 1})
            assert table(trace)["input_tokens"].n_unique() == 1


@pytest.mark.parametrize("packer", [bz2, lzma])
def test_other_archives_may_be_torn_too(tmp_path, packer):
    packed = packer.compress(lines(ROWS).encode())
    assert len(table(write(tmp_path / "t", packed + packed[:30]), skip_bad=True)) == 200


def test_a_corrupt_archive_is_refused_even_with_skip_bad(tmp_path):
    packed = gzip.compress(lines(ROWS).encode(), compresslevel=0).replace(b"1200", b"1300")
    assert "damaged" in refusal(write(tmp_path / "t.gz", packed), skip_bad=True)
