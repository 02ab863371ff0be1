"""From a profile's terms and a server's limits to what the compiled simulator reads."""

import numpy as np

from analysis.cache.blocks import Array
from tracesim.engine.state import Costs, Rules
from tracesim.profile import ServerLimits, StepTime

# Output tokens a second. vLLM's one front-end process, which the simulator takes to keep up, saturated at
# about 12,000 on an H100's host, and arrivals then queued in it.
MOST_STREAMED = 8000
_LARGEST_GRAPH = 512


def rules_of(limits: ServerLimits, concurrency: int | None) -> Rules:
    return Rules(
        max_seqs=limits.max_num_seqs,
        max_tokens=limits.max_num_batched_tokens,
        usable_blocks=limits.kv_blocks - 1,
        depth=2 if limits.async_scheduling else 1,
        prefix_caching=limits.prefix_caching,
        offload_blocks=0,
        load_block_s=0.0,
        concurrency=concurrency or 0,
    )


def costs_of(terms: StepTime, limits: ServerLimits) -> Costs:
    tokens, graphs = np.arange(limits.max_num_batched_tokens + 1), graph_sizes(limits)
    in_graph = tokens <= graphs.max(initial=0)
    padded = np.concatenate([graphs[np.searchsorted(graphs, tokens[in_graph])], tokens[~in_graph]])
    knots, times_ms = np.array(sorted(terms.curve_ms.items())).T
    curve_ms = np.interp(padded, knots, times_ms) * np.maximum(padded / knots[-1], 1)
    return Costs(
        curve=curve_ms / 1e3,
        launch=np.where(in_graph, terms.graph_launch_ms, terms.eager_launch_ms) / 1e3,
        host=terms.host_ms / 1e3,
        host_seq=terms.host_sequence_us / 1e6,
        prompt_step=terms.prompt_step_ms / 1e3,
        seq=terms.sequence_us / 1e6,
        context=terms.context_token_us / 1e6,
        shared=float(terms.shared_context),
        pair=terms.token_pair_ns / 1e9,
        delay=terms.delay_ms / 1e3,
        accept=terms.accept_ms / 1e3,
        front=terms.front_ms / 1e3,
        reply_token=terms.reply_token_us / 1e6,
        front_token=terms.front_token_us / 1e6,
    )


def graph_sizes(limits: ServerLimits) -> Array:
    """The sizes of step that vLLM captures as CUDA graphs. A smaller step is padded to the next one."""
    sizes = np.array([0, 1, 2, 4, *range(8, 256, 8), *range(256, _LARGEST_GRAPH + 1, 16)])
    most = min(2 * limits.max_num_seqs, limits.max_num_batched_tokens) if limits.cuda_graphs else 0
    return sizes[sizes <= most]
