"""vLLM's real engine core and scheduler, over workers that only pretend to run a model.

The CPU engine has no async scheduling, drafters or sleep, and few kinds of group. Here a token's
KV is one number that follows from the weights, the rank, the layer and every token so far. Before
each step a worker checks all the KV that attention would read, so any wrong byte shows.
"""

import copy
import itertools
import random
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig, SpeculativeConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheGroup,
    MambaSpec,
    ManagerConfig,
)
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request

from tests.support.nodes import eventually

DRAFT = "draft"
NUM_DRAFTS = 2
_PRIME = (1 << 55) - 55


def _group(manager, block_size, layers=("a",), ratio=1, **params):
    if manager is managers.MambaManager:
        spec = MambaSpec(block_size, shapes=((2,),), dtypes=(torch.float32,))
    else:
        spec = AttentionSpec(
            block_size=block_size,
            num_kv_heads=1,
            head_size=1,
            dtype=torch.float32,
            tokens_per_state=ratio,
        )
    config = ManagerConfig(manager, manager.Params(**params))
    specs = dict.fromkeys(layers, spec)
    return KVCacheGroup(specs, config, block_size, dcp_sharded=spec.dcp_sharded)


def full(block_size=16, layers=("a", "b")):
    return _group(managers.FullAttentionManager, block_size, layers)


def compressed(ratio, block_size):
    """Return a group that keeps one state for every `ratio` tokens."""
    return _group(managers.FullAttentionManager, block_size, ratio=ratio)


def window(size, block_size=16):
    return _group(managers.SlidingWindowManager, block_size, sliding_window=size)


def drafter_window(size, block_size=16):
    """Return a DFlash drafter's group, which has blocks only for the tokens near a step's end."""
    params = {"sliding_window": size, "num_speculative_tokens": NUM_DRAFTS}
    return _group(managers.DFlashSlidingWindowManager, block_size, **params)


def chunked(size, block_size=16):
    return _group(managers.ChunkedLocalAttentionManager, block_size, attention_chunk_size=size)


def mamba(block_size=16):
    return _group(managers.MambaManager, block_size, enable_prefix_caching=True)


def ring(block_size=8):
    return _group(managers.CircularBufferManager, block_size)


def unknown():
    return _group(managers.RSWAManager, 16, rswa_window=64)


def cache_config(groups, num_blocks):
    groups = copy.deepcopy(groups)
    for i, group in enumerate(groups):
        group.kv_cache_specs = {f"{i}.{name}": spec for name, spec in group.kv_cache_specs.items()}
    return KVCacheConfig(num_blocks, [], groups, prefix_cache_retention_interval=0)


@dataclass
class _Sequence:
    tokens: list
    digests: list  # of the tokens up to and including each
    tables: list
    computed: int
    num_known: int

    def extend(self, length):
        """Extend the text to `length` tokens. It is deterministic, so drafts are known ahead."""
        while len(self.digests) < length:
            before = self.digests[-1] if self.digests else 7
            if len(self.tokens) == len(self.digests):
                self.tokens.append(10 + before % 490)
            self.digests.append((before * 1_000_003 + self.tokens[len(self.digests)]) % _PRIME)


class StandInWorker:
    def __init__(self, config, rank):
        self.rank = rank
        self.config = self.vllm_config = copy.copy(config)
        self.config.parallel_config = copy.copy(config.parallel_config)
        self.config.parallel_config.rank = rank
        self.model = torch.nn.Linear(1, 1, bias=False)
        self.set_weights(1)
        self.tolerates_old_kv = False
        self._sequences, self._drafts = {}, None
        self._random = random.Random(0)  # the same on every rank

    def set_weights(self, value):
        self.model.weight.data.fill_(value)

    def initialize(self, cache):
        self.cache = cache
        # As in vLLM, the groups overlay each other, so a block that is reused gets overwritten.
        widest = max(group.block_size for group in cache.kv_cache_groups)
        self.memory = torch.zeros(3, cache.num_blocks, widest, dtype=torch.int64)
        self.tensors = {
            name: self.memory[i, :, : spec.num_states]
            for group in cache.kv_cache_groups
            for i, (name, spec) in enumerate(group.kv_cache_specs.items())
        }
        self.connector = None
        if self.config.kv_transfer_config is not None:
            self.connector = KVConnectorFactory.create_connector(
                self.config, KVConnectorRole.WORKER, cache
            )
            self.connector.register_kv_caches(self.tensors)

    def execute_model(self, step):
        for source, target in step.kv_cache_block_copies or ():
            self.memory[:, target] = self.memory[:, source]
        if self.connector is not None:
            self.connector.bind_connector_metadata(step.kv_connector_metadata)
        for request_id in step.finished_req_ids:
            self._sequences.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            tokens, tables = list(new.prefill_token_ids), [list(t) for t in new.block_ids]
            self._sequences[new.req_id] = _Sequence(
                tokens, [], tables, new.num_computed_tokens, len(tokens)
            )
        cached = step.scheduled_cached_reqs
        for request_id, new_ids in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, ids in zip(self._sequences[request_id].tables, new_ids or (), strict=False):
                table += ids
        sampled = [
            self._forward(
                self._sequences[request_id],
                count,
                len(step.scheduled_spec_decode_tokens.get(request_id, ())),
            )
            for request_id, count in step.num_scheduled_tokens.items()
        ]
        self._drafts = DraftTokenIds(
            list(step.num_scheduled_tokens), [[1] * NUM_DRAFTS for _ in sampled]
        )
        transfers = None if self.connector is None else self._end_transfers(step)
        return ModelRunnerOutput(
            list(step.num_scheduled_tokens), sampled, kv_connector_output=transfers
        )

    def _end_transfers(self, step):
        self.connector.wait_for_save()
        results = self.connector.get_transfer_results(step.finished_req_ids)
        transfers = KVConnectorOutput(
            finished_recving=results.finished_recving or None,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=self.connector.build_connector_worker_meta(),
        )
        self.connector.clear_connector_metadata()
        return transfers

    def _forward(self, sequence, count, num_drafts):
        start, written = sequence.computed, sequence.computed + count
        end = written - self._random.randint(0, num_drafts)  # less the rejected drafts
        sequence.extend(written + 1)
        digests, parallel = np.array(sequence.digests), self.config.parallel_config
        for number, (group, table) in enumerate(
            zip(self.cache.kv_cache_groups, sequence.tables, strict=True)
        ):
            size, params, table = group.block_size, group.manager_config.params, np.array(table)
            for i, name in enumerate(group.layer_names if group.prefix_cacheable else ()):
                # A drafter's KV for a token depends on the token after it.
                values = digests[1:] if name.endswith(DRAFT) else digests[:-1]
                values = values + int(self.model.weight) * 1000 + self.rank * 100 + number * 10 + i
                memory = self.tensors[name].numpy()
                if group.manager_cls is managers.MambaManager:
                    read = np.arange(max(0, start - 1), start)
                    self._check(memory[table[read // size], 0], values[read], name, start)
                    # As vLLM's runner does, when accepted drafts cross a block's end.
                    if num_drafts and (crossed := end // size * size) > start:
                        memory[table[crossed // size - 1], 0] = values[crossed - 1]
                    memory[table[(end - 1) // size], 0] = values[end - 1]
                    continue
                first, first_written = 0, start
                if group.manager_cls is managers.DFlashSlidingWindowManager:
                    # It drafts only past the last token, and writes no KV where it has no block.
                    first = max(0, end - params.sliding_window + 1)
                    backed = np.flatnonzero(table[np.arange(start, written) // size])
                    first_written = start + backed[0]
                    if end < sequence.num_known:
                        first = start
                elif group.manager_cls is managers.SlidingWindowManager:
                    first = max(0, start - params.sliding_window + 1)
                elif group.manager_cls is managers.ChunkedLocalAttentionManager:
                    first = start - start % params.attention_chunk_size
                ratio = group.kv_cache_specs[name].tokens_per_state
                phase = 0
                if (dcp := parallel.decode_context_parallel_size) > 1:  # ranks take tokens in turn
                    size, ratio, phase = group.block_size * dcp, dcp, self.rank % dcp
                read, write = (
                    at[(at + 1) % ratio == phase]
                    for at in (np.arange(first, start), np.arange(first_written, written))
                )
                self._check(
                    memory[table[read // size], read % size // ratio], values[read], name, start
                )
                memory[table[write // size], write % size // ratio] = np.where(
                    write < end, values[write], -1
                )
        sequence.computed = end
        if end < sequence.num_known:
            return []
        known, sequence.num_known = sequence.num_known, end + 1
        return sequence.tokens[known : end + 1]

    def _check(self, found, expected, layer, start):
        assert self.tolerates_old_kv or (found == expected).all(), f"wrong KV in {layer} at {start}"

    def get_kv_connector_handshake_metadata(self):
        parallel = self.config.parallel_config
        has_dcp = parallel.decode_context_parallel_size > 1  # without it, PCP ranks share a key
        rank = self.rank if has_dcp else self.rank % parallel.tensor_parallel_size
        return {(0, rank): self.connector.get_handshake_metadata()}

    def take_draft_token_ids(self):
        return self._drafts

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return None

    def reload_weights(self, value=1):
        self.set_weights(value)

    update_weights = reload_weights

    def discard(self, tags):
        self.sleep(level=1)

    def sleep(self, level):
        self.connector.unregister_kv_caches()
        self.memory.fill_(-2)
        if level == 2:
            self.set_weights(0)

    def wake_up(self, tags=None):
        self.connector.restore_kv_caches()

    def shutdown(self):
        if self.connector is not None:
            self.connector.shutdown()

    def synchronize_device(self):
        pass

    reset_mm_cache = reset_encoder_cache = synchronize_device
    start_weight_update = finish_weight_update = synchronize_device


class StandInExecutor(Executor):
    def _init_executor(self):
        ranks = range(self.parallel_config.world_size)
        self.workers = [StandInWorker(self.vllm_config, rank) for rank in ranks]

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        function = getattr(StandInWorker, method) if isinstance(method, str) else method
        return [function(worker, *args, **kwargs or {}) for worker in self.workers]

    def execute_model(self, scheduler_output, non_block=False):
        outputs = self.collective_rpc("execute_model", args=(scheduler_output,))
        self._output = Future()
        aggregator = self.kv_output_aggregator  # An engine without a connector has none.
        self._output.set_result(aggregator.aggregate(outputs) if aggregator else outputs[0])
        return self._output

    def sample_tokens(self, grammar_output, non_block=False):
        return self._output

    def check_health(self):
        pass


class StandIn(EngineCore):
    def __init__(
        self,
        model,
        transfer,
        groups,
        num_blocks=1000,
        ranks=1,
        dcp=1,
        pcp=1,
        overlap=False,
        drafter=None,
        chunk=512,
        max_model_len=4096,
        **arguments,
    ):
        config = EngineArgs(
            model=model,
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=max_model_len,
            max_num_seqs=16,
            max_num_batched_tokens=chunk,
            kv_transfer_config=transfer and KVTransferConfig(**transfer),
            **arguments,
        ).create_engine_config()
        # The CPU platform would refuse these, so they go in behind its checks.
        parallel = config.parallel_config
        parallel.world_size, parallel.tensor_parallel_size = ranks, ranks // pcp
        parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size = dcp, pcp
        config.scheduler_config.async_scheduling = overlap
        if drafter:
            config.speculative_config = SpeculativeConfig(
                method="eagle",
                model=drafter,
                num_speculative_tokens=NUM_DRAFTS,
                target_model_config=config.model_config,
                target_parallel_config=config.parallel_config,
            )
            config.num_hash_lookahead_tokens = config._resolve_num_hash_lookahead_tokens()
        self._cache = cache_config(groups, num_blocks)
        self._ids = itertools.count()
        super().__init__(config, StandInExecutor, collect_stats=False)
        self.workers = self.model_executor.workers

    def _initialize_kv_caches(self, config):
        cache = self._cache
        config.cache_config.num_gpu_blocks = cache.num_blocks
        sizes = [group.block_size for group in cache.kv_cache_groups if group.prefix_cacheable]
        states = [
            g.block_size for g in cache.kv_cache_groups if g.manager_cls is managers.MambaManager
        ]
        config.cache_config.block_size = min(states or sizes)
        cache.cache_hit_alignment_tokens, cache.hash_block_size = resolve_kv_cache_block_sizes(
            cache, config
        )
        self.model_executor.collective_rpc("initialize", args=(cache,))
        return cache

    def add(self, tokens, max_tokens=4, request_id=None, params=None, **fields):
        params = params or SamplingParams(max_tokens=max_tokens, ignore_eos=True, temperature=0)
        request_id = request_id or f"r{next(self._ids)}"
        request = Request(
            request_id, list(tokens), params, None, block_hasher=self.request_block_hasher, **fields
        )
        request.cached = request.reply = None
        self.add_request(request)
        return request

    def stream(self, request, tokens):
        """Give a resumable request its next input."""
        self.add(tokens, request.max_tokens, request.request_id, resumable=True)

    def abort(self, request):
        EngineCore.abort_requests(self, [request.request_id])

    def turn(self):
        """Run one pass of the engine's loop."""
        requests = dict(self.scheduler.requests)
        outputs, executed = self.step_fn()
        for batch in (outputs or {}).values():
            for output in batch.outputs:
                if output.kv_transfer_params is not None:
                    requests[output.request_id].reply = output.kv_transfer_params
                if output.prefill_stats is not None:
                    requests[output.request_id].cached = output.prefill_stats.num_cached_tokens
        # The class's own method, not the one that the connector wraps for an in-process engine:
        # this loop goes on stepping while saves last, as that of `vllm serve` does.
        EngineCore.post_step(self, executed)

    def run(self, until=None):
        for _ in range(30_000):
            if until() if until else not (self.scheduler.has_requests() or self.batch_queue):
                return
            self.turn()
        requests = self.scheduler.requests.values()
        states = [(r.status.name, r.num_computed_tokens, r.num_tokens) for r in requests]
        free = self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        raise AssertionError(f"the engine is stuck, with {free} blocks free: {states}")

    def ask(self, tokens, max_tokens=4, **fields):
        request = self.add(tokens, max_tokens, **fields)
        self.run()
        assert request.num_output_tokens == max_tokens
        return request

    def assert_nothing_held(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1
        assert all(block.ref_cnt == 0 for block in pool.blocks[1:])

    def shutdown(self):
        self.model_executor.shutdown()
        self.scheduler.shutdown()


def finish(node, *engines):
    for engine in engines:
        engine.run()
        engine.assert_nothing_held()
    eventually(lambda: node.status()["leased_bytes"] == 0)


def lookups_are_answered(node):
    """Wait until the node has replied to all lookups, since a late request would be overtaken."""
    node.status()
