"""Each router keeps the rule of the real one, and equals its plain twin."""

import random
import tracemalloc

import pytest

from analysis.routing.router import Routable, Router
from analysis.routing.rules import ROUTERS, session_key
from tests.analysis.routing.twin import PlainRouter
from traceio.common.errors import TraceError

KEY = 5976652497807737773


def prompt(*ids, **more):
    return Routable(len(ids), ids, **more)


def choices(router, requests):
    return [router.send(request).replica for request in requests]


@pytest.mark.parametrize("name", ROUTERS)
def test_choices_are_the_twins(name):
    for seed in range(12):
        rng = random.Random(seed)
        shape = name, rng.randint(2, 5), rng.choice([1, 4]), rng.choice([None, 8, 40, 200])
        routers, asked, flying = (Router(*shape), PlainRouter(*shape)), [()], []
        ending = rng.choice([0.1, 0.5, 0.6])
        for _ in range(250):
            if flying and rng.random() < ending:
                event, both = rng.choice(["first_token", "end", "end", "end"]), rng.choice(flying)
                for router, sent in zip(routers, both, strict=True):
                    getattr(router, event)(sent)
                flying = [each for each in flying if each is not both or event != "end"]
                continue
            ids = rng.choice(asked)[: rng.choice([2, 5, 20])] + tuple(rng.choices(range(-2, 3), k=seed % 4))
            asked.append(ids)
            tokens = max(len(ids) * shape[2] + rng.choice([0, 0, -1, -5, 9]), 1)
            request = Routable(tokens, ids or None, rng.choice("aaab"), rng.choice([None, "", *"pqrs"]))
            flying.append([router.send(request) for router in routers])
            assert flying[-1][0].replica == flying[-1][1].replica, seed


def test_least_loaded_takes_the_fewest_in_flight_and_idle_replicas_in_turn():
    router = Router("least-loaded", 3, 1)
    sent = [router.send(Routable(5)) for _ in range(3)]
    router.end(sent[1])
    assert choices(router, [Routable(5)] * 4) == [1, 2, 0, 1]


def test_a_session_keeps_its_replica_in_every_process_and_other_rows_go_in_turn():
    assert session_key("chat-1") == KEY
    requests = [Routable(5, session=session) for session in ["chat-1", None, "chat-1", None, None]]
    assert choices(Router("session", 7, 1), requests) == [KEY % 7, 0, KEY % 7, 1, 2]


@pytest.mark.parametrize(("shared", "replica"), [(31, 0), (30, 1), (29, 1)])
def test_cache_aware_follows_a_match_of_over_three_tenths_to_a_busy_replica(shared, replica):
    requests = [prompt(*range(100)), prompt(*range(shared), *range(500, 600 - shared))]
    assert choices(Router("cache-aware", 2, 1), requests) == [0, replica]


def test_the_66th_held_request_with_one_prefix_is_the_first_to_leave_under_cache_aware():
    assert choices(Router("cache-aware", 2, 1), [prompt(1, 2, 3)] * 66) == [0] * 65 + [1]


def test_cache_aware_takes_the_least_loaded_of_equal_matches():
    router, request = Router("cache-aware", 4, 1), prompt(1, 2, 3)
    for routed in [router.send(request) for _ in range(66)]:
        router.end(routed)
    for _ in range(3):
        router.end(alone := router.send(request))
        assert alone.replica == 0
    assert choices(router, [request] * 4) == [0, 1, 0, 1]


def test_ids_of_another_scope_are_no_match():
    assert choices(Router("cache-aware", 2, 1), [prompt(1, 2), prompt(1, 2, scope="other")]) == [0, 1]


def test_kv_aware_weighs_a_hit_against_pending_prefill_until_the_first_token():
    router = Router("kv-aware", 2, 1)
    long = router.send(prompt(*range(25)))
    follower = prompt(*range(10), 99)
    assert router.best(follower) == [1]  # 25 + 1 to compute and 26 held, against 11 and 11
    router.first_token(long)
    assert router.best(follower) == [1]  # 1 and 26
    assert router.best(prompt(*range(20), 99)) == [0]  # 1 and 26, against 21 and 21
    router.end(long)
    assert router.best(follower) == [0]


def test_kv_aware_forgets_what_a_cache_of_that_size_would():
    router = Router("kv-aware", 2, 1, cache_tokens=4)
    router.end(router.send(prompt(1, 2, 3), replica=1))
    assert router.best(prompt(1, 2, 3)) == [1]
    router.end(router.send(prompt(4, 5, 6, 7), replica=1))
    assert router.best(prompt(1, 2, 3)) == [0, 1]


@pytest.mark.parametrize("name", ROUTERS)
def test_a_dropped_replica_gets_nothing_unless_it_is_the_last(name):
    router = Router(name, 3, 1)
    requests = [prompt(n, session=str(n)) for n in range(30)]
    before = choices(router, requests)
    router.drop(1)
    after = choices(router, requests)
    assert (set(before), set(after)) == ({0, 1, 2}, {0, 2})
    assert name != "session" or all(old in (1, new) for old, new in zip(before, after, strict=True))
    router.drop(0)
    router.drop(2)
    assert set(choices(router, requests)) == {2}


def test_memory_follows_the_cache_and_not_the_requests():
    router = Router("kv-aware", 2, 1, cache_tokens=1000)
    tracemalloc.start()
    for n in range(500):
        router.end(router.send(prompt(0, *range(n, n + 100))))
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 100_000


def test_an_unknown_router_is_refused_with_the_known_ones():
    with pytest.raises(TraceError, match=r"no router 'random'.*kv-aware"):
        Router("random", 2, 16)
