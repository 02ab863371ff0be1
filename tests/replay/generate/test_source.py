"""Generation's source, in the forms that people save, with every cell as written."""

import gzip
import json

import pytest

from replay.generate.pinned import Pinned
from replay.generate.source import open_source
from traceio import TraceError
from traceio.parse import textfile

TABLE = 'prompt|zip\r\n"Café, thé; ou\r\n""rien""?"|00501\r\n  1.50 |\r\n'
ROWS = [{"prompt": 'Café, thé; ou\r\n"rien"?', "zip": "00501"}, {"prompt": "  1.50 ", "zip": None}]


@pytest.fixture
def opened(tmp_path):
    def opened(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_source(tmp_path / name, "train", None, None, "prompt")

    return opened


def rows(source):
    return list(source.rows(list(source.features)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("above", ["", "sep=|\r\n", 'Questions|\r\n|\r\n"March, 2025"\r\n'])
def test_a_table_as_a_spreadsheet_saves_it(opened, above, separator, encoding):
    source = opened("a.csv", (above + TABLE).replace("|", separator).encode(encoding))
    plain = opened("b.csv", TABLE.replace("|", ","))
    assert rows(source) == ROWS
    assert Pinned(source, ["prompt"]).digest == Pinned(plain, ["prompt"]).digest


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.csv", "prompt\na;b;c\nprompt;x\n", ["a;b;c", "prompt;x"]),
        ("a.csv", "sep=;\nprompt\na, b\n", ["a, b"]),
        ("a.tsv", "prompt\na, b\n", ["a, b"]),
        ("a.csv", "prompt\ra\nb\r", ["a", "b"]),
    ],
)
def test_marks_in_a_prompt_are_not_taken_for_the_separator(opened, name, text, prompts):
    assert rows(opened(name, text)) == [{"prompt": prompt} for prompt in prompts]


def test_a_cell_that_spells_the_columns_name_is_not_taken_for_the_header(opened):
    assert list(opened("a.csv", "kind,text\nprompt,hello\n").features) == ["kind", "text"]


def test_lines_are_counted_from_the_top_of_the_file(opened):
    source = opened("a.csv", "Title\nprompt;n\na;1\nb;2;3\n")
    assert list(source.broken) == [1]
    assert source.broken[1].startswith("a.csv, line 4: the row has 3 cells")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.jsonl.gz", "\n\n".join(map(json.dumps, ROWS))), ("a.json.gz", json.dumps(ROWS))]
)
def test_json_in_any_unicode(opened, name, text, encoding):
    assert rows(opened(name, gzip.compress(text.encode(encoding)))) == ROWS


def test_every_line_that_is_not_an_object_keeps_its_place(opened):
    """A journal knows its rows by their number."""
    source = opened("a.jsonl", '[{"prompt": "a"}]\n```\n{"prompt": NaN}\n \n{"prompt": "b"}\n')
    assert [row["prompt"] for row in rows(source)] == [None, None, None, "b"]


def test_an_empty_file_among_others_adds_no_rows(tmp_path):
    (tmp_path / "train-0.jsonl").write_text('{"prompt": "a"}\n')
    (tmp_path / "train-1.jsonl").write_text("\n")
    assert rows(open_source(tmp_path, "train", None, None, "prompt")) == [{"prompt": "a"}]


def test_a_line_past_the_limit_is_named(opened, monkeypatch):
    monkeypatch.setattr(textfile, "MAX_LINE_BYTES", 5000)
    long = "x" * 2 * textfile.CHUNK_BYTES
    assert "line 2: the line is longer" in opened("a.jsonl", f'{{"prompt": "a"}}\n"{long}"\n').broken[1]
    with pytest.raises(TraceError, match="line 2: the line is longer"):
        opened("a.csv", f"prompt\n{long}\n")
