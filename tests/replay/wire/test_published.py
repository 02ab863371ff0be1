"""What /metrics and the log say of a server, from a real vLLM's page with some labels changed."""

import re
from pathlib import Path

import pytest

from replay.wire.published import Feature, Metrics, configured_limits, logged_limits

PAGE = (Path(__file__).parent / "captures/vllm-0.35.0/metrics_excerpt.txt").read_text()
CONTEXT = 512
CONFIG = re.search(r"^vllm:cache_config_info.*", PAGE, re.MULTILINE)[0]


def page(*samples, **labels):
    text = PAGE
    for name, value in labels.items():
        text, found = re.subn(rf'\b{name}="[^"]*"', f'{name}="{value}"', text)
        assert found
    return "\n".join([text, *samples])


@pytest.mark.parametrize(
    ("text", "features"),
    [
        (page(), []),
        (page(sliding_window=CONTEXT), []),
        (page(sliding_window=128), [Feature.SLIDING_WINDOW]),
        (page(is_attention_free=True), [Feature.HYBRID]),
        (page(kv_cache_max_concurrency=0.625, kv_cache_size_tokens=320), [Feature.HYBRID]),
        (page(kv_cache_max_concurrency=0.625), []),  # an engine with twice the listed context
        (
            page("vllm:kv_offload_config_info 1", "vllm:num_requests_kv_fetch_by_stage 0"),
            [Feature.CPU_OFFLOAD],
        ),
        (page("vllm:nixl_num_failed_transfers_total 0"), [Feature.DISAGGREGATED]),
        (page("vllm:external_prefix_cache_queries_total 9"), [Feature.KV_CONNECTOR]),
        (page(CONFIG, "vllm:spec_decode_num_drafts_total 0"), [Feature.REPLICAS, Feature.SPECULATIVE]),
    ],
    ids=lambda value: "" if isinstance(value, str) else ", ".join(value) or "plain",
)
def test_features_come_from_labels_and_families_of_metrics(text, features):
    assert list(Metrics(text).features(CONTEXT)) == features


def test_sglangs_totals_are_summed_over_their_sources():
    text = 'sglang:cached_tokens_total{cache_source="device"} 40.0\nsglang:cached_tokens_total{a="b"} 2\n'
    assert Metrics(text).counters() == {"cached_tokens": 42}


def test_limits_come_from_the_log_where_it_has_them():
    log = "non-default args: {'model': 'm', 'max_num_seqs': 3}\n"
    assert logged_limits(log) == (3, None, None)
    assert logged_limits(log + "config: {'compile_ranges_endpoints': [64, 2048], 'a': 1}") == (3, 2048, None)
    log += (
        "Chunked prefill is enabled with max_num_batched_tokens=8192.\nAsynchronous scheduling is enabled.\n"
    )
    assert logged_limits(log) == (3, 8192, True)


@pytest.mark.parametrize("config", ["as text", {"scheduler_config": {"max_num_seqs": "many"}}, None])
def test_a_configuration_of_another_shape_gives_no_limits(config):
    assert configured_limits({"vllm_config": config}) == (None, None, None)
