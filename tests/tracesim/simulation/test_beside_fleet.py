"""A real fleet beside the simulator and the calibration."""

import json

import pytest

import replay
import tracesim
from tests.replay.replaying import NO_TOKENIZER, blocks, trace_of
from traceio.common.errors import TraceError

PROFILE = "h100-qwen3-8b"


def test_a_fleet_is_simulated_as_it_was_replayed(loopback, tmp_path, monkeypatch):
    monkeypatch.setattr("replay.writing.write_report", lambda run: None)
    urls = [loopback(cached="prefix", num_blocks=size).url for size in (5000, 9000)]
    trace = trace_of(*(blocks(40, [n % 3, 7, 10 + n], session=f"s{n % 3}") for n in range(9)))
    options = {"url": urls, "concurrency": 1, "tokenizer": NO_TOKENIZER, "profile": PROFILE}
    with pytest.raises(TraceError, match="Drop --profile or --map-model"):
        replay.run(trace, out=tmp_path / "run", model_map={"a": "b"}, **options)
    run = replay.run(trace, out=tmp_path / "run", **options)
    simulated = replay.load(run.path / "simulated")
    assert simulated.requests["replica"].to_list() == run.requests["replica"].to_list()
    assert simulated.requests["predicted_cached"].to_list() == run.requests["real_cached"].to_list()
    real, ours = (one.summary["replicas"] for one in (run, simulated))
    assert [one["real_hit_rate"] for one in real] == [one["predicted_hit_rate"] for one in ours]
    assert all(one["real_hit_rate"] is None and one["ttft_p50_ms"] > 0 for one in ours)
    assert "The replicas have 5,000 to 9,000 blocks" in " ".join(run.summary["notes"])

    alone = tracesim.simulate(trace, profile=PROFILE, out=tmp_path / "alone", concurrency=1)
    assert "with replicas 1, and the real run had 2" in " ".join(replay.compare_runs(run, alone).notes)
    with pytest.raises(TraceError, match="it ran on 2 replicas, and a profile is of one"):
        tracesim.calibrate(run)


@pytest.mark.parametrize("router", ["cache-aware", "kv-aware"])
def test_text_among_rows_with_long_blocks_is_routed_alike(loopback, tmp_path, monkeypatch, router):
    monkeypatch.setattr("replay.writing.write_report", lambda run: None)

    def text(at, family, tail):
        return {"at": at, "body": json.dumps({"prompt": [1000 + family] * 48 + [2000 + tail] * 16})}

    # The first two overlap, and so part. No text fills one of the trace's blocks.
    rows = text(0, 1, 0), text(0, 2, 1), text(0.7, 2, 2), text(1.0, 2, 3), blocks(512, [1], at=1.3)
    urls = [loopback(cached="prefix", script={0: {"ttft_s": 0.1}}).url for _ in range(2)]
    options = {"url": urls, "router": router, "tokenizer": NO_TOKENIZER, "profile": PROFILE}
    run = replay.run(trace_of(*rows, block_size=512), out=tmp_path / "run", **options)
    for one in (run, replay.load(run.path / "simulated")):
        assert one.requests["replica"].to_list() == [0, 1, 1, 1, 0]
