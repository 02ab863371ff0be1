"""Cases small enough to work out from vLLM's rules, and what `run_fleet` refuses."""

from dataclasses import replace

import numpy as np
import pytest

from tests.tracesim.engine.workloads import DELAY_S, HOST_S, Ask, Workload, costs, outcome, rules, step_s
from traceio.common.errors import TraceError
from tracesim.engine.clock import advance
from tracesim.engine.fleet import Traffic, run_fleet

A, B, C = (1, 2, 3), (4, 5, 6), (7, 8, 9)  # ids of four tokens, as the blocks are


def run(asks, usable_blocks=100, **changes):
    return outcome(Workload(asks, rules(usable_blocks, **changes)).simulate())


def test_a_lone_request_takes_the_time_of_its_chunks_and_its_decode_steps():
    done = run([Ask(1, 10, 2)], max_tokens=8, depth=1)
    assert done["steps"] == [[[[0, 8]], [[0, 2]], [[0, 1]]]]
    first_s = 1 + DELAY_S + 2 * HOST_S + step_s(8, 8) + step_s(2, 10)
    assert (done["first_s"], done["last_s"]) == ([first_s], [first_s + HOST_S + step_s(1, 11)])


@pytest.mark.parametrize(("depth", "step"), [(1, 1), (2, 2)])
def test_an_arrival_during_a_step_misses_the_next_one_if_that_is_planned_ahead(depth, step):
    (steps,) = run([Ask(0, 4, 9), Ask(step_s(0, 0) / 2, 4, 1)], depth=depth)["steps"]
    assert [[1, 4] in batch for batch in steps].index(True) == step


def test_blocks_can_be_hit_in_the_step_that_computes_them():
    assert run([Ask(0, 13, 1, A)] * 2)["steps"] == [[[[0, 13], [1, 1]]]]


def test_the_last_admitted_is_preempted_and_keeps_its_first_cached_tokens():
    done = run([Ask(0, 4, 9), Ask(0, 4, 9)], 4, depth=1)
    assert (done["preemptions"], done["cached"]) == ([0, 1], [0, 0])
    assert [[1, 5]] in done["steps"][0]  # of the nine tokens that it knew, one block was left


def test_the_first_that_does_not_fit_holds_up_those_that_would():
    done = run([Ask(0, 9, 3), Ask(0, 12, 1), Ask(0, 1, 1)], 5)
    assert done["last_s"][0] < done["first_s"][1] == done["first_s"][2]


def spaced(*lists):
    return [Ask(second, 13, 1, ids) for second, ids in enumerate(lists)]


@pytest.mark.parametrize(("tier", "loaded"), [(0, 0), (3, 0), (4, 4), (5, 8), (6, 12)])
def test_the_cpu_tier_repeats_the_card_and_loses_tails_first(tier, loaded):
    done = run(spaced(A, B, A), 4, offload_blocks=tier)
    assert done["cached"] == done["loaded"] == [0, 0, loaded]


def test_a_lookup_continues_from_the_cards_hit_and_cached_tokens_sum_both_tiers():
    done = run(spaced(A, B, A), 5, offload_blocks=100, load_block_s=0.25)
    assert (done["cached"][2], done["loaded"][2]) == (12, 8)
    assert done["first_s"][2] == 2 + DELAY_S + 2 * 0.25 + HOST_S + step_s(1, 13)


def test_others_pass_a_request_that_loads():
    asks = [*spaced(A, B, C, A), Ask(3, 4, 1)]
    done = run(asks, 5, offload_blocks=100, load_block_s=0.25)
    assert done["first_s"][4] < 3.25 < 3.75 < done["first_s"][3]


def test_a_closed_loop_sends_the_next_request_as_one_ends():
    done = Workload([Ask(0, 4, n) for n in (9, 2, 2, 2)], rules(100, concurrency=2), replicas=2).simulate()
    assert done.requests["sent_s"].tolist() == [0, 0, *done.requests["last_s"][1:3]]


def accept_waits(sent_s, accept_s, concurrency=0):
    """What `accept_s` adds to each request's way to the scheduler."""
    none, one = np.zeros(len(sent_s), np.int64), np.ones(len(sent_s), np.int64)
    asked = Traffic(np.array(sent_s, float), one, one, np.zeros(0, np.int32), none, none, one)
    done = run_fleet(asked, rules(100, concurrency=concurrency), costs(64)._replace(accept=accept_s), 4)
    return (done.requests["ready_s"] - done.requests["sent_s"] - DELAY_S).tolist()


def test_each_connection_of_a_burst_waits_until_the_last_is_accepted_but_a_second_at_most():
    assert accept_waits([0, 0, 0.125, 0.75, 5], 0.25) == [0.75, 0.75, 0.625, 0.25, 0.25]
    assert accept_waits([0] * 6 + [1.25], 0.25) == [1.25] * 6 + [0.5]


def test_requests_that_ends_send_together_are_a_burst_too():
    assert accept_waits([0] * 6, 0.25, concurrency=3) == [0.75] * 6


def test_a_follow_up_waits_for_the_front_end_to_give_out_the_reply():
    slow = costs(64)._replace(reply_token=0.5)
    done = run_fleet(traffic(), rules(100, concurrency=1), slow, 4).requests
    assert done["sent_s"][1] == done["last_s"][0] > 4


def test_idle_time_takes_no_turns():
    calls = []
    run_fleet(traffic(sent_s=np.array([0, 1e9])), rules(100), costs(64), 4, watch=calls.append)
    assert len(calls) == 1


def traffic(**changes):
    two = np.array([1, 1])
    usual = Traffic(0.0 * two, 8 * two, two, np.arange(2, dtype=np.int32), 0 * two, 2 * two, 4 * two)
    return replace(usual, **changes)


def test_no_requests_take_no_steps():
    done = run_fleet(Traffic(*[np.zeros(0, np.int32)] * 7), rules(100), costs(64), 4)
    assert done.replicas["planned"].tolist() == [0]


def test_the_types_that_a_caller_happens_to_use_compile_nothing_new():
    expected = run_fleet(traffic(), rules(100), costs(64), 4).requests.tolist()
    compiled = len(advance.signatures)
    odd = traffic(numbers=np.arange(4, dtype=np.uint8)[::2], prompts=np.array([8, 8], np.uint32))
    limits = rules(np.int32(100), prefix_caching=1, load_block_s=0)
    assert run_fleet(odd, limits, costs(64, 0), np.int32(4)).requests.tolist() == expected
    assert len(advance.signatures) == compiled


@pytest.mark.parametrize(
    ("changes", "limits", "rule"),
    [
        ({}, {"max_seqs": 0}, "every limit"),
        ({}, {"max_tokens": 0}, "every limit"),
        ({}, {"max_tokens": 65}, "every size of step"),
        ({}, {"depth": 3}, "one or two"),
        ({}, {"concurrency": -1}, "negative"),
        ({}, {"load_block_s": np.inf}, "finite"),
        ({"told_hits": np.array([-1, 1])}, {"offload_blocks": 9}, "no CPU tier"),
        ({"sent_s": np.array([0, np.nan])}, {}, "finite"),
        ({"outputs": np.array([1, 0])}, {}, "a prompt and an output"),
        ({"prompts": np.array([0, 8])}, {}, "a prompt and an output"),
        ({"outputs": np.array([1, 2])}, {}, "fits the cache"),
        ({"outputs": np.array([1, 2**31])}, {"usable_blocks": 2**40}, "fits the cache"),
    ],
)
def test_what_could_never_finish_is_refused(changes, limits, rule):
    with pytest.raises(TraceError, match=rule):
        run_fleet(traffic(**changes), rules(2)._replace(**limits), costs(64), 4)
