"""The connector in vLLM's scheduler: it tells the store scheduler what the engine is doing."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakSet

from ascend_store.core.errors import UnsupportedError
from ascend_store.core.reasons import Reason
from ascend_store.core.shards import ShardMap
from ascend_store.core.specs import Kind
from ascend_store.engines.vllm.blocks import EngineBlocks, final_tokens
from ascend_store.engines.vllm.groups import Pooled
from ascend_store.engines.vllm.messages import Handshake, Step
from ascend_store.engines.vllm.scopes import Scopes
from ascend_store.pool.index_client import IndexClient
from ascend_store.scheduler.saves import Saving
from ascend_store.scheduler.store_scheduler import Prompt, StoreScheduler
from ascend_store.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request

_MAX_IDLE_OFFERS = 1000
"""vLLM admits a load only beside the blocks that it has reserved for other requests, which may be
queued behind this one. If an idle engine has turned down so many hits in a row, let it compute."""


class SchedulerSide:
    def __init__(
        self,
        config: "VllmConfig",
        settings: Settings,
        pooled: Pooled,
        manager: "KVCacheManager",
        handshakes: Iterable[Handshake],
    ) -> None:
        ranks = sorted(handshakes, key=lambda handshake: handshake.shard)
        if [rank.shard for rank in ranks] != list(range(config.parallel_config.world_size)):
            raise UnsupportedError("not every worker has told the pool its layout")
        self.blocks = EngineBlocks(manager, pooled)
        self._pool = IndexClient(settings)
        shards = ShardMap([rank.layout for rank in ranks])
        self.store = StoreScheduler(pooled.spec, shards, self._pool, self.blocks)

        role = config.kv_transfer_config.kv_role
        announce = partial(self._pool.describe, str(config.model_config.served_model_name), role)
        announce(None)
        layers = {name: fields for rank in ranks for name, fields in rank.layers.items()}
        self.scopes = Scopes(config, settings, self.store, layers, announce)
        self.check_weights: Callable[[], None] = lambda: None
        """Set by `EngineWatch`. Called only where the engine is about to use its weights."""

        saves_prompts, saves_output = role != "kv_consumer", settings.save_decode_cache
        self._saving = Saving(
            saves_prompts, saves_prompts if saves_output is None else saves_output
        )
        self._has_states = any(group.kind is Kind.STATE for group in pooled.spec.groups)
        # Data-parallel peers step together, so there one engine's wait would be everyone's.
        self._may_wait = config.parallel_config.data_parallel_size == 1
        self._requests: dict[str, Request] = {}
        self._num_local: dict[str, int] = {}  # from a match until the request's first step
        self._bypassed: set[str] = set()
        self._running: set[str] = set()
        self._num_idle_offers = 0
        self.loaded: WeakSet[Request] = WeakSet()
        """Requests that have blocks for a load of ours, and have yet to run."""

    def on_new_request(self, request: "Request") -> None:
        self._requests[request.request_id] = request
        if (prompt := self._prompt(request)) is not None:
            self.store.arrive(prompt)

    def match(self, request: "Request", num_local: int) -> int | None:
        self.check_weights()
        self._requests[request.request_id] = request
        self._num_local[request.request_id] = num_local
        if request in self.loaded:
            # Its load was undone, yet vLLM has it at the head of the requests that hold blocks. If
            # it found no room there it would block those for ever. This sends it back to the queue.
            self.loaded.remove(request)
            return None
        if (prompt := self._prompt(request)) is None:
            self.store.finish(request.request_id, 0)
            self._bypassed.add(request.request_id)
            return 0
        self._bypassed.discard(request.request_id)
        if self._num_idle_offers > _MAX_IDLE_OFFERS:
            prompt = prompt._replace(may_load=False)
        if (match := self.store.match(prompt, num_local)) is None:
            return None
        if match.num_tokens and not (self._running or self.loaded or len(self.store.ledger)):
            self._num_idle_offers += 1
        if self._has_states and self._saving.prompt:
            # vLLM ends a chunk there, which is the only way to get a state in mid-prompt.
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, match.fork)
        return match.num_tokens

    def admit(self, request: "Request", num_external: int) -> None:
        request_id, self._num_idle_offers = request.request_id, 0
        num_local = self._num_local.get(request_id, 0)
        if request_id in self._bypassed:
            self._bypassed.remove(request_id)
            longest = self.store.spec.longest_hit(request.num_tokens)
            self.store.count_miss(Reason.BYPASSED, longest - num_local)
        if num_external:
            self.loaded.add(request)
        self.scopes.engine_has_kv = True
        self.store.admit(
            request_id,
            num_external,
            partial(self.blocks.targets, request),
            partial(self.blocks.sources, request),
            self._saving,
            request.shared_prefix_boundary if self._has_states else 0,
        )

    def step(self, output: "SchedulerOutput") -> Step:
        scheduled = output.num_scheduled_tokens
        if scheduled:
            self.check_weights()
        for request_id in output.preempted_req_ids or ():
            self._running.discard(request_id)
            if request_id not in self._num_local:  # after a reset it may be back already
                self.store.preempt(request_id)
        for request_id, num_tokens in scheduled.items():
            request = self._requests[request_id]
            if request_id in self._num_local:
                self._first_step(request, output)
            # Scheduled tokens past the request's own are drafts, or samples yet to come.
            end = min(request.num_computed_tokens + num_tokens, request.num_tokens)
            self.store.advance(request_id, end)
        return Step(self.store.take_jobs(), self._may_wait and not self._running)

    def finish(self, request: "Request") -> None:
        # A drafter of several modules redoes its last few tokens in the step after.
        unsettled = max(0, self.store.spec.lookahead - 1)
        self.store.finish(request.request_id, final_tokens(request) - unsettled)
        self._requests.pop(request.request_id, None)
        self._num_local.pop(request.request_id, None)
        self._bypassed.discard(request.request_id)
        self._running.discard(request.request_id)

    def close(self) -> None:
        self._pool.close()

    def _first_step(self, request: "Request", output: "SchedulerOutput") -> None:
        num_local = self._num_local.pop(request.request_id)
        self._running.add(request.request_id)
        self.loaded.discard(request)
        start, spec = request.num_computed_tokens, self.store.spec
        # vLLM does not tell us of a hit of its own that ends inside the first block.
        stale = self.scopes.engine_kv_is_stale and (num_local or start % spec.alignment)
        # Another connector loads it during this step, and tells of a failure only afterwards.
        unconfirmed = output.has_sync_kv_loads and start > num_local
        if stale or unconfirmed:
            self.store.preempt(request.request_id)
        if (lora := request.lora_request) is not None and lora.load_inplace:
            self.scopes.adapters.forget(lora.lora_int_id)
            self.scopes.adapters.content(lora)

    def _prompt(self, request: "Request") -> Prompt | None:
        if (scope := self.scopes.of(request)) is None:
            return None
        return Prompt(
            request.request_id,
            scope,
            request.block_hashes,
            request.num_tokens,
            request.num_prompt_tokens,
            may_load=not request.skip_reading_external_kv,
        )
