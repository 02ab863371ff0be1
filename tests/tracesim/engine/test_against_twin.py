"""The compiled simulator equals its plain twin, and taking many steps at once changes nothing."""

import random
from functools import partial

import numpy as np
import pytest

from analysis.routing.rules import ROUTERS
from replay.planning.turns import Turns
from tests.tracesim.engine import twin
from tests.tracesim.engine.workloads import Ask, Workload, outcome, rules, waits, workload
from tracesim.engine import fleet

SEEDS = range(1000, 1025)


def several(seed, **changes):
    return workload(seed, 60, **changes)._replace(replicas=2 + seed % 4)


def with_tier(seed, make=workload, **changes):
    load = make(seed, **changes)
    return load.with_rules(offload_blocks=int(load.rules.usable_blocks * (0.5, 2, 3, 50)[seed % 4]) + 1)


def told(seed):
    load, rng = workload(seed), random.Random(seed)
    hits = [rng.choice([None, 0, rng.randrange(2 + ask.prompt // load.block_size)]) for ask in load.asks]
    return load._replace(asks=[ask._replace(told_hits=n) for ask, n in zip(load.asks, hits, strict=True)])


def routed(router, seed, **changes):
    load, rng = several(seed, one_id_size=True, **changes), random.Random(seed)
    asks = [ask._replace(session=rng.choice([None, *"abcdef"])) for ask in load.asks]
    return load._replace(asks=asks, router=router)


def with_turns(seed, concurrency=0):
    """Sessions that fork and join, some of them through a junction, under each router in turn."""
    load, rng = routed(ROUTERS[seed % 5], seed, concurrency=concurrency), random.Random(seed)
    count, members, edges = len(load.asks), {}, []
    nodes = count
    for index, ask in enumerate(load.asks):
        earlier = members.setdefault((ask.session, index // 30) if ask.session else index, [])
        awaited = rng.sample(earlier[-3:], min(len(earlier), rng.choice([0, 1, 1, 1, 2])))
        if awaited and rng.random() < 0.2:
            edges += [(nodes, each) for each in awaited]
            awaited, nodes = [nodes], nodes + 1
        edges += [(index, each) for each in awaited]
        earlier.append(index)
    session = np.zeros(count, np.int32)
    for number, indexes in enumerate(members.values()):
        session[indexes] = number
    sent_s = np.array([ask.sent_s for ask in load.asks])
    start_s = sent_s[[indexes[0] for indexes in members.values()]]
    waiter, awaited = np.array(sorted(edges, key=lambda edge: edge[1])).T
    waits, traced_s = np.bincount(waiter, minlength=nodes), sent_s - start_s[session]
    think_s = np.array(rng.choices([0, 2.0**-6, 0.5], k=count)) * (waits[:count] > 0)
    earliest_s = np.where(think_s > 0, 0, traced_s)
    graph = waits, np.searchsorted(awaited, np.arange(nodes + 1)), waiter
    return load._replace(turns=Turns(session, earliest_s, think_s, traced_s, *graph, start_s, concurrency))


KINDS = {
    "synchronous": lambda seed: workload(seed, depth=1),
    "asynchronous": lambda seed: workload(seed, depth=2),
    "several replicas": several,
    "closed loop": lambda seed: workload(seed, concurrency=1 + seed % 9),
    "closed loop on several replicas": lambda seed: several(seed, concurrency=1 + seed % 23),
    "CPU tier": with_tier,
    "CPU tiers in a closed loop": lambda seed: with_tier(seed, several, concurrency=1 + seed % 23),
    "told hits": told,
    **{router: partial(routed, router) for router in ROUTERS[1:]},
    "routers in a closed loop": lambda seed: routed(ROUTERS[seed % 5], seed, concurrency=1 + seed % 23),
    "turns": with_turns,
    "turns at a concurrency": lambda seed: with_turns(seed, 1 + seed % 7),
}


@pytest.mark.parametrize("kind", KINDS)
def test_batches_cached_tokens_preemptions_and_times_are_the_twins(kind):
    totals = dict.fromkeys(["preemptions", "cached"] + ["loaded"] * ("CPU" in kind), 0)
    for seed in SEEDS:
        load = KINDS[kind](seed)
        done, expected = load.simulate(), twin.simulate(load)
        assert outcome(done) | waits(done) == expected, f"seed {seed}"
        totals = {name: total + np.count_nonzero(expected[name]) for name, total in totals.items()}
    assert min(totals.values()) > 10, totals


def test_cache_aware_leaves_a_replica_that_is_far_ahead_as_the_twin_does():
    asks = [Ask(n / 256, 8, 1 + n % 3, (1, 2 + n % 2)) for n in range(300)]
    load = Workload(asks, rules(20, max_seqs=1), replicas=3, router="cache-aware")
    done, expected = load.simulate(), twin.simulate(load)
    assert outcome(done) | waits(done) == expected
    assert set(expected["replica"][:65]) == {0} < set(expected["replica"])


def results(done):
    # A sum over replicas depends in its last digit on the order of their turns.
    reach = [round(done.reach[0][name], 9) for name in done.reach.dtype.names if name != "logged"]
    steps = done.replicas[["planned", "busy_s", "card_free_s"]].tolist()
    return done.requests.tolist(), waits(done), steps, reach


@pytest.mark.parametrize("kind", KINDS)
def test_coasting_equals_stepping_with_every_cost_in_play(kind):
    # A run that logs its batches takes each step in turn.
    for seed in range(60):
        load = KINDS[kind](seed)
        assert results(load.simulate(False, 2.0**-13)) == results(load.simulate(True, 2.0**-13)), seed


@pytest.mark.parametrize("kind", KINDS)
def test_pausing_to_hear_an_interrupt_changes_nothing(kind, monkeypatch):
    loads = [KINDS[kind](seed) for seed in range(4)]
    expected = [results(load.simulate(False)) for load in loads]
    monkeypatch.setattr(fleet, "_TURNS", 7)
    assert [results(load.simulate(False)) for load in loads] == expected


def test_the_workloads_have_ids_smaller_than_larger_than_and_out_of_step_with_the_blocks():
    loads = [workload(seed) for seed in SEEDS]
    ratios = {ask.id_tokens / load.block_size for load in loads for ask in load.asks}
    assert {0.5, 0.75, 1, 1.5, 2} <= ratios
    assert any(len({ask.id_tokens for ask in load.asks}) > 1 for load in loads)


@pytest.mark.parametrize("make", [several, partial(with_tier, make=several), partial(routed, "session")])
def test_replicas_on_several_threads_give_the_same(make, monkeypatch):
    monkeypatch.setattr(fleet, "_TURNS", 50)
    for seed in SEEDS:
        one, three = (make(seed).simulate(False, 0.001, threads) for threads in (1, 3))
        assert (one.requests == three.requests).all() and (one.gaps == three.gaps).all()
        assert one.reach[0].tolist() == pytest.approx(three.reach[0].tolist())
