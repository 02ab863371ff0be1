"""Both exports and `synth`, through their commands."""

import json
import shutil
import uuid

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import analysis
import traceio
from tests.traceio.processes import python
from traceio.cli.commandline import run_command
from traceio.cli.commands import main
from traceio.common import cache
from traceio.export import hub
from traceio.values.chain import Chain

BUCKETS = "qwen3-32b-buckets"


@pytest.fixture
def command(load, capsys):
    def command(*arguments, status=0):
        with pytest.raises(SystemExit) as end:
            run_command(main, list(map(str, arguments)))
        told = capsys.readouterr().err
        assert end.value.code == status, told
        return told

    return command


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def chained(requests):
    nodes, answer = {}, []
    for ids in requests:
        answer.append([nodes.setdefault(tuple(ids[: end + 1]), len(nodes)) for end in range(len(ids))])
    return answer


ID_LISTS = st.lists(st.sampled_from([0, 1, 2, -1, 2**63 - 1]), max_size=6)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.tuples(st.integers(0, 2), ID_LISTS), max_size=5)))
def test_chained_ids_name_whole_prefixes_across_batches(batches):
    chain, found = Chain(), []
    for batch in batches:
        scopes = np.array([scope for scope, _ in batch], np.int64)
        lengths = np.array([len(ids) for _, ids in batch], np.int64)
        flat = np.array([i for _, ids in batch for i in ids], np.int64)
        found += list(chain.renumber(flat, lengths, lengths, scopes))
    scoped = ([(scope, i) for i in ids] for batch in batches for scope, ids in batch)
    assert found == [i for ids in chained(scoped) for i in ids]


def test_mooncake_shares_nothing_between_models_or_files(command, tmp_path):
    row = {"timestamp": 0, "input_length": 1024, "output_length": 5, "hash_ids": [1, 2]}
    (tmp_path / "1.jsonl").write_text("\n".join(json.dumps(row | {"model": model}) for model in "aba"))
    (tmp_path / "2.jsonl").write_text(json.dumps(row | {"model": "a"}))
    command("export", "mooncake", "[12].jsonl", "-o", "m.jsonl")
    assert [row["hash_ids"] for row in rows_of(tmp_path / "m.jsonl")] == [[0, 1], [2, 3], [0, 1], [4, 5]]


def test_mooncake_keeps_times_lengths_and_shared_prefixes(command, samples, tmp_path):
    told = command("export", "mooncake", samples / f"{BUCKETS}.jsonl", "-o", "m.jsonl")
    source = traceio.read(samples / f"{BUCKETS}.jsonl").requests.collect()
    usable = source.drop_nulls("output_tokens")
    assert f"Left out {len(source) - len(usable)} with no output length" in told

    rows = rows_of(tmp_path / "m.jsonl")
    assert [row["hash_ids"] for row in rows] == chained(usable["block_ids"].to_list())
    assert [row["input_length"] for row in rows] == usable["token_count"].to_list()
    assert [row["output_length"] for row in rows] == usable["output_tokens"].to_list()
    since_first = usable["arrival"] - usable["arrival"][0]
    assert [row["timestamp"] for row in rows] == since_first.dt.total_milliseconds().to_list()
    back = traceio.read("m.jsonl")
    assert (back.format, back.block_size, back.synthetic, back.num_requests) == (
        "mooncake",
        16,
        True,
        len(rows),
    )


def test_rows_without_ids_share_nothing(command, samples, tmp_path):
    told = command("export", "mooncake", samples / "trace.jsonl", "-o", "m.jsonl", "--sample", "200")
    assert "share nothing" in told and " failed" in told
    rows = rows_of(tmp_path / "m.jsonl")
    assert 100 < len(rows) <= 200
    assert all(len(row["hash_ids"]) == -(-row["input_length"] // 512) for row in rows)
    ids = [i for row in rows for i in row["hash_ids"]]
    assert len(set(ids)) == len(ids)


def test_the_real_mooncake_trace_keeps_its_hits(command, real_traces, tmp_path):
    command("export", "mooncake", real_traces / "mooncake/conversation_trace.jsonl", "-o", "m.jsonl")
    ids = [i for row in rows_of(tmp_path / "m.jsonl") for i in row["hash_ids"]]
    assert (len(ids), len(ids) - len(set(ids))) == (288_500, 105_710)


def test_mooncake_refusals_lose_nothing(command, write, tmp_path):
    path = write("t.jsonl", {"status": "ERROR", "reported_token_input": -1, "reported_token_output": -1})
    before = path.read_text()
    assert "1 failed" in command("export", "mooncake", path, "-o", "m.jsonl", status=2)
    assert "a source of this command" in command("export", "mooncake", path, "-o", path.name, status=2)
    assert path.read_text() == before
    assert not (tmp_path / "m.jsonl").exists()


def test_stock_load_dataset_opens_the_hub_folder(command, load, samples, tmp_path):
    shutil.copytree(samples, "data")
    command("export", "hub", "-o", "hub")
    assert (tmp_path / "hub/README.md").read_text().count("is synthetic") == 2
    code = """
import json, sys, datasets
sys.modules.update(traceio=None, datasys_trace=None)
loaded = [datasets.load_dataset("hub", name, split="train") for name in (None, "qwen3-32b-buckets")]
print(json.dumps([[one.features.to_dict(), one.to_list()] for one in loaded]))
"""
    stock = json.loads(python("-c", code, cwd=tmp_path, DATASYS_TRACE_HOOK=0).stdout)
    assert stock == [[load(name).features.to_dict(), load(name).to_list()] for name in ("trace", BUCKETS)]


def test_hub_takes_the_same_selection_as_every_command(command, samples, monkeypatch, tmp_path):
    monkeypatch.setattr(hub, "_SHARD_BYTES", 1)
    lines = (samples / "trace.jsonl").read_text().splitlines()
    (tmp_path / "a.jsonl").write_text("\n\n".join(lines[:900]))
    (tmp_path / "b.jsonl").write_text("\n".join(lines[900:]))
    sources = ("a.jsonl", "b.jsonl", samples / f"{BUCKETS}.jsonl")
    assert f"no row of {BUCKETS}" in command(
        "export", "hub", *sources, "-o", "hub", "--only-status", "failed"
    )
    assert len(list((tmp_path / "hub/trace").iterdir())) == 2
    failed = traceio.read(samples / "trace.jsonl").select(status="failed").requests.collect()
    assert (
        list(datasets.load_dataset("hub", split="train")["id"]) == failed.sort("source_row")["id"].to_list()
    )


def test_hub_refusals_lose_and_leave_nothing(command, write, tmp_path):
    path = write("mine/t.jsonl", *[{}] * 30)
    assert "not an empty folder" in command("export", "hub", path, "-o", "mine", status=2)
    path.write_text(path.read_text() + '{"id": "cut')
    assert "line 31" in command("export", "hub", path, "-o", "hub", status=2)
    assert not (tmp_path / "hub").exists()


def test_synth_replaces_only_synthetic_files(command, write, tmp_path):
    command("synth", "out")
    command("synth", "out", "--config", "trace", "--rows", 300, "--span", "5m")
    arrivals = traceio.read("out/trace.jsonl", keep_duplicates=True).requests.collect()["arrival"]
    assert len(arrivals) == 300
    assert 250 < (arrivals[-1] - arrivals[0]).total_seconds() <= 300
    real = write(f"out/{BUCKETS}.jsonl", {})
    assert "is not synthetic" in command("synth", "out", status=2)
    assert (len(rows_of(real)), len(rows_of(tmp_path / "out/trace.jsonl"))) == (1, 300)
    real.rename(f"{real}.gz")
    assert "gz exists and is not synthetic" in command("synth", "out", status=2)
    assert "duration" in command("synth", "other", "--span", "soon", status=2)


def test_a_folder_exported_again_gives_its_new_rows(command, samples):
    for selection in ({}, {"status": "failed"}):
        options = [word for status in selection.values() for word in ("--only-status", status)]
        command("export", "hub", samples / "trace.jsonl", "-o", "hub", *options)
        wanted = traceio.read(samples / "trace.jsonl", keep_duplicates=not selection).select(**selection)
        assert len(datasets.load_dataset("hub", split="train")) == wanted.num_requests
        shutil.rmtree("hub")


@pytest.mark.parametrize(("files", "shared"), [(1, False), (2, False), (2, True)])
def test_an_export_in_shards_has_the_reuse_of_its_sources(
    command, samples, monkeypatch, tmp_path, files, shared
):
    for size in ("export.hub._SHARD_BYTES", "parse.textfile.CHUNK_BYTES", "parse.batch.BATCH_BYTES"):
        monkeypatch.setattr(f"traceio.{size}", 100_000)
    lines = (samples / f"{BUCKETS}.jsonl").read_text().splitlines()
    names = [f"{number}.jsonl" for number in range(files)]
    for number, name in enumerate(names):
        (tmp_path / name).write_text("\n".join(lines[number::files]))
    command("export", "hub", *names, "-o", "hub", *["--shared-ids"] * shared)
    assert len(list((tmp_path / "hub" / BUCKETS).iterdir())) >= 3

    def totals(source, **options):
        return analysis.reuse(traceio.read(source, **options), table="totals").rows()

    wanted = totals(names, shared_ids=shared)
    assert totals("hub") == totals(datasets.load_dataset("hub", split="train")) == wanted
    assert (wanted == totals(names, shared_ids=True)) == (files == 1 or shared)


# Made up, in the two shapes that published ids have.
PUBLISHED_IDS = [f"{'0' * 16}:{'a' * 32}:{'x' * 25}", f"{uuid.UUID(int=1)}:{uuid.UUID(int=2)}:{'x' * 25}"]


@pytest.mark.parametrize("name", ["trace.jsonl", "mine.jsonl"])
def test_the_card_of_an_own_log_has_no_ones_credit_or_licence(command, write, tmp_path, name):
    told = command("export", "hub", write(name, {"prompt_tokens": 5}), "-o", "hub")
    assert "no author or licence" in told and f"keys of {name}: prompt_tokens." in told
    card = (tmp_path / "hub/README.md").read_text().lower()
    assert not [word for word in ("swiss", "opentela", "licen", "publisher") if word in card]
    assert len(datasets.load_dataset("hub", split="train")) == 1


@pytest.mark.parametrize("published", PUBLISHED_IDS)
def test_published_rows_keep_their_credit_under_any_name(command, write, tmp_path, published):
    command("export", "hub", write("part.jsonl", {"id": published}), "-o", "alone")
    card = (tmp_path / "alone/README.md").read_text()
    assert "license: other" in card and "OpenTela" in card
    command("export", "hub", "part.jsonl", write("mine.jsonl", {"bucket_ids": [1]}), "-o", "mixed")
    card = (tmp_path / "mixed/README.md").read_text()
    assert "license:" not in card and "Rows of `trace` come from" in card and "OpenTela" in card


def test_hub_clears_a_killed_exports_files_and_keeps_off_a_running_ones(command, write, tmp_path):
    code = """
import os
from traceio.cli.commands import main
from traceio.export import hub
hub.card = lambda configs: os.kill(os.getpid(), 9)
main(["export", "hub", "t.jsonl", "-o", "hub"])
"""
    write("t.jsonl", {})
    python("-c", code, cwd=tmp_path, check=False)
    assert list((tmp_path / "hub").rglob("*.parquet"))
    command("export", "hub", "t.jsonl", "-o", "hub")
    assert sorted(path.name for path in (tmp_path / "hub").iterdir()) == ["README.md", "trace"]
    with cache.scratch(tmp_path / "busy") as running:
        assert "not an empty folder" in command("export", "hub", "t.jsonl", "-o", "busy", status=2)
        assert running.exists()


def test_convert_says_when_it_keeps_prompts(command, write, samples):
    log = write("log.jsonl", {"prompt": "A secret"}, {"id": "b", "prompt": "Another"})
    assert "a.parquet keeps the prompts of 2 requests" in command("convert", log, "-o", "a.parquet")
    assert "prompts" not in command("convert", samples / "trace.jsonl", "-o", "b.parquet")
