"""The routers with no running totals and no tree: every choice is worked out from the requests in flight."""

from dataclasses import dataclass

from analysis.routing.rules import session_key


@dataclass(eq=False)
class Sent:
    tokens: int
    prefixes: list
    replica: int = 0
    prefill: int = 0


class PlainRouter:
    def __init__(self, name, replicas, id_tokens, cache_tokens=None):
        self.name, self.replicas, self.size = name, range(replicas), id_tokens
        self.capacity = (cache_tokens if name == "kv-aware" and cache_tokens else 2**25) // id_tokens
        self.flying, self.free = [[] for _ in self.replicas], [{} for _ in self.replicas]
        self.last = -1

    def held(self, replica):
        return {prefix for each in self.flying[replica] for prefix in each.prefixes}

    def matched(self, sent, replica):
        known = self.held(replica) | self.free[replica].keys()
        return min(sum(prefix in known for prefix in sent.prefixes) * self.size, sent.tokens)

    def kv_cost(self, sent, replica):
        together = [*self.flying[replica], sent]
        blocks = len(self.held(replica) | set(sent.prefixes)) * self.size
        tails = sum(max(each.tokens - len(each.prefixes) * self.size, 0) for each in together)
        prefill = sum(each.prefill for each in self.flying[replica])
        return prefill + sent.tokens - self.matched(sent, replica) + blocks + tails

    def choose(self, sent, session):
        loads = [len(each) for each in self.flying]
        if self.name == "session" and session is not None:
            return session_key(session) % len(loads)
        if self.name == "cache-aware":
            matches = [self.matched(sent, replica) for replica in self.replicas]
            unbalanced = max(loads) - min(loads) > 64 and max(loads) > 1.5 * min(loads)
            follows = not unbalanced and max(matches) > 0.3 * sent.tokens
            return min(self.replicas, key=lambda n: (-matches[n] * follows, loads[n]))
        cost = {"least-loaded": loads.__getitem__, "kv-aware": lambda n: self.kv_cost(sent, n)}
        in_turn = [(self.last + 1 + step) % len(loads) for step in self.replicas]
        self.last = min(in_turn, key=cost.get(self.name, lambda n: 0))
        return self.last

    def send(self, request):
        ids = list(request.ids or ())[: -(-request.tokens // self.size)]
        sent = Sent(request.tokens, [(request.scope, *ids[: end + 1]) for end in range(len(ids))])
        sent.replica = replica = self.choose(sent, request.session)
        sent.prefill = sent.tokens - self.matched(sent, replica)
        self.flying[replica].append(sent)
        self.trim(replica)
        return sent

    def first_token(self, sent):
        sent.prefill = 0

    def end(self, sent):
        self.flying[sent.replica].remove(sent)
        self.free[sent.replica] |= dict.fromkeys(reversed(sent.prefixes))
        self.trim(sent.replica)

    def trim(self, replica):
        held = self.held(replica)
        free = [prefix for prefix in self.free[replica] if prefix not in held]
        self.free[replica] = dict.fromkeys(free[max(len(free) + len(held) - self.capacity, 0) :])
