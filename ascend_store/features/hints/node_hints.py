"""What requests wish for their pages, as far as the operator allows. A state machine."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ascend_store.core.pages import KEY_BYTES
from ascend_store.features.hints.shared_prefixes import SharedPrefixTable
from ascend_store.node.memory.index import unpack
from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.node.plugins import BackgroundTask, Send
from ascend_store.protocol import wire
from ascend_store.protocol.hints import HONOURED, REFUSED, HintKind, HintMessage, HintRefusal

MAX_KEEPS = 4096
MAX_KEYS = 1 << 19
"""Of all keeps together. One tenant may have half of each limit."""
_CHECK_INTERVAL_S = 0.25
_LIFTS_PER_TURN = 4
_KEEP = "keep/"


@dataclass(slots=True)
class _Keep:
    name: str
    last_key: bytes
    num_keys: int
    lapses_at: float


@dataclass(slots=True)
class _Keeps:
    """One tenant's."""

    by_id: dict[str, _Keep] = field(default_factory=dict)
    num_keys: int = 0


class NodeHints(BackgroundTask):
    """Carries out keeps, releases and last-turn hints. `shared_prefixes` must observe the node."""

    def __init__(self, memory: MemoryTier, max_keep_s: float, clock: Callable[[], float]) -> None:
        self.shared_prefixes = SharedPrefixTable()
        self._memory, self._max_keep_s, self._clock = memory, max_keep_s, clock
        self._tenants: dict[str, _Keeps] = {}
        self._ended: dict[str, None] = {}
        """The pins that the memory has yet to lift."""
        self._next_check = 0.0

    @property
    def has_more(self) -> bool:
        return bool(self._ended)

    def tick(self) -> None:
        if self._tenants and (now := self._clock()) >= self._next_check:
            self._next_check = now + _CHECK_INTERVAL_S
            for tenant in list(self._tenants):
                self._end(tenant, lambda keep: keep.lapses_at <= now)
        for _ in range(min(len(self._ended), _LIFTS_PER_TURN)):
            self._memory.set_pins(self._ended.popitem()[0], {}, gives_way=True)

    def on_failure(self) -> None:
        """Lift every keep. This asks the memory, since it runs after a failure of this class."""
        for pin_id in self._memory.pin_ids(_KEEP):
            self._memory.set_pins(pin_id, {}, gives_way=True)

    def on_hint_update(self, client: object, message: wire.HintUpdate, send: Send) -> None:
        """Carry out a request's hint. While the feature is off, count the hint as refused."""
        notice, guard = message.message, self._memory.plugins.guards["hints"]
        guard.call_for_client(self.apply, notice)
        if notice.has_ended and not guard.is_on:
            self._memory.counts[REFUSED + HintRefusal.NO_NODE] += notice.hint.num_for_node

    def apply(self, notice: HintMessage) -> None:
        """Carry out a hint, at its request's admission or end. Only the end is counted."""
        hint, tenant, counts = notice.hint, notice.owner.tenant, self._memory.counts
        if not 0 < notice.keys_per_page <= wire.MAX_KEYS:
            raise wire.ProtocolError("a malformed hint")
        if hint.releases and not notice.has_ended:
            self._end(tenant, lambda keep: keep.name in hint.releases)
        for name, seconds in hint.keeps:
            refusal = self._keep(notice, name, min(self._max_keep_s, seconds))
            if notice.has_ended:
                counts[REFUSED + refusal if refusal else HONOURED + HintKind.KEEP] += 1
        if hint.releases and notice.has_ended:
            counts[HONOURED + HintKind.RELEASE] += len(hint.releases)
        if hint.is_last_turn and notice.has_ended:
            keys, checkpoints = unpack(notice.prefix), unpack(notice.checkpoints)
            self._memory.demote_conversation(
                keys, notice.keys_per_page, checkpoints, self.shared_prefixes.num_shared(keys)
            )
            counts[HONOURED + HintKind.LAST_TURN] += 1

    def _keep(self, notice: HintMessage, name: str, seconds: float) -> HintRefusal | None:
        if not self._max_keep_s:
            return HintRefusal.NOT_ALLOWED
        tenant, pin_id = notice.owner.tenant, f"{_KEEP}{notice.request_id.hex()}/{name}"
        keys = b"".join(keys for keys, _ in notice.pages)
        if not (num_keys := wire.count_keys(keys, wire.MAX_KEYS)):
            return None
        lapses_at, own = self._clock() + seconds, self._tenants.get(tenant, _Keeps())
        chain = set(np.frombuffer(unpack(notice.prefix), f"V{KEY_BYTES}").tolist())
        before = own.by_id.get(pin_id)

        def is_replaced(keep: _Keep) -> bool:
            """Its own from its admission, or an earlier turn's, which this one goes on from."""
            is_earlier = notice.has_ended and keep.last_key in chain and keep.name == name
            return keep is before or (is_earlier and keep.lapses_at <= lapses_at)

        replaced = [keep for keep in own.by_id.values() if is_replaced(keep)]
        more_keeps = 1 - len(replaced)
        more_keys = num_keys - sum(keep.num_keys for keep in replaced)
        for group, parts in (([own], 2), (list(self._tenants.values()), 1)):
            if (
                sum(len(each.by_id) for each in group) + more_keeps > MAX_KEEPS // parts
                or sum(each.num_keys for each in group) + more_keys > MAX_KEYS // parts
            ):
                return HintRefusal.TOO_MANY
        if not self._memory.can_pin(tenant, notice.pages):
            return HintRefusal.OVER_QUOTA
        self._end(tenant, is_replaced)
        self._ended.pop(pin_id, None)
        self._memory.set_pins(pin_id, {notice.owner: keys}, gives_way=True)
        # Until its request has ended, a keep is no earlier turn of any other request.
        last_key = notice.prefix[-KEY_BYTES:] if notice.has_ended else b""
        own.by_id[pin_id] = _Keep(name, last_key, num_keys, lapses_at)
        own.num_keys += num_keys
        self._tenants[tenant] = own
        return None

    def _end(self, tenant: str, test: Callable[[_Keep], bool]) -> None:
        if (own := self._tenants.get(tenant)) is None:
            return
        for pin_id in [pin_id for pin_id, keep in own.by_id.items() if test(keep)]:
            own.num_keys -= own.by_id.pop(pin_id).num_keys
            self._ended[pin_id] = None
        if not own.by_id:
            del self._tenants[tenant]
