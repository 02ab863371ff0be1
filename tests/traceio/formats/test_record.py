"""What a `Format` can say, shown on made-up formats."""

import json

import polars as pl
import pytest

import traceio
from tests.traceio.reader_rows import refusal, table, write
from traceio import links
from traceio.formats.known import FORMATS
from traceio.formats.record import Derived, Format, NoRequest, Skip, each
from traceio.parse import textfile

TILL = Format(
    "till",
    marks=("tick kind=sale|refund !other",),
    columns={"arrival": "tick", "input_tokens": "cost.new+cost.old", "output_tokens": "out", "user": "key"},
    time_unit="s",
    derived={"ok": Derived("fault", lambda cells: cells.text("fault").is_null())},
    skips=(Skip("not a sale", "kind", unless={"sale"}),),
)
SALES = [
    {"tick": 1, "kind": "sale", "cost": {"new": 5, "old": 7}, "out": 1, "key": "sk-" + "a1B2" * 6},
    {"tick": "never", "kind": "refund", "cost": {"new": "all"}},
    {"tick": 2, "kind": "sale", "cost": {"new": 4}, "out": 2, "fault": "jam", "key": "ann"},
]


def turns(record):
    if "turns" not in record:
        yield NoRequest("heading")
    for at, turn in enumerate(record.get("turns", ())):
        after = [record["first"] + at - 1] if at else []
        yield {
            "id": record["first"] + at,
            "session": record["talk"],
            "after": after,
            "arrival_s": turn["t"],
        } | {
            "input_tokens": 4,
            "block_ids": [1],
        }


TALK = Format(
    "talk",
    marks=("talk",),
    columns={"arrival": "arrival_s"},
    block_size=4,
    id_scope="session",
    unfold=each(turns),
)
TALKS = [{"talk": name, "first": 2 * n, "turns": [{"t": n}, {"t": n + 5}]} for n, name in enumerate("ab")]


@pytest.fixture(autouse=True)
def formats(monkeypatch):
    monkeypatch.setitem(FORMATS, "till", TILL)
    monkeypatch.setitem(FORMATS, "talk", TALK)


@pytest.mark.parametrize("form", ["lines", "csv", "frame", "pages"])
def test_sums_derived_roles_and_skips_hold_in_every_form(form, tmp_path, monkeypatch):
    source = write(tmp_path / "log", SALES)
    texts = pl.DataFrame([row | {"cost": json.dumps(row["cost"]), "tick": str(row["tick"])} for row in SALES])
    if form == "csv":
        texts.write_csv(source)
    elif form == "frame":
        source = texts
    elif form == "pages":
        monkeypatch.setattr(textfile, "CHUNK_BYTES", 7)
        pages = [
            {"data": rows, "meta": {"of": [2]}, "more": "}", "n": 1} for rows in (SALES[:2], [], SALES[2:])
        ]
        write(source, pages)
    trace = traceio.read(source)
    rows = trace.requests.collect()
    assert rows.select("source_row", "input_tokens", "ok").rows() == [(0, 12, True), (2, 4, False)]
    assert rows["user"][0].startswith("(masked key ") and rows["user"][1] == "ann"
    assert (trace.quality.read, trace.quality.skip_reasons) == (3, {"not a sale": 1})


@pytest.mark.parametrize("change", [{"kind": "gift"}, {"other": 1}])
def test_a_signature_needs_its_values_and_absences(change, tmp_path):
    assert "no known format" in refusal(write(tmp_path / "log", [SALES[0] | change]))


def test_a_bad_term_keeps_its_line_past_skipped_rows(tmp_path):
    path = write(tmp_path / "log", [*SALES, SALES[0] | {"cost": {"new": 1, "old": "x"}}])
    assert "line 4: cost.old 'x' is not a number" in refusal(path)


def test_nested_records_unfold_with_their_lines_and_scopes(tmp_path):
    path = write(
        tmp_path / "log", [{"talk": "-"}, TALKS[0], "{oops}", {"talk": "c", "turns": [{}]}, TALKS[1]]
    )
    assert "line 3" in refusal(path)
    trace = traceio.read(path, skip_bad=True)
    assert trace.quality.skip_reasons == {"heading": 1, "not JSON": 1, "not of the format": 1}
    assert "line 4: the record has no 'first'" in trace.quality.bad_rows[1]
    rows = trace.requests.collect()
    assert rows["session"].to_list() == list("abab") and rows["id_scope"].n_unique() == 2
    assert table(pl.DataFrame(TALKS))["after"].to_list() == [[], [], ["0"], ["2"]]


def test_a_file_with_no_request_may_lie_among_others(tmp_path):
    trace = traceio.read([write(tmp_path / "a", [{"talk": "-"}]), write(tmp_path / "b", TALKS)])
    assert (trace.quality.read, trace.num_requests, trace.block_size) == (5, 4, 4)


def test_waits_survive_converting_joining_and_selecting(tmp_path):
    paths = [write(tmp_path / name, TALKS) for name in "ab"]
    expected = [(1, 0), (3, 2), (5, 4), (7, 6)]
    assert links.waits(traceio.read(paths).requests).rows() == expected
    for path in paths:
        traceio.read(path).requests.collect().write_parquet(path.with_suffix(".parquet"))
    joined = traceio.read([path.with_suffix(".parquet") for path in paths])
    traceio.convert(joined, tmp_path / "both.parquet")
    both = traceio.read(tmp_path / "both.parquet")
    assert links.waits(both.requests).rows() == expected
    assert links.waits(both.requests.filter(pl.col("source_row") != 4)).rows() == [(1, 0), (3, 2), (7, 6)]


def test_a_kept_or_mapped_column_of_a_record_goes_to_each_of_its_requests(tmp_path):
    talks = [talk | {"who": {"team": talk["talk"] * 2}} for talk in TALKS]
    rows = table(
        write(tmp_path / "log", json.dumps(talks)), keep_columns="who.team", columns={"user": "talk"}
    )
    assert rows.select("who.team", "user").rows() == [("aa", "a"), ("bb", "b")] * 2
