"""The simulator schedules what vLLM's own scheduler does, step for step."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.tracesim.engine import workloads
from tests.tracesim.engine.workloads import outcome, workload

pytestmark = pytest.mark.vllm


def one_at_a_time(seed):
    load = workload(seed, longest_output=6)
    asks = [ask._replace(sent_s=8.0 * index) for index, ask in enumerate(load.asks)]
    return load._replace(asks=asks).with_rules(offload_blocks=2 * load.rules.usable_blocks)


def overlapping(seed):
    """The tier never fills, and no lookup meets a copy under way: there the simulator's rules are simpler."""
    load = workload(seed, offload_blocks=10_000, prefix_caching=True)
    asks = [ask._replace(prompt=max(ask.prompt, len(ask.ids) * ask.id_tokens + 1)) for ask in load.asks]
    return load._replace(asks=asks).with_rules(usable_blocks=load.rules.usable_blocks + 2)


GROUPS = {
    "synchronous": [workload(seed, depth=1) for seed in range(60)],
    "asynchronous": [workload(seed, depth=2) for seed in range(60, 160)],
    "CPU tier that evicts": [one_at_a_time(seed) for seed in range(20)],
    "CPU tier under load": [overlapping(seed) for seed in range(40)],
}


def case(load):
    return {
        "rules": load.rules._asdict(),
        "block_size": load.block_size,
        "costs": [workloads.HOST_S, workloads.STEP_S, workloads.TOKEN_S, workloads.CONTEXT_S],
        "ready_s": [ask.sent_s + workloads.DELAY_S for ask in load.asks],
        "prompts": [ask.prompt for ask in load.asks],
        "tokens": [load.tokens(index) for index in range(len(load.asks))],
    }


@pytest.fixture(scope="module")
def real(vllm_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scheduler")
    (folder / "cases.json").write_text(
        json.dumps([case(load) for group in GROUPS.values() for load in group])
    )
    command = [vllm_python, Path(__file__).with_name("real_scheduler.py"), folder]
    env = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    results = iter(json.loads((folder / "results.json").read_text()))
    return {name: [next(results) for _ in group] for name, group in GROUPS.items()}


@pytest.mark.parametrize("name", GROUPS)
def test_batches_cached_tokens_preemptions_and_times_are_the_same(real, name):
    for number, (load, expected) in enumerate(zip(GROUPS[name], real[name], strict=True)):
        ours = outcome(load.simulate())
        assert ours == {key: expected[key] for key in ours}, f"workload {number}"


@pytest.mark.parametrize("name", ["synchronous", "asynchronous"])
def test_the_workloads_preempt_and_evict_in_vllm(real, name):
    pairs = list(zip(GROUPS[name], real[name], strict=True))
    for caching in (True, False):
        assert (
            sum(sum(got["preemptions"]) for load, got in pairs if load.rules.prefix_caching == caching) > 20
        )
    assert sum(any(got["preemptions"]) and got["evictions"] > 20 for _, got in pairs) > 10
    roomy = [load.with_rules(usable_blocks=10**6).simulate().requests["cached"].sum() for load, _ in pairs]
    assert sum(0 < sum(got["cached"]) < most for (_, got), most in zip(pairs, roomy, strict=True)) > 20


def test_the_cpu_tier_loads_evicts_and_meets_preemptions_in_vllm(real):
    name = "CPU tier that evicts"
    roomy = [
        load.with_rules(offload_blocks=10**6).simulate().requests["loaded"].sum() for load in GROUPS[name]
    ]
    assert sum(0 < sum(got["loaded"]) < most for got, most in zip(real[name], roomy, strict=True)) > 5
    assert sum(any(got["loaded"]) and any(got["preemptions"]) for got in real["CPU tier under load"]) > 5
