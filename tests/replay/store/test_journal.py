import pytest

from replay.store.journal import Journal, read_header
from traceio.common.errors import TraceError


def test_a_file_cut_at_any_byte_keeps_its_whole_records(tmp_path):
    path = tmp_path / "journal.jsonl"
    with Journal(path, {"speed": 2}) as journal:
        journal.append({"row": 0})
        journal.append({"row": 1, "text": "a\nb"})
    whole = path.read_bytes()
    for cut in range(len(whole) + 1):
        path.write_bytes(whole[:cut])
        kept = max(0, whole[:cut].count(b"\n") - 1)
        with Journal(path, {"speed": 2}) as journal:
            journal.append({"row": 9})
            assert [record["row"] for record in journal.records()] == [*range(kept), 9]


def test_changed_settings_are_refused_by_name_and_nothing_is_lost(tmp_path):
    path = tmp_path / "journal.jsonl"
    with Journal(path, {"speed": 2, "stop": ("a",)}, {"salt": "first"}) as journal:
        assert not journal.resumed
        journal.append(1)
    with pytest.raises(TraceError, match="speed was 2, now 3"):
        Journal(path, {"speed": 3, "stop": ("a",)})
    with Journal(path, {"speed": 2, "stop": ("a",)}, {"salt": "second"}) as journal:
        assert (journal.resumed, journal.notes, list(journal.records())) == (True, {"salt": "first"}, [1])


def test_a_second_writer_is_refused(tmp_path):
    with Journal(tmp_path / "journal.jsonl", {}), pytest.raises(TraceError, match="another process"):
        Journal(tmp_path / "journal.jsonl", {})


def test_newer_foreign_and_damaged_files_are_named(tmp_path):
    path = tmp_path / "journal.jsonl"
    for text, message in [('{"format_version": 2}\n', "Upgrade"), ("hello\n", "not written by")]:
        path.write_text(text)
        with pytest.raises(TraceError, match=message):
            read_header(path)
    path.write_text('{"format_version": 1, "settings": {}, "notes": {}}\n1\n{oops\n')
    with Journal(path, {}) as journal, pytest.raises(TraceError, match="line 3"):
        list(journal.records())
