"""The four classes that SGLang requires of a transfer backend.

`Sender` and `Receiver` adapt a `TransferSession` to SGLang's polling interface.
"""

import hashlib
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from sglang.srt.disaggregation.base.conn import (
    BaseKVBootstrapServer,
    BaseKVManager,
    BaseKVReceiver,
    BaseKVSender,
    KVPoll,
    KVTransferMetric,
)
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel, get_schedule
from sglang.srt.utils.network import NetworkAddress

from ascend_store.engines.patching import Call
from ascend_store.engines.sglang import hooks, scheduler_hooks, server_info
from ascend_store.engines.sglang.disagg import rank_info
from ascend_store.engines.sglang.disagg.bootstrap_server import RoomServer
from ascend_store.engines.sglang.disagg.pool_transport import PoolTransport
from ascend_store.engines.sglang.disagg.rooms import differing_fields
from ascend_store.engines.sglang.disagg.session import (
    ReceiveSession,
    SendSession,
    TransferContext,
    TransferSession,
    Wait,
)
from ascend_store.engines.sglang.identity import namespace_fields as identity
from ascend_store.engines.sglang.identity import weight_tracker
from ascend_store.settings import load_settings

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_current_request: ContextVar[Any] = ContextVar("current_request", default=None)
"""The `Req` for which SGLang is creating a KV sender or receiver, or None at other times."""


@cache
def _patch_queues() -> None:
    """Patch SGLang's prefill and decode queues, so that `_current_request` holds the request for
    which a queue is creating a KV sender or receiver.

    This patches the classes and not their instances. It runs when a queue's constructor creates the
    `Manager`, and nothing refers to that queue yet.
    """
    from sglang.srt.disaggregation.decode import DecodePreallocQueue
    from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue

    def around(create: Call, queue: object, req: Any, *args: object, **kwargs: object) -> Any:
        token = _current_request.set(req)
        try:
            return create(queue, req, *args, **kwargs)
        finally:
            _current_request.reset(token)

    wrap_class = hooks.patcher.wrap_class
    wrap_class(PrefillBootstrapQueue, "PrefillBootstrapQueue.create_sender", around)
    wrap_class(DecodePreallocQueue, "DecodePreallocQueue._create_receiver_and_enqueue", around)


class BootstrapServer(BaseKVBootstrapServer):
    """Runs the room server on the prefill server's bootstrap port."""

    def __init__(self, host: str, port: int) -> None:
        failure_ttl_s = envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get()
        self.close = RoomServer(host, port, load_settings({}).handover_timeout, failure_ttl_s).close


class _AnyPrefillInfo:
    """A stand-in for SGLang's table of prefill servers, which claims to know every server.

    Any data-parallel rank can find a request's room, so a decode server needs no such table.
    """

    def get(self, bootstrap_addr: str) -> object:
        return SimpleNamespace(dp_size=1)


class Manager(BaseKVManager):
    """One rank's state for all transfers. The pool's settings come from the environment."""

    prefill_info_table = _AnyPrefillInfo()
    deferred_bootstrap = None
    """An attribute that SGLang expects on a transfer manager, and that is always None here. Only
    the allocation policy `prefill_complete` uses it, and SGLang refuses that policy with this
    backend.
    """

    def __init__(
        self, args: Any, disaggregation_mode: Any, server_args: Any, is_mla_backend: bool = False
    ) -> None:
        self.kv_args, self._scheduler = args, server_info.find_scheduler()
        settings, parallel, options = load_settings({}), get_parallel(), identity.arguments()
        rank_info.refuse_unsupported(args, settings)
        attached = scheduler_hooks.attach(self._scheduler)
        self.weights, self.generations = attached.weights, attached.generations
        if hooks.TRANSFER_REQUESTS.fits:
            _patch_queues()
        self.decode_epoch = 0
        """On a prefill server, the highest epoch that any decode server has reported."""
        groups = rank_info.find_groups(args, is_mla_backend, self._scheduler, settings)
        fields = identity.model_fields()
        self._config_compat_fields = rank_info.config_compat_fields(
            args, is_mla_backend, groups, fields, settings
        )
        transport = PoolTransport(settings, identity.ranks_per_machine())
        self.context = TransferContext(
            parallel.attn_tp_rank,
            parallel.attn_tp_size,
            groups,
            transport,
            settings.handover_timeout,
        )
        leader = options["dist_init_addr"]
        host = NetworkAddress.parse(leader).host if leader else options["host"]
        self.room_server_address = (
            _LOOPBACK.get(host, host),
            options["disaggregation_bootstrap_port"],
        )
        self._is_registering = False
        self.weights.add(self, settings.weights_id)
        if disaggregation_mode.value == "prefill":
            self.generations.sources.append(self)

    def register_to_bootstrap(self) -> None:
        """Do nothing. SGLang's own transfer backends register each prefill rank with the bootstrap
        server here, but in this backend a rank contacts that server separately for each request.
        """

    def submit_prefill_recompute(self, kv_receiver: "Receiver", payload: object) -> None:
        kv_receiver.session.abort("retracted the request, and cannot ask for its prefill again")

    def on_weights_changed(self, state: weight_tracker.WeightState) -> None:
        compat_fields = rank_info.weight_compat_fields(state) | self._config_compat_fields
        self.context.compat_fields, self.context.is_hashing = compat_fields, state.name is None
        for session in list(self.context.sessions) if state.label else ():
            if differing_fields(session.compat_fields, compat_fields):
                session.abort("changed its weights")

    def epochs(self) -> dict[str, int]:
        """Return the highest epoch that any decode server has reported, under the key "decode".

        `Generations` treats a rise as an invalidation, so that this prefill server sends no KV that
        it cached before that epoch.
        """
        return {"decode": self.decode_epoch} if self.decode_epoch else {}

    def adopt(self, epochs: Mapping[str, int]) -> None:
        """Ignore the epochs that other ranks know of, since a P/D transfer uses no namespace."""

    def join(self, session: TransferSession, address: tuple[str, int], room: int | None) -> Any:
        """Make `session` join the room (the rendezvous of one request's ranks) on the prefill
        server at `address`.

        Return the SGLang `Req` that the session transfers, or None if that is unknown.
        """
        if not self._is_registering:
            self._is_registering = True
            self.context.transport.transfer_client.register_for(self.context.groups[0].device)
        if not room:  # to SGLang, 0 means that the first token has not arrived
            session.fail("a request needs a bootstrap_room other than 0")
            return None
        request, prompt = _current_request.get(), ""
        if request is not None and request.multimodal_inputs is None:
            prompt = hashlib.sha256(np.array(request.origin_input_ids, np.int64).data).hexdigest()
        epoch = 0 if request is None else self.generations.epoch_of(request)
        session.join(address, room, prompt, self.weights.has_old_kv, epoch)
        return request

    def block_ids(self, pages: object, states: Sequence[Any] | None, first: object) -> list[object]:
        """Return a request's block ids as a list with one entry for each `BufferGroup`.

        The order is: the KV `pages`, then each kind of state in `states` (such as Mamba's), then
        `first`, which locates the first output token.
        """
        kinds = self.kv_args.state_types
        given = zip(kinds, states or [None] * len(kinds), strict=True)
        rows = [ids and ids[:1] if kind.value == "dsa_tail" else ids for kind, ids in given]
        return [pages, *rows, first]

    def mark_writes(self, forward_done: Any) -> Wait:
        """Return a function that blocks until the device has finished writing a request's blocks.

        It waits for the work queued on the device so far, and for the event `forward_done` if that
        is given.
        """
        wait_for_stream = self.context.groups[0].device.mark()

        def wait() -> None:
            wait_for_stream()
            if forward_done is not None:
                forward_done.synchronize()

        return wait

    def record_forward(self) -> Any:
        """Return a device event that completes once the forward passes launched so far have ended.

        Return None on a CPU, or if the scheduler does not overlap its steps with forward passes.
        """
        if not get_schedule().launches_before_result or self._scheduler.device == "cpu":
            return None
        event = self._scheduler.device_module.Event(blocking=True)  # So that waiting does not spin.
        event.record(self._scheduler.forward_stream)
        return event


class _SessionHandle:
    """The part of SGLang's interface that senders and receivers have in common."""

    session: TransferSession
    bootstrap_room: int

    def failure_exception(self) -> NoReturn:
        reason = self.session.reason
        self.session.abort("failed on another rank")
        raise KVTransferError(self.bootstrap_room, self.session.reason, not reason)

    def clear(self) -> None:
        self.session.close()

    def abort(self) -> None:
        self.session.abort()

    def _poll(self, pending_state: int) -> int:
        if self.session.has_failed:
            return int(KVPoll.Failed)
        return int(KVPoll.Success) if self.session.has_succeeded else pending_state


class Sender(_SessionHandle, BaseKVSender):
    """Sends one request's KV from a prefill rank."""

    session: SendSession

    def __init__(
        self,
        mgr: Manager,
        bootstrap_addr: str,
        bootstrap_room: int,
        req_has_disagg_prefill_dp_rank: bool = False,
    ) -> None:
        self.kv_mgr, self.bootstrap_room = mgr, bootstrap_room
        self._aux_index: int | None = None
        self._next_send_wait_event: Any = None
        """A device event that the next `send` must wait for, or None. SGLang sets it when a forward
        pass may still be writing the blocks to be sent.
        """
        wait_s = envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get()
        self.session = SendSession(mgr.context, wait_s, self)
        mgr.join(self.session, mgr.room_server_address, bootstrap_room)

    def init(self, num_kv_indices: int, aux_index: int | None = None) -> None:
        self._aux_index = aux_index

    def pop_decode_prefix_len(self) -> int:
        return self.session.paired.ready.num_cached_tokens if self.session.paired else 0

    def send(
        self,
        kv_indices: object,
        state_indices: Sequence[Any] | None = None,
        num_kv_tokens: int | None = None,
    ) -> None:
        is_last = state_indices is not None
        block_ids = self.kv_mgr.block_ids(
            kv_indices, state_indices, self._aux_index if is_last else None
        )
        forward_done, self._next_send_wait_event = self._next_send_wait_event, None
        self.session.send(block_ids, self.kv_mgr.mark_writes(forward_done), is_last)

    def poll(self) -> int:
        if (paired := self.session.paired) and paired.epoch > self.session.epoch:
            self.kv_mgr.decode_epoch = max(self.kv_mgr.decode_epoch, paired.epoch)
        if self.session.has_begun:
            return self._poll(KVPoll.Transferring)
        return self._poll(KVPoll.WaitingForInput if self.session.paired else KVPoll.Bootstrapping)

    def get_transfer_metric(self) -> Any:
        return KVTransferMetric(
            transfer_latency_s=self.session.busy_s, transfer_total_bytes=self.session.num_bytes
        )


class Receiver(_SessionHandle, BaseKVReceiver):
    """Receives one request's KV on a decode rank."""

    session: ReceiveSession
    require_staging = False

    def __init__(self, mgr: Manager, bootstrap_addr: str, bootstrap_room: int) -> None:
        self.kv_mgr, self.bootstrap_room = mgr, bootstrap_room
        self._state: int = KVPoll.Bootstrapping
        self._request: Any = None
        wait_s = envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()
        self.session = ReceiveSession(mgr.context, wait_s, self)
        try:
            address = NetworkAddress.parse(bootstrap_addr)
        except ValueError as error:
            self.session.fail(f"bad bootstrap_host or bootstrap_port: {error}")
        else:
            self._request = mgr.join(self.session, (address.host, address.port), bootstrap_room)

    def init(self, prefill_dp_rank: int) -> None:
        self._state = KVPoll.WaitingForInput

    def send_metadata(
        self,
        kv_indices: object,
        aux_index: int | None = None,
        state_indices: Sequence[Any] | None = None,
        decode_prefix_len: int | None = None,
        destination: object = None,
    ) -> None:
        """Announce the blocks that will receive the KV.

        `destination` is ignored. It is always the device, since the manager offers no other.
        """
        self._state = KVPoll.Transferring
        block_ids = self.kv_mgr.block_ids(kv_indices, state_indices, aux_index)
        # The last step of a request that has just ended may still write to these blocks.
        wait = self.kv_mgr.mark_writes(self.kv_mgr.record_forward())
        self.session.expect(block_ids, decode_prefix_len or 0, wait)

    def poll(self) -> int:
        state = self._poll(self._state)
        if paired := self.session.paired:  # this server may later save the KV that it receives
            self.kv_mgr.weights.has_loaded = True
            self.kv_mgr.weights.has_old_kv |= paired.has_old_kv
            if paired.is_hashing or paired.epoch < self.session.epoch:
                self._keep_out_of_cache()
        return state

    def _keep_out_of_cache(self) -> None:
        """Keep the received KV from being reused by other requests or saved to the pool.

        This marks the SGLang request so that its KV is not cached. If that request is unknown, it
        instead marks the server's whole cache as holding KV of earlier weights, which stops all
        saves.
        """
        if self._request is None:
            self.kv_mgr.weights.has_old_kv = True
        else:
            self._request.skip_radix_cache_insert = True
