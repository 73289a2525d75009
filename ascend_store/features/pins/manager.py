"""Applies the replicated pin rules to this node's memory, and fetches the pages of pins."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf

import msgspec

from ascend_store.admin.handlers.context import HandlerContext
from ascend_store.admin.handlers.prompts import dry_run_lookup, fetch_hit, hit_for, key_chain
from ascend_store.admin.handlers.task import Task, Yield
from ascend_store.core.hit_rule import pages_for, pages_for_resume_points
from ascend_store.core.namespace import HashedPrompt
from ascend_store.core.pages import KEY_BYTES, PageOwner
from ascend_store.node.memory.index import unpack
from ascend_store.node.memory.retention_set import Retention, RetentionSet
from ascend_store.node.plugins import BackgroundTask, NodeObserver
from ascend_store.protocol import wire
from ascend_store.utils.backoff import Backoff
from ascend_store.v1 import admin_pb2 as pb

logger = logging.getLogger(__name__)

_SLACK_TOKENS = 128
"""A pin also covers the hits that end up to this many tokens before or after the end of the pinned
prompt.

A chat template closes a system prompt with different tokens when a question follows it. So the
prefix that real requests share rarely ends exactly where the pinned prompt does.
"""
_SLICE_S = 0.002
_MIN_FETCH_BACKOFF_S, _MAX_FETCH_BACKOFF_S = 1.0, 60.0
_FETCH_CHECK_INTERVAL_S = 0.25
_ERROR_RETRY_S = 5.0
"""If the node could not search a lower tier for a pin's absent pages, it tries again within this
time, even if the pin's backoff is longer.

Such lookups fail just after the node has started, for example.
"""


@dataclass(eq=False)
class PinnedChain:
    """A pinned prompt, as hashed for one namespace. A pin has one of these for each namespace that
    it covers.

    The pin retains the prompt's full pages, and also every stored short page and checkpoint near
    the prompt's end. It needs all of the latter because a request's hit ends where earlier requests
    forked, and that position is not known in advance.
    """

    pin_id: str
    hashed: HashedPrompt
    extension: bytes = b""
    """The hashes of the few blocks by which the pin extends its prompt. Real requests may share
    some tokens beyond the pinned prompt before they diverge, and their hits end there. It is empty
    until a lookup has shown such a position.
    """
    hit_ends: tuple[int, ...] = ()
    """Two token positions from the node's latest search for the pinned prompt: where a hit on it
    would end, and where its stored full-attention pages end. The pin retains what a hit at either
    position needs, even if that is far from the prompt's end.
    """

    @property
    def extended(self) -> HashedPrompt:
        """The pinned prompt with the blocks of `extension` appended. Its token count is set just
        past the last block, so that it stands for a longer request that can hit on all of these
        blocks.
        """
        spec, hashes = self.hashed.namespace_info.spec, self.hashed.hashes + self.extension
        num_tokens = len(hashes) // KEY_BYTES * spec.alignment + max(1, spec.lookahead)
        return self.hashed._replace(hashes=hashes, num_tokens=num_tokens)


@dataclass(eq=False, kw_only=True)
class PinEntry(Retention):
    """One pin in the retention table, with its prompt in each namespace that it covers."""

    chains: list[PinnedChain]
    fetch_backoff: Backoff = field(
        default_factory=lambda: Backoff(_MIN_FETCH_BACKOFF_S, _MAX_FETCH_BACKOFF_S)
    )
    ends: list[tuple[bytes, int, bytes]] = field(default_factory=list)
    """For each prompt in `chains`, the three dict keys under which `PinManager._by_end` lists it:
    (salt, length of its keys in bytes, last key). They are kept so that the pin can be removed from
    that index.
    """


class PinManager(NodeObserver, BackgroundTask):
    """Makes the operator's pins take effect on this node. It exempts each pinned prompt's pages
    from eviction, and fetches into memory those that are only in a lower tier.

    It learns of pins by listening to the node's store of replicated rules directly, because only
    the rules in that store include a pin's prompts.
    """

    def __init__(self, context: HandlerContext) -> None:
        self._context, self._memory = context, context.memory
        self._pins: RetentionSet[PinEntry] = self._memory.retention.pins
        self._stale: dict[str, None] = {}
        """The ids of the pins whose keys must be computed again, as an ordered set."""
        self._invalidated: set[str] = set()
        """The namespaces that were invalidated since the last `tick`. An invalidation changes all
        keys in a namespace, so the keys of its pins must be computed again. `tick` finds all such
        pins in one pass, because one command may invalidate a thousand namespaces.
        """
        self._by_end: dict[bytes, dict[int, dict[bytes, PinnedChain]]] = {}
        """An index with which to find the pinned prompts that a lookup's prompt begins with. It
        lists each pinned prompt by the salt of its keys, then by the total length of its keys in
        bytes, and then by its last key.
        """
        self._fetching: Iterator[Yield] = iter(())
        self._fetch_state: Yield | None = None
        """What the generator that fetches the pins' pages last yielded, or None if it has ended."""
        self._checked_at = 0.0
        context.rules.listeners.append(self._memory.plugins.guards["pins"].wrap(self._on_rule))

    @property
    def has_more(self) -> bool:
        return bool(self._stale or self._invalidated) or self._fetch_state is Yield.MORE

    def tick(self) -> None:
        """Do the periodic work for pins. Release the pins that have expired, recompute the page
        keys that are outdated, and advance the fetching of pinned pages from the lower tiers by one
        short step.
        """
        now, stop = self._context.rules.clock(), self._context.clock() + _SLICE_S
        for pin in self._pins.expired(now):
            self._remove(pin.id)
        if abs(now - self._checked_at) > _FETCH_CHECK_INTERVAL_S:
            self._checked_at = now
            if self._fetch_state is None:
                self._fetching = self._fetch_due(now)
        for pin in self._pins if self._invalidated else ():
            if any(chain.hashed.namespace_info.id in self._invalidated for chain in pin.chains):
                self._stale[pin.id] = None
        self._invalidated.clear()
        while self._stale and self._context.clock() < stop:
            with self._drop_pin_on_error(pin_id := next(iter(self._stale))):
                self._update_keys(pin_id)
        self._fetch_state = next(self._fetching, None)

    def on_lookup_answered(
        self, engine: wire.EngineInfo | None, lookup: wire.LookupRequest, found: wire.LookupResult
    ) -> None:
        """If this lookup begins with a pinned prompt, and diverges from earlier lookups shortly
        after it, extend the pin to that position. The hits of later requests will end there.
        """
        if lookup.is_refresh:
            return  # The earlier lookup that it matches is its own.
        salt, fork = lookup.owner.salt, found.num_seen * KEY_BYTES
        for end, chains in self._by_end.get(salt, {}).items():
            if end < fork and (chain := chains.get(lookup.prefix[end - KEY_BYTES : end])):
                step = chain.hashed.namespace_info.spec.alignment
                is_near = found.num_seen * step <= chain.hashed.num_tokens + _SLACK_TOKENS
                # Take the nearest fork, since a repeated request seems to fork at its very end.
                if is_near and fork - end < (len(chain.extension) or inf):
                    chain.extension = (unpack(lookup.prefix[end:fork]) ^ unpack(salt)).tobytes()
                    self._stale[chain.pin_id] = None

    # Applying the rules

    def _on_rule(self, rule: pb.Rule) -> None:
        kind, _, subject = rule.name.partition("/")
        if kind == "pin":
            if self._context.rules.get(rule.name) is None:
                self._remove(subject)
            else:
                with self._drop_pin_on_error(subject):
                    self._put(subject, rule)
        elif kind == "invalidation":
            self._invalidated.add(subject)

    @contextmanager
    def _drop_pin_on_error(self, pin_id: str) -> Iterator[None]:
        """Return a context manager that catches any exception in its body, logs it, and drops the
        pin `pin_id` from this node.

        A pin's rule may be unusable, for example because another release wrote it. Since rules are
        replicated and persistent, an exception that escaped would recur on every node and after
        every restart.
        """
        try:
            yield
        except Exception:
            logger.exception("cannot apply pin %r", pin_id)
            self._remove(pin_id)

    def _put(self, pin_id: str, rule: pb.Rule) -> None:
        """Add or renew a pin from its rule. Its page keys are computed in a later `tick`."""
        prompts = msgspec.msgpack.decode(rule.pin.chains, type=list[HashedPrompt])
        old = self._pins.get(pin_id) or PinEntry(id=pin_id, chains=[])
        self._forget_ends(old)
        extension = {prompt_identity(chain.hashed): chain.extension for chain in old.chains}
        chains = [
            PinnedChain(pin_id, each, extension.get(prompt_identity(each), b"")) for each in prompts
        ]
        expires_at = rule.expire_time.ToNanoseconds() / 1e9
        self._pins.put(PinEntry(id=pin_id, keys=old.keys, expires_at=expires_at, chains=chains))
        self._stale[pin_id] = None

    def _remove(self, pin_id: str) -> None:
        if (pin := self._pins.get(pin_id)) is not None:
            self._forget_ends(pin)
            self._pins.release(pin, lazily=True)

    def _update_keys(self, pin_id: str) -> None:
        """Compute the keys of a pin's pages under the current epochs, and retain those pages."""
        del self._stale[pin_id]
        if (pin := self._pins.get(pin_id)) is None:
            return
        self._forget_ends(pin)
        keys: dict[PageOwner, bytes] = {}
        for chain in pin.chains:
            pages = key_chain(self._context, chain.extended)
            scope, prefix, end = pages.scope, pages.prefix_keys, len(chain.hashed.hashes)
            spans = pages_for_resume_points(pages.spec, pages.end, _resume_points(chain))
            keys[scope.prefix_owner] = b"".join(
                pages.span_keys(span) for span in spans if not span.is_checkpoint
            )
            keys[scope.checkpoint_owner] = b"".join(
                pages.span_keys(span) for span in spans if span.is_checkpoint
            )
            last_key = prefix[end - KEY_BYTES : end]
            self._by_end.setdefault(scope.prefix, {}).setdefault(end, {})[last_key] = chain
            pin.ends.append((scope.prefix, end, last_key))
        self._pins.set_keys(pin, b"".join(keys.values()))

    def _forget_ends(self, pin: PinEntry) -> None:
        while pin.ends:
            salt, end, last = pin.ends.pop()
            by_length = self._by_end.get(salt, {})
            by_length.get(end, {}).pop(last, None)
            if not by_length.get(end):
                by_length.pop(end, None)
            if not by_length:
                self._by_end.pop(salt, None)

    def _fetch_due(self, now: float) -> Task[None]:
        """Fetch the absent pages of each pin whose backoff has elapsed.

        The attempts never stop, because a tier may recover, or another node may store the pages.
        """
        for pin in [pin for pin in self._pins if pin.fetch_backoff.is_due(now)]:
            pin.fetch_backoff.record_failure(now)
            for chain in pin.chains:
                if self._pins.get(chain.pin_id) is pin:
                    with self._drop_pin_on_error(chain.pin_id):
                        yield from self._fetch(pin, chain)
                    yield Yield.MORE

    def _fetch(self, pin: PinEntry, chain: PinnedChain) -> Task[None]:
        context, hashed = self._context, chain.extended
        found = yield from dry_run_lookup(context, hashed)
        if found.error:
            pin.fetch_backoff.retry_at = min(
                pin.fetch_backoff.retry_at, context.rules.clock() + _ERROR_RETRY_S
            )
        hit = hit_for(hashed, found)
        spans = pages_for(hashed.namespace_info.spec, hit.position, hit.reach)
        pages_end = max((span.stop for span in spans if not span.is_checkpoint), default=0)
        ends = (hit.position, pages_end)
        if ends != chain.hit_ends:
            chain.hit_ends = ends
            self._stale[chain.pin_id] = None
        has_pages_in_lower_tiers = bool(found.speeds)
        if has_pages_in_lower_tiers and not context.node.leases.is_draining:
            # Pages beyond this room would not be retained, and would be evicted and refetched.
            room = self._memory.room_for_pins(hashed.namespace_info.tenant)
            yield from fetch_hit(context, hashed, found, room)


def prompt_identity(hashed: HashedPrompt) -> tuple[str, str, str]:
    """Return a value that is equal for two prompts exactly if they have the same pages."""
    return hashed.namespace_info.id, hashed.adapter, hashed.hashes[-KEY_BYTES:].hex()


def _resume_points(chain: PinnedChain) -> list[int]:
    """Return the token positions at which a hit on a pinned prompt may end. The pin retains the
    short page and the checkpoint at each of them.

    The highest position is first, since it matters most if not all pages fit.
    """
    spec, hashed = chain.hashed.namespace_info.spec, chain.extended
    end = len(hashed.hashes) // KEY_BYTES * spec.alignment
    near = range(spec.align(chain.hashed.num_tokens - _SLACK_TOKENS), end + 1, spec.alignment)
    return sorted({at for at in (*near, *chain.hit_ends) if 0 < at <= end}, reverse=True)
