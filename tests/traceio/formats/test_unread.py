"""No column that matters goes unread in silence, and the advice works when it is followed."""

import json
import re
import shlex

import polars as pl
import pytest
from click.testing import CliRunner

import traceio
from _datasys_trace_cli import _Verbs
from tests.traceio.reader_rows import mooncake, refusal, swiss, table, write
from traceio.cli.commands import main

ROW = {"timestamp": "2026-03-02T09:00:00Z", "prompt_tokens": 100, "completion_tokens": 7}
UNTIMED = {"prompt_tokens": 100, "completion_tokens": 7}
OPTIONS = r"(?:--[a-z-]+ (?:'[^']*'|[^ ,]*[^ ,.]) ?)+"


def follow(advice, path):
    """The rows, and the notes that are left, after a read with the first options that the advice gives."""
    options = shlex.split(re.search(rf"(?:Give|names:) ({OPTIONS})", advice)[1])
    out = path.with_name("out.parquet")
    done = CliRunner().invoke(main, ["convert", str(path), "-o", str(out), *options], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    trace = traceio.read(out)
    return trace.requests.with_columns(ns=pl.col("arrival").to_physical()).collect(), trace.quality.notes


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("row", "right"),
    [
        (UNTIMED | {"Start Time": "1970-01-01T00:00:02Z"}, {"ns": 2 * 10**9}),
        (UNTIMED | {"ts": 1772442000123}, {"ns": 1772442000123 * 10**6}),
        (UNTIMED | {"sent_ms": 15}, {"ns": 15 * 10**6}),
        (UNTIMED | {"created_at": "2026-03-02", "started": "1970-01-01 00:00:03"}, {"ns": 3 * 10**9}),
        (UNTIMED | {"request_created_at": "1970-01-01T00:00:04Z"}, {"ns": 4 * 10**9}),
        (ROW | {"start_time": "1970-01-01T00:00:05Z"}, {"ns": 5 * 10**9}),
        (ROW | {"queue_duration_ms": 9, "upstream_latency_ms": 250}, {"latency_s": 0.25}),
        (ROW | {"http_status": 503}, {"ok": False}),
        (ROW | {"error_message": "busy"}, {"ok": False}),
        (ROW | {"request_canceled": 1}, {"ok": False}),
        (ROW | {"is_success": False}, {"ok": False}),
        (ROW | {"state": "failed"}, {"ok": False}),
        (ROW | {"has_error": True}, {"ok": False}),
        (ROW | {"error": {"message": "busy", "code": "rate"}}, {"ok": False}),
        (ROW | {"status": 200, "error": "the stream broke"}, {"ok": False}),
        (ROW | {"status": "completed", "status_code": 503}, {"ok": False}),
        (ROW | {"processing_time_ms": 250}, {"latency_s": 0.25}),
        (ROW | {"first_token_latency_ms": 250}, {"ttft_s": 0.25}),
        (ROW | {"first_token_at": "2026-03-02T09:00:01Z"}, {"ttft_s": 1}),
        (ROW | {"cacheReadInputTokens": 64}, {"cached_tokens": 64, "input_tokens": 164}),
        (ROW | {"elapsedMs": 250}, {"latency_s": 0.25}),
        (ROW | {"latency": 1.5}, {"latency_s": 1.5}),
        (ROW | {"ended": "2026-03-02T09:00:04Z"}, {"latency_s": 4}),
        (ROW | {"timing": {"TTFT": 0.5}}, {"ttft_s": 0.5}),
        (ROW | {"num_cached": 64}, {"cached_tokens": 64, "input_tokens": 100}),
        (ROW | {"cache_read": 640, "cache_write_tokens": 9}, {"cached_tokens": 640, "input_tokens": 749}),
        (ROW | {"prefix_hashes": [4, 5]}, {"block_ids": [4, 5]}),
        ({"timestamp": 2, "input_length": 5, "output_length": 1}, {"ns": 2 * 10**9}),
    ],
)
def test_a_telling_column_is_named_and_the_advice_reads_it(row, right, form, tmp_path, capsys):
    path = write(tmp_path / f"log.{form}", [row])
    if form == "parquet":
        pl.DataFrame([row]).write_parquet(path)
    elif form == "csv":
        pl.DataFrame([{k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()}]).write_csv(
            path
        )
    for _ in ("fresh", "from the cache"):
        (advice,) = traceio.read(path).quality.notes
        assert advice in capsys.readouterr().err
    rows, notes = follow(advice, path)
    assert (rows.select(list(right)).row(0, named=True), notes) == (right, [])


def test_a_refusal_spells_out_the_mapping(tmp_path):
    path = write(tmp_path / "log", [{"when": 1772442000, "tokens_in": 9, "tokens_out": 2, "code": 500}])
    rows, notes = follow(refusal(path), path)
    assert rows.select("ns", "input_tokens", "output_tokens", "ok").row(0) == (
        1772442000 * 10**9,
        9,
        2,
        False,
    )
    assert notes == []


def test_a_refusal_finds_the_prompt_too(tmp_path):
    path = write(tmp_path / "log", [{"timestamp": 1772442000 * 10**6, "input": "Say it", "output": "It"}])
    rows, _ = follow(refusal(path), path)
    assert (rows["ns"][0], json.loads(rows["body"][0])["prompt"]) == (1772442000 * 10**9, "Say it")


@pytest.mark.parametrize(
    "command",
    [
        "check", "summary --json", "tokens", "arrivals", "reuse", "convert -o {}/out.parquet",
        "export mooncake -o {}/out.jsonl", "publish -o {}/out --name a --license mit",
        "simulate --profile h100-qwen3-8b --only-model none", "replay --only-model none",
    ],
)  # fmt: skip
def test_every_command_warns(command, tmp_path):
    log = write(tmp_path / "log", [mooncake(n, http_status=503) for n in range(3)])
    done = CliRunner().invoke(_Verbs("datasys-trace"), [*command.format(tmp_path).split(), str(log)])
    assert "Give --column ok=http_status." in done.stderr


def test_a_key_that_first_appears_late_is_seen(tmp_path):
    trace = traceio.read(write(tmp_path / "log", [*[ROW] * 20_000, ROW | {"error": "busy"}]))
    assert trace.quality.columns["unread"] == ["error"] and "error=error" in trace.quality.notes[0]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        (swiss(0), {}),
        (mooncake(0), {}),
        (ROW | {"latency_s": 1, "duration": 1, "status": 503, "error": "x"}, {}),
        (ROW | {"status": 200, "error": "x", "finish_reason": "abort"}, {"columns": {"error": ""}}),
        (ROW | {"status": "ok", "response_code": 0, "error": {}, "path": "/embedded/chat"}, {}),
        (ROW | {"block": "A", "code": "print()", "duration": "long", "error": None}, {}),
        (ROW | {"latency": 1}, {"columns": {"latency_s": ""}}),
        (ROW | {"latency": 1}, {"keep_columns": ["latency"]}),
    ],
)
def test_nothing_is_said_where_nothing_is_lacking_or_the_user_has_decided(row, options, tmp_path):
    assert traceio.read(write(tmp_path / "log", [row]), **options).quality.notes == []


def test_check_lists_the_column_behind_each_role_and_the_rest(tmp_path):
    row = {"Timestamp": "2026-03-02", "use": {"New": 1, "old": 2, "cost": 3}, "status_code": 503, "team": "a"}
    command = ["check", str(write(tmp_path / "log", [row])), "--column", "input_tokens=use.new + use.old"]
    assert json.loads(CliRunner().invoke(main, [*command, "--json"]).stdout)["columns"] == {
        "used": {"arrival": "Timestamp", "ok": "status_code", "input_tokens": "use.New+use.old"},
        "unread": ["use.cost", "team"],
    }
    assert "Columns not read\nuse.cost, team\n" in CliRunner().invoke(main, command).stdout


def test_doubtful_counts_are_told(tmp_path):
    path = write(tmp_path / "log", [ROW | {"cached_tokens": 500}, {"timestamp": "2026-03-02"}])
    first, second = traceio.read(path, columns={"input_tokens": "prompt_tokens"}).quality.notes
    assert "1 request had more cached" in first and "1 row with no failure and no token count" in second


def test_a_sum_names_its_missing_term_and_takes_only_numbers(tmp_path):
    path = write(tmp_path / "log", [ROW])
    assert "no column 'cach'" in refusal(path, columns={"input_tokens": "prompt_tokens+cach"})
    assert "only counts and durations" in refusal(path, columns={"model": "prompt_tokens+timestamp"})


def test_kept_columns_last_through_converting_and_joining(tmp_path):
    log = write(tmp_path / "log", [ROW | {"team": "a", "meta": {"zone": 3}}, ROW])
    out = tmp_path / "kept.parquet"
    traceio.convert(traceio.read(log, keep_columns=["team", "meta.zone"]).select(status="ok"), out)
    assert table(out, keep_columns="team").select("team", "meta.zone").rows() == [("a", "3"), (None, None)]
    joined = traceio.read([out, log])
    assert joined.kept == ("team", "meta.zone")
    assert joined.requests.collect()["team"].to_list() == ["a", None, None, None]
    assert "no column 'taem' to keep" in refusal(log, keep_columns=["taem"])
    assert "has one of that name" in refusal(log, keep_columns=["model"])
    assert "already converted" in refusal(out, keep_columns=["other"])


@pytest.mark.parametrize("header", ["input_tokens,output_tokens", "num_prefill_tokens,num_decode_tokens"])
def test_lengths_with_no_times_are_a_trace(header, tmp_path):
    trace = traceio.read(write(tmp_path / "log.csv", f"{header}\n9,1\n5,2\n"))
    assert not trace.timed and trace.requests.collect()["input_tokens"].to_list() == [9, 5]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        (ROW | {"messages": {}}, {}),
        (ROW | {"prompt": 12}, {}),
        (ROW | {"prompt": "hello"}, {"columns": {"prompt": ""}}),
        (UNTIMED | {"created_at": "2026-03-02", "model_parameters": {}}, {}),
    ],
)
def test_one_familiar_key_does_not_make_a_format(row, options, tmp_path):
    trace = traceio.read(write(tmp_path / "log", [row]), **options)
    assert trace.format == "table"
    assert trace.requests.select("input_tokens", "body").collect().rows() == [(100, None)]


@pytest.mark.parametrize("error", ["busy", {"code": "rate"}])
@pytest.mark.parametrize("status", [{}, {"status": 200}])
def test_an_error_column_that_starts_empty_is_watched_to_the_end(status, error, tmp_path):
    path = write(
        tmp_path / "log", [*[ROW | status | {"error": None}] * 20_000, ROW | status | {"error": error}]
    )
    (advice,) = traceio.read(path).quality.notes
    rows, notes = follow(advice, path)
    assert advice.startswith("1 request that error") and (rows["ok"].sum(), notes) == (20_000, [])


@pytest.mark.parametrize(
    ("more", "told"),
    [
        ({"http_status": "503 Service Unavailable"}, "http_status looks like a status"),
        ({"latency": "1.2s"}, "plain numbers"),
        ({"finish_reason": "abort"}, "1 request that finish_reason marks as failed"),
        ({"endpoint": "/v1/embeddings"}, "1 request that endpoint marks as embedding"),
        ({"ttft_s": 200, "latency_s": 2}, "--column ttft_ms="),
    ],
)
def test_what_no_plain_mapping_mends_is_told_too(more, told, tmp_path):
    (note,) = traceio.read(write(tmp_path / "log", [ROW | more])).quality.notes
    assert told in note


def test_a_refusals_advice_does_not_hide_that_the_input_leaves_out_the_cache(tmp_path):
    usage = {"input_tokens": 100, "output_tokens": 2, "cache_read_input_tokens": 64}
    path = write(tmp_path / "log", [{"timestamp": "2026-03-02", "reply": usage}])
    _, (note,) = follow(refusal(path), path)
    assert "input_tokens=reply.input_tokens+reply.cache_read_input_tokens" in note


def test_a_column_that_is_only_watched_may_stand_twice(tmp_path):
    assert (
        len(table(write(tmp_path / "log.csv", "prompt_tokens,completion_tokens,type,type\n9,2,a,b\n"))) == 1
    )
