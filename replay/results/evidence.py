"""What the responses and the counters of one part of a run show of its server, beyond what it publishes."""

from replay.store.records import Part
from replay.wire.published import CONNECTORS, Feature


def counted_less(part: Part) -> bool:
    """Whether the server's own totals moved by less than our responses add up to. Other clients only add."""
    moved, ours = part.end.counters if part.end else {}, part.usage
    return "prompt_tokens" in moved and (moved["prompt_tokens"] < ours.prompt or min(moved.values()) < 0)


def restarted(part: Part) -> bool:
    return part.lost > 0 and counted_less(part)


def features_of(part: Part) -> list[Feature]:
    found, usage, server = set(part.start.server.features), part.usage, part.start.server
    # A warm cache gives such counts too, but only for prompts that end one token past a block.
    unlike_hits = usage.off_block > 0 or not server.block_size
    if usage.all_but_one == usage.responses > 1 and part.start.cache_known and unlike_hits:
        found.add(Feature.DISAGGREGATED)
    if counted_less(part) and not restarted(part):
        found.add(Feature.REPLICAS)
    if part.end and part.end.counters.get("external_queries") and not found & CONNECTORS:
        found.add(Feature.KV_CONNECTOR)
    return [feature for feature in Feature if feature in found]


def omits_misses(part: Part) -> bool:
    """Whether a response with usage and no count of cached tokens had none, as in SGLang."""
    moved, usage = part.end.counters if part.end else {}, part.usage
    if usage.hits + usage.misses == usage.responses or usage.misses:
        return False
    total = moved.get("cached_tokens", moved.get("prefix_cache_hits"))
    if total is not None and moved.get("prompt_tokens") == usage.prompt:
        return usage.hits > 0 and total == usage.cached
    return usage.hits > 0
