"""Run workloads through vLLM's own engine loop and scheduler, with a stub for the model and a made-up clock.

Run it with the Python that has vLLM: `real_scheduler.py FOLDER` reads `cases.json`, writes `results.json`.
"""

import json
import math
import queue
import sys
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig, ModelConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 4096}
HASH = get_hash_fn_by_name("sha256")
PAGE_BYTES = 2**16


class Card:
    """Stands for the executor. Waiting for a step's result moves the clock to its end."""

    def __init__(self, case):
        self.case, self.steps, self.now, self.free_s, self.link_free_s = case, [], 0.0, 0.0, 0.0
        self.requests, self.known, self.loads = {}, {}, deque()

    def execute_model(self, planned, non_block):
        batch = [[int(name), tokens] for name, tokens in planned.num_scheduled_tokens.items()]
        stores = self._start_transfers(planned.kv_connector_metadata)
        sampled = [self._sample(index) for index, _ in batch]
        output = ModelRunnerOutput(list(planned.num_scheduled_tokens), sampled_token_ids=sampled)
        output.kv_connector_output = transferred(stores) if stores else None
        if batch:
            self.steps.append(batch)
            context = sum(self.requests[index].num_computed_tokens for index, _ in batch)
            host_s, step_s, token_s, context_s = self.case["costs"]
            self.now += host_s
            self.free_s = max(self.free_s, self.now)
            self.free_s += step_s + token_s * planned.total_num_scheduled_tokens + context_s * context
        end_s = self.free_s

        def result():
            self.now = max(self.now, end_s)
            return output

        self.last = SimpleNamespace(result=result)
        return self.last

    def sample_tokens(self, grammar, non_block):
        return self.last

    def _sample(self, index):
        """A step gives a token once it reaches the end of those given so far."""
        if self.requests[index].num_computed_tokens < self.known[index]:
            return []
        self.known[index] += 1
        return [self.case["tokens"][index][self.known[index] - 1]]

    def _start_transfers(self, transfers):
        if transfers is None:
            return []
        for job, load in transfers.load_jobs.items():
            self.link_free_s = max(self.link_free_s, self.now)
            self.link_free_s += len(load.dst_spec.block_ids) * self.case["rules"]["load_block_s"]
            self.loads.append((self.link_free_s, job, load.req_id))
        return list(transfers.store_jobs)


def transferred(jobs, loaded=()):
    done = OffloadingWorkerMetadata(completed_jobs=dict.fromkeys(jobs, 1))
    return KVConnectorOutput(finished_recving=set(loaded), kv_connector_worker_meta=done)


def scheduler_for(config, rules, block_size):
    """The settings are changed after vLLM has checked them, as its CPU build would undo some."""
    limits, cache = config.scheduler_config, config.cache_config
    limits.max_num_seqs, limits.max_num_batched_tokens = rules["max_seqs"], rules["max_tokens"]
    limits.max_num_scheduled_tokens, limits.async_scheduling = None, rules["depth"] == 2
    cache.block_size, cache.enable_prefix_caching = block_size, rules["prefix_caching"]
    cache.num_gpu_blocks, cache.kv_cache_layout = rules["usable_blocks"] + 1, "LBNHC"
    config.kv_transfer_config = None
    if rules["offload_blocks"]:
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="OffloadingConnector",
            kv_role="kv_both",
            kv_connector_extra_config={"cpu_bytes_to_use": rules["offload_blocks"] * PAGE_BYTES},
        )
    head_size = PAGE_BYTES // (4 * block_size)
    spec = AttentionSpec(block_size=block_size, num_kv_heads=1, head_size=head_size, dtype=torch.float16)
    groups = kv_cache_planning.get_kv_cache_groups(config, {"layer": FullAttentionManager.layer_config(spec)})
    blocks = kv_cache_planning.get_kv_cache_config_from_groups(config, groups, cache.num_gpu_blocks)
    blocks.hash_block_size = blocks.cache_hit_alignment_tokens = block_size
    assert (blocks.num_blocks, config.max_concurrent_batches) == (cache.num_gpu_blocks, rules["depth"])
    kind = AsyncScheduler if limits.async_scheduling else Scheduler
    return kind(config, blocks, StructuredOutputManager(config), block_size)


def engine_for(config, scheduler, card):
    """An `EngineCore` with only what its two ways to step need."""
    core = EngineCore.__new__(EngineCore)
    depth = config.max_concurrent_batches
    vars(core).update(
        vllm_config=config,
        scheduler=scheduler,
        model_executor=card,
        batch_queue=deque(),
        batch_queue_size=depth,
        aborts_queue=queue.Queue(),
        deferred_step=None,
        num_executed_steps=0,
        collect_stats=False,
        is_mm_encoder_only=False,
        is_pooling_model=False,
        prefill_schedule_interval=1,
        _pp_admission=False,
        _weight_version="default",
    )
    return core, core.step_with_batch_queue if depth > 1 else core.step


def run(config, case):
    card, scheduler = Card(case), scheduler_for(config, case["rules"], case["block_size"])
    core, step = engine_for(config, scheduler, card)
    hasher = kv_cache_utils.get_request_block_hasher(case["block_size"], HASH)
    coming = deque(enumerate(zip(case["ready_s"], case["prompts"], case["tokens"], strict=True)))
    seen = {name: [None] * len(coming) for name in ("cached", "loaded", "first_s", "last_s")}
    pool, evictions, idle = scheduler.kv_cache_manager.block_pool, [], 0
    evict = pool._maybe_evict_cached_block
    pool._maybe_evict_cached_block = lambda block: evictions.append(evict(block))
    while coming or scheduler.has_requests() or core.batch_queue:
        while coming and coming[0][1][0] <= card.now:
            index, (_, prompt, tokens) = coming.popleft()
            wanted = SamplingParams(max_tokens=len(tokens) - prompt, ignore_eos=True)
            card.requests[index] = Request(str(index), tokens[:prompt], wanted, None, block_hasher=hasher)
            card.known[index] = prompt
            scheduler.add_request(card.requests[index])
        while card.loads and card.loads[0][0] <= card.now:
            _, job, name = card.loads.popleft()
            scheduler._update_from_kv_xfer_finished(transferred([job], [name]))
        before = card.now
        outputs, _ = step()
        for output in [each for client in (outputs or {}).values() for each in client.outputs]:
            index = int(output.request_id)
            seen["last_s"][index] = card.now
            if output.prefill_stats:
                seen["first_s"][index] = card.now
                seen["cached"][index] = output.prefill_stats.num_cached_tokens
                seen["loaded"][index] = output.prefill_stats.num_external_cached_tokens
        idle = idle + 1 if card.now == before else 0
        if idle > 4:  # it only spins until something comes
            card.now = min(
                coming[0][1][0] if coming else math.inf, card.loads[0][0] if card.loads else math.inf
            )
            assert card.now < math.inf, "vLLM is stuck"
            idle = 0
    preemptions = [request.num_preemptions for request in card.requests.values()]
    return {"steps": [card.steps], "preemptions": preemptions, "evictions": sum(evictions), **seen}


def main(folder):
    (folder / "config.json").write_text(json.dumps(MODEL))
    config = VllmConfig(model_config=ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True))
    kv_cache_utils.init_none_hash(HASH)
    cases = json.loads((folder / "cases.json").read_text())
    (folder / "results.json").write_text(json.dumps([run(config, case) for case in cases]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
