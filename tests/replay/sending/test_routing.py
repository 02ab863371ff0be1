"""Each router in a live replay. Their rules are tested in tests/analysis/routing."""

import json

import pytest

from analysis.routing.rules import session_key
from tests.replay.replaying import blocks, trace_of
from tests.replay.text_support import ask, small_tokenizer


@pytest.fixture
def routed(loopback, play):
    def routed(router, *rows, servers=({}, {}), **options):
        urls = [loopback(cached="prefix", **setup).url for setup in servers]
        run = play(trace_of(*rows), urls, router=router, **options)
        assert run.summary["settings"]["router"] == router and not run.summary["requests"]["failed"]
        return run.requests["replica"].to_list(), run

    return routed


def test_least_loaded_keeps_away_from_a_busy_server(routed):
    chosen, _ = routed("least-loaded", *[{}] * 6, servers=({"ttft_s": 1.0}, {}), concurrency=2)
    assert chosen == [0, 1, 1, 1, 1, 1]


def test_a_session_stays_on_its_replica(routed):
    sessions = list("abcdabcd")
    chosen, _ = routed("session", *({"session": name} for name in sessions), concurrency=1)
    assert chosen == [session_key(name) % 2 for name in sessions] and len(set(chosen)) == 2


@pytest.mark.parametrize("own_prompts", [False, True])
@pytest.mark.parametrize("router", ["cache-aware", "kv-aware"])
def test_a_prefix_draws_its_requests(routed, router, own_prompts):
    def row(family, at):
        tokens = [1000 + family] * 48 + [2000 + round(at * 10)] * 16
        prompt = {"body": json.dumps({"prompt": tokens})} if own_prompts else blocks(64, tokens[::16])
        return prompt | {"at": at}

    # The first two overlap, and so part. In turn, the others would go to 0, 1, 0.
    rows = row(1, 0), row(2, 0), row(2, 0.6), row(2, 0.7), row(1, 0.8)
    chosen, run = routed(router, *rows, servers=[{"script": {0: {"ttft_s": 0.1}}}] * 2)
    assert chosen == [0, 1, 1, 1, 0]
    assert run.requests["real_cached"].to_list() == run.requests["predicted_cached"].to_list()
    assert run.requests["real_cached"].to_list() == [0, 0, 48, 48, 48]


@pytest.mark.parametrize("own_prompts", [False, True])
@pytest.mark.parametrize("router", ["cache-aware", "kv-aware"])
def test_a_prefix_draws_chat_requests_too(routed, tmp_path, router, own_prompts):
    def row(family, at):
        text = f" {['', 'fox', 'dog'][family]}" * 120 + " old" * round(at * 10)
        made_up = blocks(64, [family] * 3 + [9 + round(at * 10)])
        return ({"body": json.dumps(ask(text))} if own_prompts else made_up) | {"at": at}

    rows = row(1, 0), row(2, 0), row(2, 0.6), row(2, 0.7), row(1, 0.8)
    options = {"api": "chat", "tokenizer": small_tokenizer(tmp_path / "tokens")}
    chosen, _ = routed(router, *rows, servers=[{"script": {0: {"ttft_s": 0.1}}}] * 2, **options)
    assert chosen == [0, 1, 1, 1, 0]


@pytest.mark.parametrize("api", ["completions", "chat"])  # whose opening chunk is no token
@pytest.mark.parametrize(("pace", "third"), [({"ttft_s": 1.2}, 1), ({"tpot_s": 0.4}, 0)])
def test_kv_aware_hears_of_the_first_token(routed, tmp_path, api, pace, third):
    # Replica 0 holds 100 tokens, which count twice until they are computed. Replica 1 holds twice 80.
    rows = {"input_tokens": 100}, {"input_tokens": 80}, {"at": 0.7}
    servers, tokenizer = (
        ({"script": {0: pace}}, {"script": {0: {"ttft_s": 1.2}}}),
        small_tokenizer(tmp_path / "t"),
    )
    chosen, _ = routed("kv-aware", *rows, servers=servers, api=api, tokenizer=tokenizer)
    assert chosen == [0, 1, third]


@pytest.mark.parametrize(
    ("router", "servers", "words"),
    [
        ("session", 2, "no sessions, so the requests go in turn"),
        ("cache-aware", 2, "sees no prefix in 2 requests"),
        ("kv-aware", 1, "has no effect on one server"),
    ],
)
def test_a_router_with_nothing_to_go_by_says_so(loopback, play, router, servers, words):
    run = play(trace_of({}, {}), [loopback().url for _ in range(servers)], router=router)
    assert words in " ".join(run.summary["notes"])


@pytest.mark.parametrize(
    ("options", "words"),
    [({"limit": 2}, "no sessions, so the requests go in turn"), ({}, "The session of 2 requests is unknown")],
)
def test_rows_with_no_session_are_counted_among_those_sent(routed, options, words):
    _, run = routed("session", {}, {}, {"session": "a"}, **options)
    assert words in " ".join(run.summary["notes"])
