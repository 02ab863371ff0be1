"""What the responses and counters of one replica, in one part of a run, show of it."""

from replay.store.records import Share
from replay.wire.published import CONNECTORS, Feature


def counted_less(share: Share) -> bool:
    """Whether the server's own totals moved by less than our responses add up to. Other clients only add."""
    moved, ours = share.end.counters, share.usage
    return "prompt_tokens" in moved and (moved["prompt_tokens"] < ours.prompt or min(moved.values()) < 0)


def restarted(share: Share) -> bool:
    return share.lost > 0 and counted_less(share)


def features_of(share: Share) -> list[Feature]:
    found, usage, server = set(share.server.features), share.usage, share.server
    # A warm cache gives such counts too, but only for prompts that end one token past a block.
    unlike_hits = usage.off_block > 0 or not server.block_size
    if usage.all_but_one == usage.responses > 1 and share.cache_known and unlike_hits:
        found.add(Feature.DISAGGREGATED)
    if counted_less(share) and not restarted(share):
        found.add(Feature.REPLICAS)
    if share.end.counters.get("external_queries") and not found & CONNECTORS:
        found.add(Feature.KV_CONNECTOR)
    return [feature for feature in Feature if feature in found]


def omits_misses(share: Share) -> bool:
    """Whether a response with usage and no count of cached tokens had none, as in SGLang."""
    moved, usage = share.end.counters, share.usage
    if usage.hits + usage.misses == usage.responses or usage.misses:
        return False
    total = moved.get("cached_tokens", moved.get("prefix_cache_hits"))
    if total is not None and moved.get("prompt_tokens") == usage.prompt:
        return usage.hits > 0 and total == usage.cached
    return usage.hits > 0
