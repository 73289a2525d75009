"""Implements vLLM's connector interface, and delegates to the scheduler side or the worker side."""

import logging
from typing import TYPE_CHECKING, Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.platforms import current_platform

from ascend_store.core.errors import SettingsError
from ascend_store.core.pages import Tier
from ascend_store.engines.patching import caller
from ascend_store.engines.vllm import config_checks
from ascend_store.engines.vllm.ascend.model_runner import AscendHooks
from ascend_store.engines.vllm.features.disagg import prefill_reply_without_pool
from ascend_store.engines.vllm.hooks import engine_core, spin_wait
from ascend_store.engines.vllm.hooks.idle import IdleHooks
from ascend_store.engines.vllm.kv_layout.groups import (
    StoredGroups,
    stored_groups,
    why_backends_allow_no_hits,
    why_no_hits,
)
from ascend_store.engines.vllm.metadata import ConnectorMetadata, Handshake, WorkerOutcomes
from ascend_store.engines.vllm.options import check_backend, failed_load_consequence, read_options
from ascend_store.engines.vllm.patches import new_patcher
from ascend_store.engines.vllm.placement import find_placement
from ascend_store.engines.vllm.request_params import Params
from ascend_store.engines.vllm.scheduler import ConnectorScheduler
from ascend_store.engines.vllm.versions import Ability, check_installed, has, release
from ascend_store.engines.vllm.worker import ConnectorWorker, rpc_handshake

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request

    from ascend_store.engines.vllm.stats import ConnectorStats, PromMetrics

logger = logging.getLogger(__name__)

# The `CacheHitSource` for each tier. vLLM has none for a remote store: its `p2p` means another
# engine's memory.
_HIT_SOURCES = {Tier.MEMORY: "host", Tier.DISK: "disk", Tier.BACKEND: "external_unspecified"}
_Base: Any = release().connector_base()


class AscendPoolConnector(AscendHooks, _Base):
    """Passes vLLM's calls to a `ConnectorScheduler` or a `ConnectorWorker`, by its role.

    The scheduler side is built at the handshake, and the worker side when the caches are
    registered. Neither is built for a model that can have no hits.
    """

    def __init__(
        self, vllm_config: "VllmConfig", role: KVConnectorRole, kv_cache_config: "KVCacheConfig"
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_through_vllm()
        transfer = self._kv_transfer_config
        self._options = read_options(transfer)
        self._settings = self._options.settings
        # A MultiConnector gives each child a config that names only that child, and no reference
        # to itself, so only the call stack leads to it. It builds its children in order.
        parent = caller(MultiConnector)
        engine_config = vllm_config if parent is None else parent._vllm_config
        config_checks.check_config(engine_config)
        if parent is not None and self._settings.handover:
            # vLLM's engine crashes if two children return the same key in `kv_transfer_params`.
            raise SettingsError(
                "setting 'handover' is refused in a MultiConnector, where another child may "
                "return the same kv_transfer_params: use this connector on its own"
            )
        self._position = len(parent._connectors) if parent is not None else 0
        self._scheduler: ConnectorScheduler | None = None
        self._worker: ConnectorWorker | None = None
        self._core_hooks: engine_core.EngineCoreHooks | None = None
        self._cache_config = release().cache_config(vllm_config, kv_cache_config)
        obstacle = why_no_hits(vllm_config, self._cache_config)
        self._stored = None if obstacle else stored_groups(vllm_config, self._cache_config)
        if role is not KVConnectorRole.SCHEDULER:
            config_checks.check_layers(engine_config)
            release().patch_worker()
            return
        for note in check_installed() + self._options.notes + check_backend(self._settings):
            logger.warning("%s", note)
        if obstacle:
            logger.warning("the pool is not used: %s", obstacle)
            return
        # vLLM reads the policy right after this. With Mamba, vllm-ascend allows only `fail`, since
        # vLLM cannot resume such a model from a failed block. The pool fails a load as a whole,
        # before its request has run, so `patch_engine` recomputes it under either policy.
        must_use_fail_policy = (
            current_platform.device_type == "npu" and vllm_config.model_config.is_hybrid
        )
        transfer.kv_load_failure_policy = (
            "fail" if must_use_fail_policy else self._settings.on_load_failure
        )
        self._patcher = new_patcher()
        engine_core.on_handshake(self._patcher, self._on_handshake)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: "KVTransferConfig") -> object:
        # vLLM calls this while it builds its config, which is the chance to refuse a setting before
        # the weights are loaded.
        _check_settings(kv_transfer_config)
        return super().kv_cache_access(kv_transfer_config)

    @classmethod
    def on_class_lookup(cls) -> None:
        """Check the config that vLLM is building, when vLLM looks up this class by its name.

        That happens before any weights are loaded, so an unsupported engine fails early.
        """
        from vllm.config import VllmConfig

        # The lookup passes only the class's name, and the config is not yet stored anywhere.
        if (config := caller(VllmConfig)) is not None and config.model_config is not None:
            config_checks.check_config(config)
            release().on_class_lookup(config, _check_settings)

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: "KVTransferConfig") -> bool:
        return True

    @property
    def requires_kv_delivery(self) -> bool:
        return False  # a lost save is only a later miss

    @property
    def has_unordered_loads(self) -> bool:
        return False  # a load waits for all work that the engine has queued on the device

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        """Whether this connector allows vLLM's own prefix-cache hit to differ in length between the
        groups of a hybrid model.

        The pool cannot complete such a hit, so this is True only on a decode engine on which this
        connector never loads. A MultiConnector allows such hits only if all of its children do.
        """
        return not self._options.loads and self._kv_transfer_config.kv_role == "kv_consumer"

    @classmethod
    def build_kv_connector_stats(
        cls, data: dict[str, int] | None = None
    ) -> "ConnectorStats | None":
        if not has(Ability.METRICS):
            return None
        from ascend_store.engines.vllm.stats import ConnectorStats

        return ConnectorStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> "PromMetrics | None":
        if not has(Ability.METRICS):
            return None
        from ascend_store.engines.vllm.stats import PromMetrics

        return PromMetrics(*args, **kwargs)

    def shutdown(self) -> None:
        for side in (self._scheduler, self._worker):
            if side is not None:
                side.close()

    # The scheduler side

    def set_xfer_handshake_metadata_pp_aware(self, metadata: object) -> None:
        """Ignore the workers' handshake metadata, which may belong to another child of a
        MultiConnector.

        This empty override is needed because vLLM's default implementation raises under pipeline
        parallelism.
        """

    def _on_handshake(self, core: "EngineCore") -> None:
        """Collect each rank's layout at vLLM's connector handshake, and build the scheduler side.

        The layouts come from an RPC of our own, because vLLM's handshake data loses ranks that
        share a key, as under prefill context parallelism. vLLM repeats the handshake when it wakes
        from sleep, so nothing is built if the scheduler side already exists. Nor is it built if the
        engine can have no hits.
        """
        replies = core.model_executor.collective_rpc(rpc_handshake, args=(self._position,))
        if self._stored is None or self._scheduler is not None:
            return
        handshakes = [reply for reply in replies if reply is not None]
        backends = {layer["backend"] for rank in handshakes for layer in rank.layers.values()}
        if obstacle := why_backends_allow_no_hits(backends):
            logger.warning("the pool is not used: %s", obstacle)
            self._stored = None
            return
        self._start_scheduler_side(core, self._stored, handshakes)

    def _start_scheduler_side(
        self, core: "EngineCore", stored: StoredGroups, handshakes: list[Handshake]
    ) -> None:
        """Build the `ConnectorScheduler`, and apply the patches that serve it."""
        from vllm.v1.engine.core import EngineCoreProc

        in_process = not isinstance(core, EngineCoreProc)
        placement = find_placement(self, core.scheduler.connector)
        self._scheduler = scheduler = ConnectorScheduler(
            config=self._vllm_config,
            options=self._options,
            stored=stored,
            core=core,
            handshakes=handshakes,
            position=self._position,
            placement=placement,
            patcher=self._patcher,
            in_process=in_process,
        )
        release().patch_engine(core, scheduler, self._patcher, placement.is_only_connector)
        self._core_hooks = engine_core.EngineCoreHooks(core, scheduler, self._patcher, in_process)
        IdleHooks(core, scheduler, self._patcher, in_process)
        if scheduler.store.reserve_hits:
            if self._options.loads:
                logger.warning(
                    "a failed load fails its request (on_load_failure is 'fail'), so %s",
                    failed_load_consequence(self._settings),
                )
        elif self._settings.on_load_failure == "fail" and not placement.is_only_connector:
            logger.warning(
                "on_load_failure has no effect, since the MultiConnector's own "
                "kv_load_failure_policy is 'recompute'"
            )

    def on_new_request(self, request: "Request") -> None:
        if self._scheduler is not None:
            self._scheduler.on_new_request(request)

    def may_load_async(self, request: "Request") -> bool:
        return self._scheduler is not None and self._scheduler.may_load(request)

    def get_num_new_matched_tokens(
        self, request: "Request", num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if self._scheduler is None:
            return 0, False
        # Loads are always asynchronous. With a synchronous load, a Mamba state would be loaded
        # incorrectly, and a failure would go unnoticed.
        num_tokens = self._scheduler.match(request, num_computed_tokens)
        return num_tokens, bool(num_tokens)

    def update_state_after_alloc(
        self, request: "Request", blocks: object, num_external_tokens: int
    ) -> None:
        if self._scheduler is not None:
            self._scheduler.admit(request, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: "Request", num_external_tokens: int
    ) -> dict[object, int]:
        if self._scheduler is None or not has(Ability.HIT_SOURCES) or not num_external_tokens:
            return dict(super().get_external_cache_hit_sources(request, num_external_tokens))
        from vllm.v1.metrics.cache_hit_source import CacheHitSource

        tiers = self._scheduler.store.hit_tiers(request.request_id)
        return {CacheHitSource(_HIT_SOURCES[tier]): count for tier, count in tiers.items()}

    def take_events(self) -> list[object]:
        return self._scheduler.take_events() if self._scheduler is not None else []

    def build_connector_meta(self, scheduler_output: "SchedulerOutput") -> ConnectorMetadata:
        if self._scheduler is None:
            return ConnectorMetadata([])
        metadata = self._scheduler.step(scheduler_output)
        spin_wait.on_step(metadata.idle)
        return metadata

    def update_connector_output(self, connector_output: "KVConnectorOutput") -> None:
        if self._scheduler is not None and (meta := connector_output.kv_connector_worker_meta):
            self._scheduler.store.update_from_outcomes(meta.outcomes)

    def request_finished_all_groups(
        self, request: "Request", block_ids: object
    ) -> tuple[bool, Params | None]:
        params = None
        if self._scheduler is not None:
            params = self._scheduler.finish(request)
        elif self._settings.handover:
            params = prefill_reply_without_pool(request, self._kv_transfer_config.kv_role)
        return False, params  # saves hold the blocks that they read, so vLLM may free the rest

    request_finished = request_finished_all_groups

    def get_kv_connector_stats(self) -> "ConnectorStats | None":
        counts = self._scheduler.take_counts() if self._scheduler is not None else None
        return self.build_kv_connector_stats(counts) if counts else None

    def has_pending_block_frees(self) -> bool:
        """Return whether vLLM, which is out of blocks, should wait for saves instead of preempting.

        While it waits, it schedules none of the later running requests. Most saves read the blocks
        of running requests, and waiting for those would free nothing.
        """
        return self._scheduler is not None and self._scheduler.saves_will_free_blocks()

    def has_pending_push_work(self) -> bool:
        """Return whether vLLM must keep stepping without requests, so that saves can finish."""
        return self._scheduler is not None and self._scheduler.store.jobs.num_referenced_blocks > 0

    def reset_cache(self) -> bool:
        """Move this engine to a private namespace, so that it no longer hits its earlier pages.
        Always return True.

        No page is deleted, because other engines share the pages. If the reset is only a part of a
        pause, the engine keeps its namespace.
        """
        if self._scheduler is not None and not (self._core_hooks and self._core_hooks.pausing):
            self._scheduler.namespaces.use_private_namespace("the connector was reset")
        return True

    # The worker side

    def register_kv_caches(self, kv_caches: dict[str, object]) -> None:
        if self._stored is not None:
            self._worker = ConnectorWorker(
                self._vllm_config,
                self._settings,
                self._stored,
                self._cache_config,
                kv_caches,
                self._position,
            )

    def unregister_kv_caches(self) -> None:
        self._wait_for_copies()  # The tensors come back at the same addresses.

    def _wait_for_copies(self) -> None:
        if self._worker is not None:
            self._worker.wait_for_copies()

    def bind_connector_metadata(self, connector_metadata: ConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._worker is not None:
            spin_wait.on_step(connector_metadata.idle)
            self._worker.begin_step(connector_metadata)

    def wait_for_save(self) -> None:
        if self._worker is not None:
            self._worker.start_saves()

    def take_ended_loads(self) -> dict[str, bool]:
        """Return, for each request whose load has ended, whether that load failed."""
        return self._worker.take_ended_loads() if self._worker is not None else {}

    def build_connector_worker_meta(self) -> WorkerOutcomes | None:
        outcomes = self._worker.take_outcomes() if self._worker is not None else []
        return WorkerOutcomes(outcomes) if outcomes else None

    def start_load_kv(self, *args: object, **kwargs: object) -> None:
        """Do nothing, because each step's loads have already started in
        `ConnectorWorker.begin_step`.

        The connector also does no work layer by layer, so vLLM need not split its CUDA graphs.
        """

    wait_for_layer_load = save_kv_layer = start_load_kv


def _check_settings(transfer: "KVTransferConfig") -> None:
    check_backend(read_options(transfer).settings)


def _log_through_vllm() -> None:
    """Route our log records through vLLM's logger.

    vLLM configures only its own logger, so ours would drop everything below a warning.
    """
    our_logger = logging.getLogger("ascend_store")
    if not our_logger.handlers:
        our_logger.parent = logging.getLogger("vllm")
