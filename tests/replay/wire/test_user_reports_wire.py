"""Faults that users of other replayers reported: the client as the limit, streams, and cached-token counts.

Each runs end to end against the loopback server. Times are checked against the server's script,
with room for a busy machine, and never as a speed.
"""

import json
import resource
import time

import pytest

import replay
from replay.wire.client import Client
from replay.wire.reply import Reply
from replay.wire.stream import StreamParser
from tests.replay.replaying import command, write_lines

DONE = "data: [DONE]\n\n"


@pytest.fixture
def trace(tmp_path):
    def write(count, prompt=40, output=4, gap_ms=0):
        blocks = -(-prompt // 512)
        rows = (
            {"timestamp": row * gap_ms, "input_length": prompt, "output_length": output}
            | {"hash_ids": list(range(row * blocks, (row + 1) * blocks))}
            for row in range(count)
        )
        return write_lines(tmp_path / "trace.jsonl", rows)

    return write


def event(**fields):
    return f"data: {json.dumps(fields, ensure_ascii=False)}\n\n"


def delta(**fields):
    return event(choices=[{"delta": fields}])


def usage(prompt=40, output=4):
    return event(choices=[], usage={"prompt_tokens": prompt, "completion_tokens": output})


def with_file_limit(trace, server, out, soft, hard=None):
    def limit():
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (soft, hard or resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        )

    return command(trace, "--url", server.url, "--out", out, "--timeout", 30, preexec_fn=limit)


def test_no_pool_caps_the_requests_in_flight(loopback, trace, play):
    server = loopback(hold_until=300)
    result = play(trace(300), server, timeout=30)
    assert result.summary["requests"]["ok"] == server.stats()["peak_open"] == 300


def test_the_soft_limit_on_open_files_is_lifted(loopback, trace, tmp_path):
    server = loopback(hold_until=300)
    done = with_file_limit(trace(300), server, tmp_path / "run", soft=128)
    assert done.returncode == 0, done.stderr
    assert replay.load(tmp_path / "run").summary["requests"]["ok"] == 300


def test_requests_past_the_hard_limit_on_open_files_fail_as_the_clients_fault(loopback, trace, tmp_path):
    server = loopback(ttft_s=2)
    done = with_file_limit(trace(300), server, tmp_path / "run", soft=128, hard=128)
    assert done.returncode == 1, done.stderr
    result = replay.load(tmp_path / "run")
    served = server.stats()["requests"]
    assert 50 < served == result.summary["requests"]["ok"] < 300
    assert result.summary["failures"] == {"client": 300 - served}
    assert result.requests["error"].drop_nulls().str.contains("open files.*ulimit").all()
    assert "failed in the client, not the server" in done.stdout


def test_building_long_prompts_is_no_part_of_ttft(loopback, trace, play):
    rows = play(trace(64, prompt=50_000), loopback(ttft_s=0.5, keep_bodies=False)).requests
    assert (rows["real_input"] == 50_000).all()
    assert 498 < rows["ttft_ms"].min() <= rows["ttft_ms"].median() < 750


def test_an_event_of_a_megabyte_is_read_whole(loopback, trace, play):
    server = loopback(events=[(0, event(choices=[{"text": "🦒" * 250_000}]) + usage() + DONE)])
    assert play(trace(2), server).requests.select("status", "real_output").rows() == [("ok", 4)] * 2


def test_a_stall_of_the_client_is_lag_and_not_ttft(loopback, trace, play, monkeypatch):
    send, stalls = Client.send, iter([0, 0.2, 0])

    async def stalling(*arguments, **options):
        time.sleep(next(stalls))
        return await send(*arguments, **options)

    monkeypatch.setattr(Client, "send", stalling)
    result = play(trace(3, gap_ms=500), loopback(ttft_s=0.02))
    late = result.requests.row(1, named=True)
    assert late["ttft_ms"] < 200 <= late["lag_ms"]
    assert any("client was a bottleneck" in note for note in result.summary["notes"])


def test_results_are_the_same_wherever_packets_are_cut(loopback, trace, play):
    texts = [" a ", "🦒", "\u2028 b"]
    stream = ": ping\n\n" + "".join(event(choices=[{"text": text}]) for text in texts) + usage() + DONE
    stream = stream.replace("data: ", "data:").replace("\n", "\r\n")
    data = stream.encode()
    for cut in range(len(data)):  # cuts inside a character cannot be scripted as text, so they are fed here
        parser = StreamParser(Reply(), keep_text=True)
        parser.feed(data[:cut], 0)
        parser.feed(data[cut:], 0)
        assert (parser.finish(0).error, parser.reply.text) == (None, "".join(texts))

    script = {cut - 1: {"events": [(0, stream[:cut]), (0.05, stream[cut:])]} for cut in range(1, len(stream))}
    rows = play(trace(len(script)), loopback(script=script), constraint={"regex": "(?s).*"}).requests
    assert len(rows) == len(script)
    assert rows.select("status", "text", "real_output").unique().rows() == [("ok", "".join(texts), 4)]


def test_the_first_generated_chunk_sets_ttft(loopback, trace, play):
    role, content, end = (0, delta(role="assistant", content="")), (0.5, delta(content="a")), (0.5, DONE)
    streams = [
        [role, (0.1, delta(reasoning="hm")), content, end],
        [role, (0.1, delta(reasoning_content="hm")), content, end],
        [role, (0.1, delta(reasoning="hm")), end],
        [role, (0.1, event(choices=[{"finish_reason": "stop"}])), (0.1, usage(output=0)), end],
    ]
    server = loopback(script={number: {"events": events} for number, events in enumerate(streams)})
    rows = play(trace(4), server, concurrency=1).requests
    assert all(98 < ttft < 450 for ttft in rows["ttft_ms"][:3])
    assert rows.select("status", "ttft_ms", "tpot_ms").row(3) == ("ok", None, None)


def test_an_error_inside_http_200_is_a_failure(loopback, trace, play):
    fault = {"fault": "error", "message": "the engine died"}
    server = loopback(script={0: fault | {"after": 2}, 1: fault | {"after": 0}})
    result = play(trace(3), server, concurrency=1, goodput={"latency_ms": 60_000})
    assert result.requests.select("status", "error").rows() == [("failed", "the engine died")] * 2 + [
        ("ok", None)
    ]
    assert result.summary["latency_ms"]["count"] == result.summary["ttft_ms"]["count"] == 1
    assert result.summary["goodput"]["share"] == pytest.approx(1 / 3)


def test_a_cut_stream_fails_and_a_short_one_shows_in_the_counts(loopback, trace, play):
    script = [{"fault": fault, "after": 10} for fault in ("short", "cut", "close")] + [{"usage": False}]
    server = loopback(script=dict(enumerate(script)))
    result = play(trace(4, output=64), server, concurrency=1)
    assert all(body["ignore_eos"] and body["max_tokens"] == 64 for body in server.bodies())
    rows = result.requests
    assert rows.select("status", "real_output").rows() == [("ok", 10), *[("failed", None)] * 2, ("ok", None)]
    assert rows["error"][1:3].str.starts_with("truncated after 10 chunks").all()
    output = result.summary["counts"]["output"]["real_vs_sent"]
    assert (output["difference"], output["matched"], output["unknown"]) == (-54, 0, 1)


def test_missing_cached_counts_are_unknown_and_not_zero(loopback, trace, play):
    script = {number: {"cached": cached} for number, cached in enumerate(["absent", "null", 0, 16])}
    result = play(trace(4), loopback(script=script), concurrency=1)
    assert result.requests["real_cached"].to_list() == [None, None, 0, 16]
    cache = result.summary["cache"]
    assert (cache["known_share"], cache["real_hit_rate"]) == (0.5, 16 / 80)
    assert any(
        "2 of 4" in note and "--enable-prompt-tokens-details" in note for note in result.summary["notes"]
    )
