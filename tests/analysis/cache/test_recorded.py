"""Reuse beside the traced hits and by session, against a search of all earlier requests."""

import itertools
import json
import random

import pytest

import analysis
from analysis.cli.commands import main
from tests.analysis.traffic import NS, trace_of
from traceio.cli.commandline import run_command
from traceio.common.errors import TraceError


def requests(seed):
    rng = random.Random(seed)
    for at in range(120):
        ids = rng.choices(range(2), k=rng.randint(1, 7))
        length = 4 * len(ids) - rng.randrange(4)
        yield {
            "at": at * NS,
            "model": rng.choice("ab"),
            "id_scope": rng.randrange(2),
            "ok": rng.random() < 0.9,
            "session": rng.choice([None, "x", "y", "z"]),
            "user": rng.choice(["ann", "bob"]),
            "block_ids": None if rng.random() < 0.1 else ids,
            "input_tokens": length,
            "cached_tokens": rng.choice([None, rng.randint(0, length)]),
        }


def reused(rows, at, *alike):
    row, best = rows[at], 0
    for other in rows[:at]:
        if all(other[key] == row[key] for key in ("model", "id_scope", *alike)):
            pairs = zip(row["block_ids"], other["block_ids"], strict=False)
            best = max(best, len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))))
    return min(4 * best, row["input_tokens"])


@pytest.mark.parametrize("seed", range(4))
def test_the_ceiling_and_the_sessions_share_of_it_by_user(seed):
    rows = list(requests(seed))
    study = analysis.Reuse(trace_of(rows, block_size=4), warmup=5 * seed)
    rows = [row for row in rows if row["block_ids"]]
    for user in ("ann", "bob"):
        scored = [at for at in range(5 * seed, len(rows)) if rows[at]["user"] == user]
        labelled = [at for at in scored if rows[at]["session"]]
        line = study.sessions("user").filter(user=user).row(0, named=True)
        within = sum(reused(rows, at, "session") for at in labelled)
        across = sum(reused(rows, at) for at in labelled) - within
        tokens = sum(rows[at]["input_tokens"] for at in labelled)
        assert (line["within_rate"], line["across_rate"]) == pytest.approx((within / tokens, across / tokens))

        counted = [at for at in scored if rows[at]["ok"] and rows[at]["cached_tokens"] is not None]
        line = study.traced("user").filter(user=user).row(0, named=True)
        tokens = sum(rows[at]["input_tokens"] for at in counted)
        assert line["traced_rate"] == pytest.approx(sum(rows[at]["cached_tokens"] for at in counted) / tokens)
        assert line["ceiling_rate"] == pytest.approx(sum(reused(rows, at) for at in counted) / tokens)
        above = [at for at in counted if rows[at]["cached_tokens"] > reused(rows, at)]
        assert line["requests_above_ceiling"] == len(above)


def test_reuse_across_sessions_is_unknown_where_each_numbers_its_own_ids():
    rows = [{"at": n, "session": f"s{n % 2}", "id_scope": n % 2, "block_ids": [0, 1]} for n in range(4)]
    table = analysis.reuse(trace_of(rows, block_size=4), table="sessions")
    assert table.select("within_rate", "across_tokens", "across_rate").row(0) == (0.5, None, None)
    assert "is unknown" in table.note and "--shared-ids" not in table.note


def test_with_no_ids_the_error_says_what_is_known_and_how_to_get_more():
    counts = {"at": 0, "input_tokens": 80, "cached_tokens": 20}
    with pytest.raises(TraceError, match=r"had 25\.0% of the prompt tokens cached.*the ceiling") as error:
        analysis.reuse(trace_of([counts]))
    assert "bucketize" not in str(error.value)
    with pytest.raises(TraceError, match="datasys-trace bucketize"):
        analysis.reuse(trace_of([{"at": 0, "body": '{"prompt": "a"}'}]))


def test_the_overview_and_the_report_show_both(tmp_path, capsys):
    row = {
        "session": "a",
        "user": "<b>ann",
        "input_tokens": 8,
        "block_ids": [1, 2],
        "block_size": 4,
        "ttft_s": 0.5,
    }
    log = tmp_path / "log.jsonl"
    log.write_text("\n".join(json.dumps(row | {"arrival_s": n, "cached_tokens": 4 * n}) for n in range(2)))

    def printed(*arguments):
        with pytest.raises(SystemExit, match="0"):
            run_command(main, [*arguments, str(log)])
        return capsys.readouterr().out

    facts = json.loads(printed("reuse", "--json"))
    assert (facts["traced"]["traced_rate"], facts["sessions"]["within_rate"]) == (0.25, 0.5)
    printed("report", "-o", str(tmp_path / "report.html"))
    page = (tmp_path / "report.html").read_text()
    for text in (printed("reuse"), page):
        assert "had 25.0% of the prompt tokens cached, beside a ceiling of 50.0%" in text
        assert "50.0% of the prompt tokens are reused within the session, and 0.0% more across" in text
    assert all(f"<h2>{title}</h2>" in page for title in ("Time to first token", "Sessions", "By user"))
    assert "<b>ann" not in page
