"""Seeded workloads, small enough for plain Python and tight enough to preempt and evict."""

import random
from typing import NamedTuple

import numpy as np

from analysis.routing.rules import session_key
from replay.planning.turns import Turns
from tracesim.engine.fleet import Traffic, run_fleet
from tracesim.engine.state import NONE, Costs, Rules

# Powers of two, so that sums are exact and ties fall alike everywhere.
STEP_S, TOKEN_S, CONTEXT_S, HOST_S, DELAY_S = 2.0**-7, 2.0**-11, 2.0**-16, 2.0**-10, 2.0**-9


def step_s(tokens, context):
    """The card's time for a step under the plain `costs`. The host takes `HOST_S` before it."""
    return STEP_S + TOKEN_S * tokens + CONTEXT_S * context


def costs(max_tokens, other=0.0):
    """Every term that `step_s` lacks is `other`."""
    curve = step_s(np.arange(max_tokens + 1), 0)
    terms = dict.fromkeys(Costs._fields, other) | {"curve": curve, "launch": np.full_like(curve, other)}
    terms |= {"context": CONTEXT_S, "host": HOST_S, "delay": DELAY_S, "shared": 1 - other}
    return Costs(**terms)


class Ask(NamedTuple):
    sent_s: float
    prompt: int
    output: int
    ids: tuple = ()
    id_tokens: int = 4
    told_hits: int | None = None
    session: str | None = None


class Workload(NamedTuple):
    asks: list
    rules: Rules
    block_size: int = 4
    replicas: int = 1
    router: str = "round-robin"
    turns: Turns | None = None

    def with_rules(self, **changes):
        return self._replace(rules=self.rules._replace(**changes))

    def tokens(self, index):
        """A request's prompt and output. What no id stands for is its own token, over and over."""
        _, prompt, output, ids, id_tokens, *_ = self.asks[index]
        listed = [1000 * id_tokens + each for each in ids for _ in range(id_tokens)][:prompt]
        return listed + [100_000 + index] * (prompt + output - len(listed))

    def simulate(self, logged=True, other_costs=0.0, threads=1):
        prefixes, numbers = {}, []
        for ask in self.asks:
            keys = [(ask.id_tokens, ask.ids[: end + 1]) for end in range(len(ask.ids))]
            numbers += [prefixes.setdefault(key, len(prefixes)) for key in keys]
        sent_s, prompts, outputs, ids, id_tokens, told, sessions = zip(*self.asks, strict=True)
        counts = np.array([len(each) for each in ids])
        traffic = Traffic(
            np.array(sent_s, float),
            np.array(prompts),
            np.array(outputs),
            np.array(numbers, np.int32),
            np.cumsum(counts) - counts,
            counts,
            np.array(id_tokens),
            np.array([NONE if hits is None else hits for hits in told]),
            np.array([NONE if name is None else session_key(name) for name in sessions]),
            self.turns,
        )
        return run_fleet(
            traffic,
            self.rules,
            costs(self.rules.max_tokens, other_costs),
            self.block_size,
            self.replicas,
            log_rows=100_000 * logged,
            router=self.router,
            threads=threads,
        )


def rules(usable_blocks, **changes):
    usual = Rules(
        max_seqs=8,
        max_tokens=64,
        usable_blocks=usable_blocks,
        depth=2,
        prefix_caching=True,
        offload_blocks=0,
        load_block_s=2.0**-8,
        concurrency=0,
    )
    return usual._replace(**changes)


def workload(seed, count=40, longest_output=40, one_id_size=False, **changes):
    """Conversations that branch, in bursts and after lulls, on a cache that holds a few of them."""
    rng = random.Random(seed)
    block_size = rng.choice([1, 2, 4, 4, 16])
    id_sizes = rng.choice([[block_size], [block_size], [3], [8], [2, 6, 16]])[: 1 if one_id_size else None]
    gap_s, now, asks = rng.choice([0.02, 0.1, 0.5]), 0.0, []
    for _ in range(count):
        now += rng.choice([0, 0, 1, 1, 6]) * round(rng.random() * gap_s * 1024) / 1024
        earlier = rng.choice(asks) if asks and rng.random() < 0.8 else Ask(0, 0, 0, (), rng.choice(id_sizes))
        size = earlier.id_tokens
        ids = earlier.ids[: rng.choice([99, 99, rng.randrange(9)])]
        ids += tuple(rng.randrange(50) for _ in range(rng.choice([0, 1, 1 + 24 // size])))
        ids = ids[: 96 // size]
        prompt = max(len(ids) * size + rng.choice([0, 0, -1, 1, 7]), 1)
        asks.append(
            Ask(now, prompt, rng.choice([1, 2, rng.randint(1, longest_output), longest_output]), ids, size)
        )
    largest = max(-(-(ask.prompt + ask.output - 1) // block_size) for ask in asks)
    limits = {
        "max_seqs": rng.choice([1, 3, 8, 64, 64]),
        "max_tokens": rng.choice([5, 16, 64, 512]),
        "depth": rng.choice([1, 2]),
        "prefix_caching": rng.random() < 0.8,
    }
    return Workload(asks, rules(int(largest * rng.choice([1, 1.3, 2, 4])), **limits | changes), block_size)


def outcome(fleet):
    """What the oracles give too. A step is a list of [request, tokens]."""
    logged = fleet.reach[0]["logged"]
    assert logged < len(fleet.log)
    steps = [[[] for _ in range(replica["planned"])] for replica in fleet.replicas]
    for replica, step, request, tokens in fleet.log[:logged].tolist():
        steps[replica][step].append([request, tokens])
    columns = ("cached", "loaded", "preemptions", "first_s", "last_s")
    return {"steps": steps} | {name: fleet.requests[name].tolist() for name in columns}


def waits(fleet):
    """What only the twin gives too."""
    gaps = {int(gap): int(fleet.gaps[gap]) for gap in np.flatnonzero(fleet.gaps)}
    columns = ("sent_s", "replica", "queue_s", "max_gap_s")
    return {"gaps": gaps} | {name: fleet.requests[name].tolist() for name in columns}
