"""`publish` keeps every figure and lets no string of the source out."""

import json
import random
import re

import datasets
import polars as pl
import pytest
from huggingface_hub import DatasetCard
from polars.testing import assert_frame_equal

import analysis
import traceio
from tests.replay.text_support import small_tokenizer
from traceio import links
from traceio.cli.commandline import run_command
from traceio.cli.commands import main
from traceio.export import anonymous, hub
from traceio.export.mooncake import export_mooncake

KEY = "sk-live-Zx81Qp0aLm27Vb93Kd"
CARD = {"name": "A trace", "license": "mit"}
UNCHANGED = "ok input_tokens output_tokens cached_tokens latency_s ttft_s max_tokens temperature"


def log(path, *rows):
    usual = {"model": "open-model", "input_tokens": 40, "output_tokens": 5}
    lines = ({"arrival_s": 1_750_000_000.25 + 7 * at} | usual | row for at, row in enumerate(rows))
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def random_logs(folder, rng):
    """Files whose short ids and block ids collide, with tied times, several scopes and rows of no list."""
    pool = [rng.randrange(-(2**63), 2**63) for _ in range(4)]
    for file in range(rng.randint(1, 3)):
        rows = []
        for at in range(rng.randint(5, 40)):
            ids = rng.choices(pool, k=rng.randint(0 if at else 2, 5))
            rows.append(
                {
                    "id": f"request-{at}",
                    "arrival_s": 1_750_000_000 + rng.randrange(400) / 4,
                    "model": rng.choice(["open-model", "open-model", "open", KEY, None]),
                    "ok": rng.random() < 0.9,
                    "input_tokens": max(16 * len(ids) - rng.randrange(16), 0),
                    "output_tokens": rng.randint(1, 99),
                    "block_ids": None if at and rng.random() < 0.1 else ids,
                    "block_size": 16,
                    "id_scope": rng.randrange(2),
                    "session": rng.choice(["chat-red", "chat-blue", "chat-green", None]),
                    "user": rng.choice(["alice", "carol", None]),
                    "after": rng.choice([None, [f"request-{n}" for n in rng.sample(range(at), min(at, 2))]]),
                    "think_s": rng.random() * 30,
                    "latency_s": 1 + rng.random(),
                    "ttft_s": rng.random(),
                    "cached_tokens": 0,
                    "max_tokens": rng.choice([None, 100]),
                    "seed": 987_654_321,
                }
            )
        yield log(folder / f"log{file}.jsonl", *rows)


def by_first_use(labels):
    numbers = {}
    return [None if label is None else numbers.setdefault(label, len(numbers)) for label in labels]


def waits(trace):
    place = {row: at for at, row in enumerate(trace.requests.collect()["source_row"])}
    return sorted((place[row], place[target]) for row, target in links.waits(trace.requests).rows())


def test_files_that_count_sessions_from_one_stay_apart_with_no_block_ids(tmp_path):
    rows = [{"session": label} for label in ("1", None, "1", "one-session-in-both-files")]
    source = traceio.read([log(tmp_path / f"{name}.jsonl", *rows) for name in "ab"])
    public = traceio.read(traceio.publish(source, tmp_path / "out", **CARD))
    assert by_first_use(public.requests.collect()["session"]) == [0, 1, None, None, 0, 1, 2, 2]


@pytest.mark.parametrize(
    "prompt", [{}, {"block_ids": [1, 2, 3], "block_size": 16}], ids=["lengths", "blocks"]
)
@pytest.mark.parametrize("writer", ["publish", "mooncake", "bucketize", "reshape"])
def test_every_writer_keeps_the_sessions_of_several_files(writer, prompt, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "_SHARD_BYTES", 1)
    monkeypatch.setattr("traceio.trace._BATCH_ROWS", 3)
    prompt = {"prompt_token_ids": list(range(40))} if writer == "bucketize" else prompt
    rows = [{"session": label} | prompt for label in ("1", None, "1", "one-session-in-both-files", "2")]
    source = traceio.read([log(tmp_path / "a.jsonl", *rows), log(tmp_path / "b.jsonl", *rows[:4])])
    out = tmp_path / {"publish": "out", "mooncake": "out.jsonl"}.get(writer, "out.parquet")
    {
        "publish": lambda: traceio.publish(source, out, **CARD),
        "mooncake": lambda: export_mooncake(source, out),
        "bucketize": lambda: traceio.bucketize(source, out),
        "reshape": lambda: traceio.reshape(source, out, speed=2),
    }[writer]()
    for trace in (source, traceio.read(out)):
        assert links.session_numbers(trace.requests).tolist() == [0, 1, 2, 3, 0, 1, 4, 4, 5]


@pytest.mark.parametrize("seed", range(8))
def test_figures_links_sessions_and_scopes_equal_the_sources(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "_SHARD_BYTES", 1)
    monkeypatch.setattr("traceio.trace._BATCH_ROWS", 16)
    rng = random.Random(seed)
    source = traceio.read(list(random_logs(tmp_path, rng)), shared_ids=seed % 4 == 3)
    source = source.select(status="ok") if seed % 3 == 1 else source
    times = {"shift_times": seed % 2 == 1, "round_times_s": 10 if seed % 3 == 2 else None}
    public = traceio.read(traceio.publish(source, tmp_path / "out", **CARD, min_model_requests=8, **times))

    before, after = source.requests.collect(), public.requests.collect()
    assert after.select(UNCHANGED.split()).equals(before.select(UNCHANGED.split()))
    for column in ("session", "user", "model"):
        assert by_first_use(after[column]) == by_first_use(before[column])
    assert by_first_use(after.drop_nulls("block_ids")["id_scope"]) == by_first_use(
        before.drop_nulls("block_ids")["id_scope"]
    )
    assert waits(public) == waits(source) != []
    assert after["after"].is_null().equals(before["after"].is_null())
    ours, theirs = analysis.Reuse(public), analysis.Reuse(source)
    labels = ("id", "source_row", "arrival", "model")
    assert ours.totals("request").drop(labels).equals(theirs.totals("request").drop(labels))
    assert ours.curve([1, 3, 9]).equals(theirs.curve([1, 3, 9]))
    assert ours.engine(12).equals(theirs.engine(12))

    ns = before["arrival"].to_physical().to_list()
    step = 10**10 if times["round_times_s"] else 1
    start = ns[0] if times["shift_times"] else 0
    assert after["arrival"].to_physical().to_list() == [(time - start) // step * step for time in ns]
    assert after["think_s"].to_list() == [s // 10 * 10 if step > 1 else s for s in before["think_s"]]
    written = pl.read_parquet(tmp_path / "out/trace")
    ids = written["block_ids"].explode(empty_as_null=False).drop_nulls().to_list()
    assert ids == by_first_use(ids)
    assert not re.search("request-|chat-|alice|carol|sk-live|987654321|log0", written.write_json())


def test_stock_load_dataset_opens_it_with_its_own_card(load, samples, tmp_path):
    source, name = traceio.read(samples / "qwen3-32b-buckets.jsonl"), 'Our "best": <b>[trace]</b> #1'
    out = traceio.publish(source, tmp_path / "out", name=name, license="CC-BY-4.0", shift_times=True)
    card = DatasetCard.load(out / "README.md")
    assert (card.data.pretty_name, card.data.license) == (name, "cc-by-4.0")
    assert "<b>" not in card.text
    assert all(
        words in card.text for words in ("is synthetic", "**Lengths**", "**Times**", "**Shared prefixes")
    )
    again = traceio.read(datasets.load_dataset(str(out), split="train"))
    assert (again.synthetic, again.relative_clock, again.block_size) == (True, True, 16)
    assert analysis.reuse(again).equals(analysis.reuse(source))
    assert_frame_equal(analysis.summary(again), analysis.summary(source), rel_tol=1e-12, abs_tol=0)


def test_two_publications_share_no_block(tmp_path):
    source = traceio.read(log(tmp_path / "a.jsonl", {"block_ids": [5, 6, 7], "block_size": 16}))
    first = traceio.publish(source, tmp_path / "first", **CARD)
    second = traceio.publish(traceio.read(first), tmp_path / "second", **CARD, shift_times=True)
    assert analysis.reuse(traceio.read([first, second]))["bucket_hits"].item() == 0


def test_rare_failing_key_like_and_chosen_models_are_masked(tmp_path):
    names = ["open-model", KEY, "ft:open:acme", "masked-1"] * 20 + ["open-mode"] * 19
    rows = [{"model": name, "ok": True} for name in names] + [{"model": "a password", "ok": False}] * 50
    out = traceio.publish(
        traceio.read(log(tmp_path / "a.jsonl", *rows)), tmp_path / "out", **CARD, mask_models="FT:*"
    )
    public = pl.read_parquet(out / "trace")["model"].unique(maintain_order=True).to_list()
    assert public == ["open-model", "masked-2", "masked-3", "masked-1", "masked-4", "masked-5"]


SECRET = "Überweisung für Müller"


@pytest.mark.parametrize(
    ("row", "name", "found"),
    [
        ({"user": "Alice", "model": "ft:open:alice:7"}, "A trace", "column model holds 'Alice'.* in user"),
        (
            {"session": "123456789012", "model": "arn:123456789012:m"},
            "A trace",
            "'123456789012'.* in session",
        ),
        ({"prompt": SECRET, "model": f"{SECRET}!"}, "A trace", f"column model holds '{SECRET}'.* in body"),
        ({"id": "order-77"}, "Up to ORDER-77", "card holds 'order-77'.* in id.*--name"),
        ({}, "From private.jsonl", "card holds 'private.jsonl'"),
    ],
)
def test_the_last_pass_refuses_a_string_of_the_source(row, name, found, tmp_path):
    source, out = traceio.read(log(tmp_path / "private.jsonl", row)), tmp_path / "out"
    options = {"name": name, "license": "mit", "min_model_requests": 1}
    with pytest.raises(traceio.TraceError, match=found) as refusal:
        traceio.publish(source, out, **options)
    assert not out.exists()
    traceio.publish(source, out, **options, allow=str(refusal.value).split("'")[1])
    if "model" in row:
        traceio.publish(source, tmp_path / "masked", **options, mask_models=row["model"])


@pytest.mark.parametrize("column", ["id", "user", "after", "model", "body"])
def test_the_last_pass_catches_a_column_that_was_not_cleaned(column, tmp_path, monkeypatch):
    row = {"id": "request-2", "user": "alice", "after": ["request-1"], "model": "rare", "prompt": SECRET}
    source, cleaned = traceio.read(log(tmp_path / "a.jsonl", row)), anonymous.tables

    def leaking(*arguments):
        for table in cleaned(*arguments):
            yield pl.DataFrame(table).with_columns(source.requests.collect()[column]).to_arrow()

    monkeypatch.setattr(anonymous, "tables", leaking)
    with pytest.raises(traceio.TraceError, match=f"the column {column} holds"):
        traceio.publish(source, tmp_path / "out", **CARD)
    assert not (tmp_path / "out").exists()


def test_the_cards_own_words_and_row_numbers_are_no_leak(tmp_path):
    rows = [{"user": "default", "session": "trace", "model": "open-2024-instruct", "prompt": "open"}] * 2100
    out = traceio.publish(traceio.read(log(tmp_path / "a.jsonl", *rows)), tmp_path / "out", **CARD)
    assert traceio.read(out).num_requests == 2100


def test_a_log_with_text_publishes_lengths_only_and_says_so(tmp_path, capsys):
    path = log(tmp_path / "a.jsonl", {"messages": [{"role": "user", "content": SECRET}], "seed": 7})
    with pytest.raises(SystemExit) as end:
        run_command(
            main,
            [
                "publish",
                str(path),
                "-o",
                str(tmp_path / "out"),
                "--name=N",
                "--license=mit",
                "--round-times=1m",
            ],
        )
    told = capsys.readouterr().err
    assert end.value.code == 0, told
    assert all(words in told for words in ("left out: seed, body", "lengths only", "--tokenizer"))
    columns = ["id", "arrival", "model", "ok", "input_tokens", "output_tokens", "source_format"]
    assert pl.read_parquet(tmp_path / "out/trace").columns == columns


def test_a_tokenizer_gives_the_reuse_of_the_text_and_the_text_is_still_searched_for(tmp_path):
    prompts = [f"{SECRET} {'the quick brown fox ' * 7}{end}" for end in ("jumps", "sleeps", "jumps")]
    source = traceio.read(
        log(tmp_path / "a.jsonl", *({"prompt": text, "session": "one"} for text in prompts))
    )
    (tmp_path / "tokenizer").mkdir()
    options = {"license": "mit", "tokenizer": small_tokenizer(tmp_path / "tokenizer")}
    out = traceio.publish(source, tmp_path / "out", name="A trace", **options)
    direct = analysis.reuse(traceio.bucketize(source, tmp_path / "b.parquet", tokenizer=options["tokenizer"]))
    assert analysis.reuse(traceio.read(out)).equals(direct) and direct["prefix_hits"].item() > 0
    assert sorted(path.name for path in out.iterdir()) == ["README.md", "trace"]
    with pytest.raises(traceio.TraceError, match="in body"):
        traceio.publish(source, tmp_path / "other", name=prompts[0], **options)


def test_a_trace_with_no_times_stays_one(tmp_path):
    source = traceio.read(pl.DataFrame({"prompt": ["a", "b"], "input_tokens": [3, 4]}))
    public = traceio.read(traceio.publish(source, tmp_path / "out", **CARD))
    assert (public.timed, public.requests.collect()["input_tokens"].to_list()) == (False, [3, 4])


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"name": "two\nlines"}, "one line"),
        ({"license": "all rights: reserved"}, "licence id"),
        ({"round_times_s": 0}, "Cannot round"),
        ({"min_model_requests": -1}, "whole number"),
        ({"out": "."}, "not an empty folder"),
    ],
)
def test_bad_options_are_refused_and_nothing_is_written(options, problem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = traceio.read(log(tmp_path / "a.jsonl", {}), cache=False)
    with pytest.raises(traceio.TraceError, match=problem):
        traceio.publish(source, **{"out": "out"} | CARD | options)
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]


@pytest.mark.parametrize(
    ("rows", "told"),
    [
        ([{"id": "a", "block_size": 64, "requests": [{"t": 0, "in": 9, "out": 1}]}], "no common clock"),
        (
            [
                {"session_id": "a", "input_length": 9, "output_length": 1, key: 5}
                for key in ("timestamp", "delay")
            ],
            "as if replies took no time",
        ),
    ],
)
def test_the_card_says_where_the_times_are_not_those_of_a_service(rows, told, tmp_path):
    (tmp_path / "log").write_text("\n".join(map(json.dumps, rows)))
    out = traceio.publish(traceio.read(tmp_path / "log"), tmp_path / "out", **CARD)
    assert told in (out / "README.md").read_text()
    assert ("no common clock" in "".join(traceio.read(out).quality.notes)) == (told == "no common clock")
