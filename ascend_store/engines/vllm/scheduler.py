"""The connector in vLLM's scheduler: it tells the store scheduler what the engine is doing."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakSet

from ascend_store.core.errors import UnsupportedError
from ascend_store.core.namespace import Namespace
from ascend_store.core.pages import Tier
from ascend_store.core.reasons import Reason
from ascend_store.core.shard_map import ShardMap
from ascend_store.core.specs import Kind
from ascend_store.engines.vllm.blocks import EngineBlocks, final_tokens
from ascend_store.engines.vllm.command_line import served_names
from ascend_store.engines.vllm.features.disagg import (
    DisaggRequests,
    Params,
    is_remote_prefill,
    max_offload_tokens,
)
from ascend_store.engines.vllm.features.hints import read_hint
from ascend_store.engines.vllm.identity.namespace_fields import engine_fields, hashing
from ascend_store.engines.vllm.identity.namespace_manager import NamespaceManager
from ascend_store.engines.vllm.invalidation.invalidator import CacheInvalidator
from ascend_store.engines.vllm.kv_layout.groups import StoredGroups
from ascend_store.engines.vllm.kv_layout.parallel import context_of, engine_name, public_name
from ascend_store.engines.vllm.metadata import ConnectorMetadata, Handshake
from ascend_store.engines.vllm.options import ConnectorOptions
from ascend_store.engines.vllm.versions import Ability, has, release
from ascend_store.features.disagg.scheduler import DecodeWait, DisaggScheduler
from ascend_store.features.kv_events.tracker import KVEventTracker
from ascend_store.pool_client.lookup_client import NodeLookupClient
from ascend_store.protocol.hints import Hint
from ascend_store.scheduler.request import RequestInfo
from ascend_store.scheduler.save_plan import SavePolicy
from ascend_store.scheduler.store_scheduler import StoreScheduler
from ascend_store.storage.tier_config import direct_driver

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.request import Request

    from ascend_store.engines.vllm.features.kv_events import KVEventPublisher

_STATS_INTERVAL_S = 1.0
_YIELD_S = 0.001
"""An engine that spins through empty steps would keep the GIL from the threads that hash."""


class ConnectorScheduler:
    def __init__(
        self,
        config: "VllmConfig",
        options: ConnectorOptions,
        pooled: StoredGroups,
        core: "EngineCore",
        handshakes: Iterable[Handshake],
    ) -> None:
        ranks = sorted(handshakes, key=lambda handshake: handshake.rank)
        if [rank.rank for rank in ranks] != list(range(config.parallel_config.world_size)):
            raise UnsupportedError("not every worker has told the pool its layout")
        manager = core.scheduler.kv_cache_manager
        self.blocks = EngineBlocks(manager, pooled)
        self._pool = NodeLookupClient(options.settings, engine_name(config))
        shards = ShardMap(pooled.spec, [rank.layout for rank in ranks], context_of(config))
        self.store = StoreScheduler(pooled.spec, shards, self._pool, self.blocks)

        self.events: KVEventPublisher | None = None
        if has(Ability.KV_EVENTS) and core.scheduler.enable_kv_cache_events:
            from ascend_store.engines.vllm.features import kv_events

            in_backend = shards.spans_nodes or direct_driver(options.settings) is not None
            farthest = Tier.BACKEND if in_backend else Tier.DISK
            self.store.catalog = KVEventTracker(pooled.spec, farthest, time.monotonic)
            self.events = kv_events.KVEventPublisher(
                self.store.catalog, manager, pooled, in_backend
            )

        models = served_names(config)

        def announce(namespace: Namespace | None) -> None:
            spec, profile = pooled.spec, None
            if namespace is not None:
                profile = namespace.profile(spec, shards.listing, hashing(core, spec), models)
            self._pool.describe(
                models[0],
                config.kv_transfer_config.kv_role,
                namespace,
                profile,
                public_name(config, options.settings.engine_name),
                follows_removals=self.events is not None,
            )

        announce(None)
        layers = {name: fields for rank in ranks for name, fields in rank.layers.items()}
        fields = engine_fields(config, layers) | ranks[-1].model  # the last stage has the drafter
        self.scopes = NamespaceManager(config, options.settings, self.store, fields, announce)
        # `EngineWatch` sets these four, which need the engine itself.
        self.check_weights: Callable[[], None] = lambda: None
        self.poll_digests: Callable[[], None] = lambda: None
        self.unreserve: Callable[[Request], None] = lambda request: None
        self.undo_load: Callable[[Request], None] = lambda request: None

        self.invalidations = CacheInvalidator(
            core.scheduler, self.store, self._pool, self.scopes.own_caches
        )
        self._loads, self._saving = options.loads, options.saving
        self.follows_another = False
        """In a MultiConnector, where the first child with a hit serves the request."""
        self._has_states = any(group.kind is Kind.STATE for group in pooled.spec.groups)
        # Data-parallel peers step together, so there one engine's wait would be everyone's.
        self._may_wait = config.parallel_config.data_parallel_size == 1
        self._exchange: DisaggRequests | None = None
        if options.settings.handover:
            handovers = DisaggScheduler(
                self._pool, options.settings.handover_timeout, time.monotonic
            )
            role = config.kv_transfer_config.kv_role
            self._exchange = DisaggRequests(handovers, role, self.store.ledger)
            if self._may_wait:
                self._exchange.rest_while_waiting(core)
        self._requests: dict[str, Request] = {}
        self._num_local: dict[str, int] = {}  # from a match until the request's first step
        self._matched: set[str] = set()  # in this step
        self._bypassed: dict[str, Reason] = {}
        self._awaits_digest = False  # whether a request was held back for one in this step
        self._hints: dict[str, Hint | None] = {}
        self.loaded: WeakSet[Request] = WeakSet()
        """Requests that have blocks for a load of ours, and have yet to run."""
        self._counted: Counter[str] = Counter()
        self.next_count = 0.0

    def may_load(self, request: "Request") -> bool:
        # The child before us brings all of that prompt, and should not wait for our hit.
        handed_over = self.follows_another and is_remote_prefill(request)
        skips = release().get(request, "skip_reading_external_kv")
        return self._loads and not skips and not handed_over

    def on_new_request(self, request: "Request") -> None:
        self._requests[request.request_id] = request
        self._note_media(request)
        if (prompt := self._prompt(request)) is not None:
            self.store.arrive(prompt)

    def match(self, request: "Request", num_local: int) -> int | None:
        self.check_weights()
        self._requests[request.request_id] = request
        self._num_local[request.request_id] = num_local
        self._matched.add(request.request_id)
        self.invalidations.start_afresh(request)
        if request in self.loaded:
            # Its load was undone, yet vLLM keeps blocks reserved for it, and has it ahead of the
            # requests that hold some. Short of blocks, each would wait for the other for ever.
            # An answer of None sends it back to the ordinary queue.
            self.loaded.remove(request)
            self.unreserve(request)
            release().heed_connector_again(request)
            return None
        self._note_media(request)  # a streaming session gains items
        if (prompt := self._prompt(request)) is None:
            self.store.finish(request.request_id, 0)
            is_pending = self.scopes.is_pending(request)
            if is_pending and self.scopes.should_wait(request):
                self._awaits_digest = True
                return None
            self._close_wait(request)
            self._bypassed[request.request_id] = Reason.HASHING if is_pending else Reason.BYPASSED
            return None if self.invalidations.holds_back_requests else 0
        self._bypassed.pop(request.request_id, None)
        match = self.store.match(prompt, num_local)
        if match is None or self.invalidations.holds_back_requests:
            return None
        if self._has_states and self._saving.prompt:
            # vLLM ends a chunk there, which is the only way to get a state in mid-prompt.
            cap = self._saving_of(request).max_tokens
            point = self.store.spec.align(cap) if 0 < cap < prompt.num_tokens else match.fork
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, point)
        return match.num_tokens

    def admit(self, request: "Request", num_external: int) -> None:
        request_id = request.request_id
        num_local = self._num_local.get(request_id, 0)
        if (reason := self._bypassed.pop(request_id, None)) is not None:
            hint = self._hint(request)
            self.store.bypass(request_id, request.num_tokens, num_local, hint, reason)
        else:
            self.invalidations.has_used_pool = True
        if num_external:
            self.loaded.add(request)
        self.scopes.own_caches.admit(request)
        self.store.admit(
            request_id,
            num_external,
            partial(self.blocks.targets, request),
            partial(self.blocks.sources, request),
            self._saving_of(request),
            request.shared_prefix_boundary if self._has_states else 0,
        )

    def step(self, output: "SchedulerOutput") -> ConnectorMetadata:
        if self._exchange is not None:
            self._exchange.step()
        scheduled = output.num_scheduled_tokens
        if scheduled:
            self.check_weights()
        elif len(self.loaded) > 1 and not len(self.store.ledger):
            self._break_deadlock()
        if self._awaits_digest and not scheduled:
            time.sleep(_YIELD_S)
        self._awaits_digest = False
        for request_id in output.preempted_req_ids or ():
            if request_id not in self._num_local:  # after a reset it may be back already
                self.store.preempt(request_id)
        for request_id in release().starting(output):
            self._first_step(self._requests[request_id], output)
        self._matched.clear()
        with self.blocks.with_checkpoints(release().detached_checkpoints(output)):
            for request_id, num_tokens in scheduled.items():
                request = self._requests[request_id]
                # Scheduled tokens past the request's own are drafts, or samples yet to come.
                end = min(request.num_computed_tokens + num_tokens, request.num_tokens)
                if request_id in self.store.awaiting_keys:
                    self._start_saving(request)
                self.store.advance(request_id, end)
        idle = self._may_wait and not scheduled and self.store.ledger.num_loads > 0
        idle = idle and not any(map(self._is_under_way, self._requests.values()))
        return ConnectorMetadata(
            self.store.take_jobs(), idle, self.scopes.last_stale_load, bool(scheduled)
        )

    def finish(self, request: "Request") -> Params | None:
        # A drafter of several modules redoes its last few tokens in the step after.
        unsettled = max(0, self.store.spec.lookahead - 1)
        self.store.finish(request.request_id, final_tokens(request) - unsettled)
        self._requests.pop(request.request_id, None)
        self._num_local.pop(request.request_id, None)
        self._hints.pop(request.request_id, None)
        self._bypassed.pop(request.request_id, None)
        return self._exchange.finish(request) if self._exchange else None

    def dropped(self, request_id: str) -> None:
        """A scheduler has freed this request's blocks and forgotten it, and has not told us."""
        if (request := self._requests.get(request_id)) is not None:
            self.store.preempt(request_id)
            self.finish(request)

    def take_counts(self) -> dict[str, int]:
        """What the counts have gained. An idle engine may not step again, so it tells at once."""
        now = time.monotonic()
        if now < self.next_count and (self._requests or len(self.store.ledger)):
            return {}
        self.next_count = now + _STATS_INTERVAL_S
        before, self._counted = self._counted, self.store.totals()
        return dict(self._counted - before)

    def take_events(self) -> list[object]:
        if self.events is None:
            return []
        self.store.hear_news()
        return self.events.take()

    def keep_in_touch(self) -> None:
        self.poll_digests()
        self.scopes.namespace()  # which tells the node, once the digests have come
        self._pool.attach()
        self.store.keep_in_touch()
        self.invalidations.apply()

    def drop_adapter(self, number: int) -> None:
        """Requests under way with this adapter go on with whatever the workers load next."""
        self.scopes.adapters.forget(number)
        for request_id, request in self._requests.items():
            if (lora := request.lora_request) is not None and lora.lora_int_id == number:
                self.store.stop_saving(request_id)
                self.scopes.own_caches.adapter_changed(lora)

    def close(self) -> None:
        self._pool.close()

    def _break_deadlock(self) -> None:
        """vLLM reserves too little for the windows of a loaded request's first step, and cannot
        preempt one that has yet to run. So several can wait for each other's blocks for ever.
        """
        requests = self._requests.values()
        if not any(map(self._is_under_way, requests)):
            for request in requests:
                has_tried = request.status.name in ("WAITING", "PREEMPTED")
                if has_tried and request.num_computed_tokens and request in self.loaded:
                    self.undo_load(request)
                    return

    def _is_under_way(self, request: "Request") -> bool:
        """It computes, or another connector loads it: a wait for our loads would hold it up."""
        status: str = request.status.name
        return status == "RUNNING" or (
            status == "WAITING_FOR_REMOTE_KVS" and request not in self.loaded
        )

    def _first_step(self, request: "Request", output: "SchedulerOutput") -> None:
        lora = request.lora_request
        if lora is not None and has(Ability.ADAPTERS) and lora.load_inplace:
            self.drop_adapter(lora.lora_int_id)
            self.scopes.adapters.loaded(lora, time.time_ns())
        if self.invalidations.is_outdated(request):
            self.store.stop_saving(request.request_id, Reason.INVALIDATED)
        num_local = self._num_local.pop(request.request_id, None)
        if num_local is None:
            # A streaming session goes on, perhaps with more media.
            self._note_media(request)
            if self._max_tokens(request) is not None:
                self.store.stop_saving(request.request_id, Reason.MEDIA_UUID)
            return
        start, alignment = request.num_computed_tokens, self.store.spec.alignment
        # We are told of the engine's own hit only in whole blocks.
        own_hit = bool(num_local or start % alignment)
        foreign_hit = start >= num_local + alignment and request not in self.loaded
        self.loaded.discard(request)
        # Of another connector's load within this step, a failure is told only afterwards.
        unconfirmed = start > num_local and request.request_id in self._matched
        unconfirmed = unconfirmed and release().get(output, "has_sync_kv_loads")
        # Until an adapter's digest is known, nobody can tell which content left that hit.
        if own_hit and lora is not None and request.request_id in self.store.awaiting_keys:
            unconfirmed = True
        if self.scopes.own_caches.taint(request, own_hit, foreign_hit) or unconfirmed:
            self.store.stop_saving(request.request_id)

    def _prompt(self, request: "Request") -> RequestInfo | None:
        may_load = self.may_load(request)
        handover = self._exchange.part(request) if self._exchange else None
        if not (may_load or any(self._saving)) or (scope := self.scopes.of(request)) is None:
            return None
        hashes = release().block_hashes(request, self.store.spec.lookahead)
        if (max_tokens := self._max_tokens(request)) is not None:
            hashes = hashes[: max_tokens // self.store.spec.hash_block_size]
        return RequestInfo(
            request.request_id,
            scope,
            hashes,
            request.num_tokens,
            request.num_prompt_tokens,
            may_load,
            request if self.events else None,
            self._hint(request),
            handover,
            cut_by=None if max_tokens is None else Reason.MEDIA_UUID,
        )

    def _close_wait(self, request: "Request") -> None:
        if self._exchange and isinstance(handover := self._exchange.part(request), DecodeWait):
            handover.close()

    def _start_saving(self, request: "Request") -> None:
        """Save a request that began before its digest was known, if that is known by now."""
        if self.invalidations.is_outdated(request):
            self.store.stop_saving(request.request_id, Reason.INVALIDATED)
        elif (prompt := self._prompt(request)) is not None:
            self.invalidations.has_used_pool = True
            sources = partial(self.blocks.sources, request)
            self.store.start_saving(prompt, sources, self._saving_of(request))
        elif not self.scopes.is_pending(request):
            self.store.stop_saving(request.request_id)

    def _note_media(self, request: "Request") -> None:
        """An item that a client has named may reach running requests through vLLM's caches."""
        if self.scopes.media.note(request):
            for other in self._requests.values():
                if other is not request and self.scopes.media.shares_an_asserted_item(other):
                    self.store.stop_saving(other.request_id, Reason.MEDIA_UUID)

    def _max_tokens(self, request: "Request") -> int | None:
        """Return how many of the request's tokens the pool may hold, or None if it may hold all."""
        start = self.scopes.media.first_untrusted_token(request)
        # A drafter's KV for a token depends on the tokens just after it.
        return None if start is None else max(0, start - self.store.spec.lookahead)

    def _saving_of(self, request: "Request") -> SavePolicy:
        caps = (max_offload_tokens(request), self._max_tokens(request))
        cap = min((cap for cap in caps if cap is not None), default=None)
        if cap is None or not any(self._saving):
            return self._saving
        return self._saving._replace(max_tokens=cap) if cap else SavePolicy(False, False)

    def _hint(self, request: "Request") -> Hint | None:
        if request.request_id not in self._hints:
            self._hints[request.request_id] = read_hint(request, self.store.hints)
        return self._hints[request.request_id]
