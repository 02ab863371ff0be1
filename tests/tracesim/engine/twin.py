"""The simulator in plain Python: real lists of tokens, real blocks, and every step taken in turn."""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from itertools import pairwise

from analysis.routing.router import Routable
from tests.analysis.routing.twin import PlainRouter
from tests.tracesim.engine.workloads import DELAY_S, HOST_S, step_s


@dataclass(eq=False)
class Block:
    prefix: tuple | None = None
    holders: int = 0


@dataclass(eq=False)
class Request:
    index: int
    tokens: list
    prompt: int
    told_hits: int | None
    sent_s: float
    ready_s: float
    replica: int = 0
    computed: int = 0
    pending: int = 0  # tokens that the steps in flight will give
    cached: int = 0
    loaded: int = 0
    preemptions: int = 0
    queue_s: float = 0.0
    blocks: list = field(default_factory=list)
    times: list = field(default_factory=list)

    @property
    def known(self):
        return self.prompt + len(self.times)


class Cache:
    """vLLM's block pool, by the rules that `EngineCache` lists, but with prompts computed in chunks."""

    def __init__(self, size, usable, caching):
        self.size, self.caching = size, caching
        self.free = deque(Block() for _ in range(usable))
        self.copies = defaultdict(list)

    def prefixes(self, request, tokens):
        return [tuple(request.tokens[:end]) for end in range(self.size, tokens + 1, self.size)]

    def hits(self, request, tokens):
        return [self.copies[prefix][0] for prefix in leading(self.prefixes(request, tokens), self.copies.get)]

    def lacking(self, request, tokens):
        return max(math.ceil(tokens / self.size) - len(request.blocks), 0)

    def hold(self, request, block):
        if not block.holders:
            self.free.remove(block)
        block.holders += 1
        request.blocks.append(block)

    def allocate(self, request, tokens):
        for _ in range(self.lacking(request, tokens)):
            block = self.free[0]
            if block.prefix:
                self.copies[block.prefix].remove(block)
                block.prefix = None
            self.hold(request, block)

    def name(self, request, tokens):
        for block, prefix in zip(request.blocks, self.prefixes(request, tokens), strict=False):
            if self.caching and not block.prefix:
                block.prefix = prefix
                self.copies[prefix].append(block)

    def release(self, request):
        while request.blocks:
            block = request.blocks.pop()
            block.holders -= 1
            if not block.holders:
                (self.free.append if block.prefix else self.free.appendleft)(block)


def leading(prefixes, has):
    return prefixes[: next((n for n, prefix in enumerate(prefixes) if not has(prefix)), len(prefixes))]


class Replica:
    def __init__(self, rules, size):
        self.rules, self.size = rules, size
        self.cache, self.tier = Cache(size, rules.usable_blocks, rules.prefix_caching), OrderedDict()
        self.waiting, self.loading, self.running, self.in_flight, self.steps = [], [], [], deque(), []
        self.now = self.card_free_s = self.link_free_s = 0.0
        self.doing = "nothing"

    def next_s(self):
        if self.doing == "nothing":
            coming = [each.ready_s for each in self.waiting + self.loading if each.ready_s > self.now]
            return min(coming, default=math.inf)
        return max(self.now, self.in_flight[0][0]) if self.doing == "waiting" else self.now

    def turn(self):
        """Gives the requests that ended."""
        self.now = self.next_s()
        ended = self.settle() if self.doing == "waiting" else []
        was_running, batch = bool(self.running), self.plan()
        if batch:
            self.steps.append([[request.index, tokens] for request, tokens, _, _ in batch])
            card_s = step_s(sum(entry[1] for entry in batch), sum(entry[2] for entry in batch))
            self.now += HOST_S
            self.card_free_s = max(self.card_free_s, self.now) + card_s
            self.in_flight.append((self.card_free_s, batch))
        if len(self.in_flight) == self.rules.depth or (self.in_flight and not batch):
            self.doing = "waiting"
        else:
            self.doing = "planning" if batch or was_running else "nothing"
        return ended

    def plan(self):
        self.batch, self.budget, before = [], self.rules.max_tokens, len(self.running)
        for request in self.running:
            expected = request.known + request.pending
            if self.budget and expected < len(request.tokens):
                tokens = min(expected - request.computed, self.budget)
                if not self.make_room(request, tokens):
                    break
                self.schedule(request, tokens)
        if len(self.running) == before:
            self.admit()
        return self.batch

    def make_room(self, request, tokens):
        while self.cache.lacking(request, request.computed + tokens) > len(self.cache.free):
            victim = self.running[-1]
            flying = [entry[0] for _, batch in self.in_flight for entry in batch]
            if self.rules.offload_blocks and victim in flying:
                return False
            self.cache.release(victim)
            victim.computed = victim.pending = 0
            victim.preemptions += 1
            self.waiting.insert(0, self.running.pop())
            if victim is request:
                return False
        return True

    def schedule(self, request, tokens):
        request.computed += tokens
        self.cache.allocate(request, request.computed)
        self.cache.name(request, min(request.computed, request.known))
        samples = request.computed == request.known + request.pending
        request.pending += samples
        self.budget -= tokens
        self.batch.append((request, tokens, request.computed, samples))

    def admit(self):
        passed = 0
        while self.budget and len(self.running) < self.rules.max_seqs:
            if self.loading and self.loading[0].ready_s <= self.now:
                request = self.loading[0]
                self.cache.name(request, request.computed)
                if self.cache.lacking(request, request.known) > len(self.cache.free):
                    return
                request.computed = min(request.computed, request.known - 1)
                self.run(self.loading.pop(0))
                continue
            if passed == len(self.waiting) or self.waiting[passed].ready_s > self.now:
                return
            outcome = self.try_waiting(self.waiting[passed])
            if outcome == "too large":
                return
            passed += outcome == "passed"

    def try_waiting(self, request):
        cache, size = self.cache, self.size
        told = None if request.preemptions else request.told_hits
        most = min(request.known - 1, math.inf if told is None else told * size) // size * size
        hits = cache.hits(request, most)
        to_load = leading(cache.prefixes(request, request.known)[len(hits) :], self.tier.__contains__)
        for other in self.loading if cache.caching else ():
            theirs = zip(cache.prefixes(other, other.computed), other.blocks, strict=True)
            if any(prefix in to_load and not block.prefix for prefix, block in theirs):
                return "passed"
        room = len(cache.free) + sum(block.holders > 0 for block in hits)
        owed = sum(cache.lacking(other, other.known) for other in self.running + self.loading)
        if cache.lacking(request, request.known) > room or (to_load and len(hits + to_load) > room - owed):
            return "too large"

        self.waiting.remove(request)
        for block in hits:
            cache.hold(request, block)
        request.computed = max(len(hits + to_load) * size, 0 if told is None else most)
        if not request.preemptions:
            request.cached, request.loaded = request.computed, len(to_load) * size
            request.queue_s = self.now - request.ready_s
        if to_load:
            cache.allocate(request, request.computed)
            self.link_free_s = max(self.link_free_s, self.now) + len(to_load) * self.rules.load_block_s
            request.ready_s = self.link_free_s
            self.loading.append(request)
        else:
            self.run(request)
        return "admitted"

    def run(self, request):
        self.running.append(request)
        self.schedule(request, min(request.known - request.computed, self.budget))

    def settle(self):
        ended = []
        for request, tokens, computed, samples in self.in_flight.popleft()[1]:
            request.times += [self.now] * samples
            done = request.known == len(request.tokens)
            if request in self.running:
                request.pending -= samples
                self.cache.name(request, computed)
                self.copy_to_cpu(request, computed - tokens, computed, done)
            if done:
                self.cache.release(request)
                (self.running if request in self.running else self.waiting).remove(request)
                ended.append(request)
        return ended

    def copy_to_cpu(self, request, before, after, done):
        """Chunks are copied as they are computed. The prompt's end, and the request's, renew all of it."""
        if not self.rules.offload_blocks or (before >= request.prompt and not done):
            return
        first = 0
        if after < request.prompt:
            first = before
        elif request.loaded and not request.preemptions:
            first = request.cached - request.loaded
        for prefix in reversed(
            self.cache.prefixes(request, min(after, request.prompt))[first // self.size :]
        ):
            if prefix in self.tier or before < request.prompt:
                self.tier[prefix] = None
                self.tier.move_to_end(prefix)
            if len(self.tier) > self.rules.offload_blocks:
                self.tier.popitem(last=False)


def gap_bin(gap_s):
    """Microseconds up to a second, and milliseconds from there."""
    gap_us = int(gap_s * 1e6 + 0.5)
    return gap_us if gap_us <= 10**6 else 10**6 + (gap_us - 10**6 + 500) // 1000


class Client:
    """Sends what is due. It has no heap and no counts: each time it looks at all that has happened."""

    def __init__(self, load, replicas):
        self.load, self.replicas, count = load, replicas, len(load.asks)
        cache_tokens = max(load.rules.usable_blocks, load.rules.offload_blocks) * load.block_size
        self.router = PlainRouter(load.router, len(replicas), load.asks[0].id_tokens, cache_tokens)
        self.sent, self.routed, self.end_s, self.awaited = {}, {}, {}, defaultdict(list)
        self.session, self.earliest_s, self.think_s = range(count), [0] * count, [0] * count
        if turns := load.turns:
            self.session, self.earliest_s, self.think_s = turns.session, turns.earliest_s, turns.think_s
            for waiter, node in turns.edges().T:
                self.awaited[waiter].append(node)
        self.members = [[n for n in range(count) if self.session[n] == s] for s in sorted(set(self.session))]

    def ready_s(self, node):
        """When all that a node waits for has ended."""
        sent = len(self.load.asks)
        ends = [self.end_s.get(n, math.inf) if n < sent else self.ready_s(n) for n in self.awaited[node]]
        return max(ends, default=0)

    def due(self):
        """The next request's time and index."""
        start_s = [min(self.load.asks[n].sent_s for n in members) for members in self.members]
        if at_once := self.load.rules.concurrency:
            over_s = sorted(max(self.end_s.get(n, math.inf) for n in members) for members in self.members)
            start_s = start_s[:at_once] + over_s
        times = [
            (max(start_s[session] + self.earliest_s[n], self.ready_s(n) + self.think_s[n]), n)
            for n, session in enumerate(self.session)
            if n not in self.sent
        ]
        return min(times, default=(math.inf, None))

    def send(self, now, index):
        heard = sorted((self.end_s[n], n) for n in self.routed if n in self.end_s)
        for _, n in heard:
            self.router.end(self.routed.pop(n))
        for n, routed in self.routed.items():
            if self.sent[n].times:
                self.router.first_token(routed)
        ask = self.load.asks[index]
        self.routed[index] = self.router.send(Routable(ask.prompt, ask.ids, session=ask.session))
        request = Request(index, self.load.tokens(index), ask.prompt, ask.told_hits, now, now + DELAY_S)
        self.sent[index], request.replica = request, self.routed[index].replica
        self.replicas[request.replica].waiting.append(request)


def simulate(load):
    """What `workloads.outcome` and `workloads.waits` give."""
    replicas = [Replica(load.rules, load.block_size) for _ in range(load.replicas)]
    client = Client(load, replicas)
    due = client.due()
    while min(due[0], (replica := min(replicas, key=Replica.next_s)).next_s()) < math.inf:
        if due[0] < replica.next_s():
            client.send(*due)
        elif ended := replica.turn():
            client.end_s |= {request.index: request.times[-1] for request in ended}
        else:
            continue
        due = client.due()

    sent = [client.sent[index] for index in range(len(load.asks))]
    gaps = [[b - a for a, b in pairwise(each.times)] for each in sent]
    return {
        "steps": [replica.steps for replica in replicas],
        "first_s": [each.times[0] for each in sent],
        "last_s": [each.times[-1] for each in sent],
        "max_gap_s": [max(each, default=0) for each in gaps],
        "gaps": Counter(gap_bin(gap) for each in gaps for gap in each),
    } | {
        name: [getattr(each, name) for each in sent]
        for name in ("cached", "loaded", "preemptions", "sent_s", "replica", "queue_s")
    }
