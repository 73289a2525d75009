"""The node's side of request hints. It keeps a request's pages for a time, releases such keeps, and
has the pages of a finished conversation evicted first.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ascend_store.core.pages import KEY_BYTES
from ascend_store.features.hints.shared_prefixes import SharedPrefixTable
from ascend_store.node.memory.index import unpack
from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.node.memory.retention_set import Retention, RetentionSet
from ascend_store.node.plugins import BackgroundTask, Send
from ascend_store.protocol import wire
from ascend_store.protocol.hints import HONOURED, REFUSED, HintKind, HintMessage, HintRefusal


@dataclass(eq=False, slots=True, kw_only=True)
class _Keep(Retention):
    name: str
    """The name by which a later request can release or replace this keep."""
    last_key: bytes
    """The key at the end of the kept request's tokens. A later request that contains this key is
    the conversation's next turn, and its keep may replace this one. It is empty while the request
    is running.
    """


class NodeHints(BackgroundTask):
    """Carries out the hints in requests on the node: to keep a request's pages for a time, to
    release an earlier keep, and to evict a finished conversation first. The setting `max_keep`
    limits how long a keep lasts.

    `shared_prefixes` must be registered as an observer of the node.
    """

    def __init__(self, memory: MemoryTier, max_keep_s: float, clock: Callable[[], float]) -> None:
        self.shared_prefixes = SharedPrefixTable()
        self._memory, self._max_keep_s, self._clock = memory, max_keep_s, clock
        self._keeps: RetentionSet[_Keep] = memory.retention.keeps

    def tick(self) -> None:
        """Release the keeps whose TTL has run out."""
        if self._keeps:
            for keep in self._keeps.expired(self._clock()):
                self._keeps.release(keep, lazily=True)

    def on_failure(self) -> None:
        """Release every keep when an error has turned off the hints feature, because nothing would
        make the keeps expire while it is off.
        """
        for keep in self._keeps:
            self._keeps.release(keep)

    def on_hint_update(self, client: object, update: wire.HintUpdate, send: Send) -> None:
        """Handle an engine's message with a request's hint, by passing it to `apply`. If an error
        has turned off the hints feature, count the hint as refused instead.
        """
        message, guard = update.message, self._memory.plugins.guards["hints"]
        guard.call_for_client(self.apply, message)
        if message.has_ended and not guard.is_on:
            self._memory.counts[REFUSED + HintRefusal.NO_NODE] += message.hint.num_for_node

    def apply(self, message: HintMessage) -> None:
        """Carry out a request's hint: release earlier keeps, keep the request's pages, or have the
        pages of its finished conversation evicted first.

        An engine sends each hint twice, when it admits the request and when the request ends. So
        that it counts once, only the second message is counted in the metrics.
        """
        hint, counts = message.hint, self._memory.counts
        if not 0 < message.keys_per_page <= wire.MAX_KEYS:
            raise wire.ProtocolError("a malformed hint")
        if hint.releases and not message.has_ended:
            for keep in self._keeps.of_tenant(message.owner.tenant):
                if keep.name in hint.releases:
                    self._keeps.release(keep, lazily=True)
        for name, ttl_s in hint.keeps:
            refusal = self._put_keep(message, name, min(self._max_keep_s, ttl_s))
            if message.has_ended:
                counts[REFUSED + refusal if refusal else HONOURED + HintKind.KEEP] += 1
        if hint.releases and message.has_ended:
            counts[HONOURED + HintKind.RELEASE] += len(hint.releases)
        if hint.is_last_turn and message.has_ended:
            keys, checkpoints = unpack(message.prefix), unpack(message.checkpoints)
            self._memory.demote_conversation(
                keys, message.keys_per_page, checkpoints, self.shared_prefixes.num_shared(keys)
            )
            counts[HONOURED + HintKind.LAST_TURN] += 1

    def _put_keep(self, message: HintMessage, name: str, ttl_s: float) -> HintRefusal | None:
        """Create a keep called `name`, which retains the request's pages for `ttl_s`, and release
        the keeps that it makes redundant. Return the reason if the keep is refused, and otherwise
        None.
        """
        if not self._max_keep_s:
            return HintRefusal.NOT_ALLOWED
        keys = b"".join(keys for keys, _ in message.pages)
        if not wire.count_keys(keys, wire.MAX_KEYS):
            return None
        tenant = message.owner.tenant
        keep = _Keep(
            id=f"{message.request_id.hex()}/{tenant!r}/{name}",
            keys=keys,
            expires_at=self._clock() + ttl_s,
            tenant=tenant,
            name=name,
            # A request that is still running cannot be the earlier turn of another request.
            last_key=message.prefix[-KEY_BYTES:] if message.has_ended else b"",
        )
        superseded = self._superseded_by(keep, message)
        if not self._keeps.has_room(
            more_entries=1 - len(superseded),
            more_keys=keep.num_keys - sum(old.num_keys for old in superseded),
            tenant=tenant,
        ):
            return HintRefusal.TOO_MANY
        if not self._memory.can_retain(tenant, message.pages):
            return HintRefusal.OVER_QUOTA
        self._keeps.put(keep)
        for old in superseded:
            if old.id != keep.id:
                self._keeps.release(old, lazily=True)
        return None

    def _superseded_by(self, keep: _Keep, message: HintMessage) -> list[_Keep]:
        """Return the existing keeps that the new `keep` makes redundant.

        These are the keep that the same request made when it was admitted, and the keeps of the
        conversation's earlier turns that have the same name and would expire no later.
        """
        chain = set(np.frombuffer(unpack(message.prefix), f"V{KEY_BYTES}").tolist())

        def is_superseded(old: _Keep) -> bool:
            is_earlier_turn = message.has_ended and old.last_key in chain and old.name == keep.name
            return old.id == keep.id or (is_earlier_turn and old.expires_at <= keep.expires_at)

        return [old for old in self._keeps.of_tenant(keep.tenant) if is_superseded(old)]
