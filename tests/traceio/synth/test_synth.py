"""The generator, held to the published shape by plain Python that shares no code with it."""

import json
from collections import Counter
from datetime import UTC, datetime
from itertools import pairwise

import numpy as np
import pytest

from traceio.cli.commandline import run_command
from traceio.cli.commands import main
from traceio.swissai.locate import Provenance
from traceio.swissai.rows import origin
from traceio.synth.files import BUCKETS, SAMPLE_ROWS, synth


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def instant(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def reuse(rows):
    """The shares of ids that are prefix hits, and that an earlier row held anywhere."""
    nodes, seen, prefix_hits, bucket_hits, total = {}, set(), 0, 0, 0
    for row in rows:
        node = None
        for bucket in row["bucket_ids"]:
            prefix_hits += (node, bucket) in nodes
            bucket_hits += bucket in seen
            node = nodes.setdefault((node, bucket), len(nodes))
        seen.update(row["bucket_ids"])
        total += len(row["bucket_ids"])
    return prefix_hits / total, bucket_hits / total


@pytest.mark.parametrize("config", SAMPLE_ROWS)
def test_the_samples_are_what_the_generator_writes(config, samples, tmp_path):
    assert synth(tmp_path / "a", config).read_bytes() == (samples / f"{config}.jsonl").read_bytes()
    assert synth(tmp_path / "b", config, seed=1).read_bytes() != (tmp_path / "a").read_bytes()


def test_the_samples_are_small(samples):
    assert sum(path.stat().st_size for path in samples.iterdir()) < 2_000_000


@pytest.mark.parametrize("config", SAMPLE_ROWS)
@pytest.mark.parametrize("rows", [1, 2, 5, 49, 50, 57])
def test_tiny_files_have_the_rows_asked_for(config, rows, tmp_path):
    assert len(rows_of(synth(tmp_path / "t", config, rows))) == rows


def test_a_file_of_several_exports(tmp_path):
    rows = rows_of(synth(tmp_path / "t", "trace", 40_001))
    assert len(rows) == 40_001
    assert max(Counter(row["id"] for row in rows).values()) == 2
    assert np.mean([row["status"] == "ERROR" for row in rows]) == pytest.approx(0.15, abs=0.01)
    top = [model for model, _ in Counter(row["model"] for row in rows).most_common(2)]
    assert top == ["meta-llama/Llama-3.3-70B-Instruct", "Qwen/Qwen3-32B"]
    minutes = Counter(int(instant(row["created_at"]) // 60) for row in rows)
    assert max(minutes.values()) > 20 * np.mean(list(minutes.values()))


def test_the_trace_sample_holds_every_quirk(samples):
    rows = rows_of(samples / "trace.jsonl")
    arrivals = [instant(row["created_at"]) for row in rows]
    assert np.mean([b < a for a, b in pairwise(arrivals)]) == pytest.approx(0.5, abs=0.05)
    assert all(row["created_at"].endswith("Z") for row in rows)
    assert {len(row["finished_at"]) for row in rows} == {len("\\N"), 23, 24}
    assert {len(row["id"]) for row in rows} == {75, 99}
    assert "\\N" in {row["model"] for row in rows}
    counts = {(row["status"], row["reported_token_input"]) for row in rows}
    assert {("ERROR", -1), ("ERROR", 0), ("DEFAULT", -1)} <= counts
    ended = [row for row in rows if row["finished_at"] != "\\N"]
    assert min(instant(row["finished_at"]) - instant(row["created_at"]) for row in ended) == 0

    values = {(key, json.dumps(value)) for row in rows for key, value in row["model_parameters"].items()}
    assert values >= {
        *(("temperature", '"null"'), ("temperature", '"0.7"'), ("top_p", '"null"'), ("n", "2")),
        *(("max_tokens", '"inf"'), ("max_tokens", "null"), ("max_tokens", "256")),
        *(("frequency_penalty", "[0.5]"), ("presence_penalty", "true"), ("seed", str(2**63 + 5))),
    }
    assert any("temperature" not in row["model_parameters"] for row in rows)


def test_the_buckets_sample_holds_every_quirk(samples):
    rows = rows_of(samples / f"{BUCKETS}.jsonl")
    assert {(row["status"], row["model"]) for row in rows} == {("DEFAULT", "Qwen/Qwen3-32B")}
    assert all(len(row["bucket_ids"]) == -(-row["token_count"] // 16) for row in rows)
    assert all(row["reported_token_input"] in (-1, row["token_count"] + 3) for row in rows)
    assert min(row["reported_token_input"] for row in rows) == -1
    assert min(row["token_count"] for row in rows) < 16

    first = {}
    copies = [(first[row["id"]], row) for row in rows if first.setdefault(row["id"], row) is not row]
    assert len(copies) / len(rows) == pytest.approx(0.108, abs=0.005)
    for one, other in copies:
        assert one["created_at"] != other["created_at"]
        assert instant(one["created_at"]) == instant(other["created_at"])
        assert one["bucket_ids"] == other["bucket_ids"]


def test_an_id_names_one_number_of_tokens(samples):
    tokens = {}
    for row in rows_of(samples / f"{BUCKETS}.jsonl"):
        for position, bucket in enumerate(row["bucket_ids"]):
            size = min(16, row["token_count"] - 16 * position)
            assert tokens.setdefault(bucket, size) == size


@pytest.mark.parametrize(("rows", "seed"), [(200, 0), (200, 1), (1000, 2), (1000, 3), (10_000, 4)])
def test_reuse_is_as_published_at_any_size_and_ids_are_not_chained(rows, seed, tmp_path):
    prefix, anywhere = reuse(rows_of(synth(tmp_path / "b", BUCKETS, rows, seed=seed)))
    assert prefix == pytest.approx(0.76, abs=0.03)
    assert anywhere > prefix


@pytest.mark.parametrize("span_s", [0.001, 60, 86_400])
def test_the_span_is_filled_and_kept(span_s, tmp_path):
    rows = rows_of(synth(tmp_path / "t", "trace", 2000, span_s=span_s))
    duration = np.ptp([instant(row["created_at"]) for row in rows])
    assert 0.9 * span_s - 0.001 <= duration <= span_s + 1e-6


def test_a_renamed_file_is_still_known_as_synthetic(samples, tmp_path):
    line = (samples / "trace.jsonl").read_text().splitlines()[7]
    (tmp_path / "production.jsonl").write_text(line)
    (tmp_path / "synthetic.jsonl").write_text(line.replace("synthetic", "something"))
    assert origin(rows_of(tmp_path / "production.jsonl")) is Provenance.SYNTHETIC
    assert origin(rows_of(tmp_path / "synthetic.jsonl")) is not Provenance.SYNTHETIC


@pytest.mark.parametrize("bad", ["--rows=0", "--seed=-1", "--span=0", "--span=nan", "--config=azure"])
def test_bad_settings_write_nothing(bad, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        run_command(main, ["synth", str(tmp_path), bad])
    assert not list(tmp_path.iterdir())
