"""The interfaces through which optional features attach to the node.

    NodeObserver     is notified of lookups, saves, rule changes, and stored or removed pages.
    BackgroundTask   does a slice of work at each turn of the main loop.
    MessageHandler   handles one type of message from engines.
    StatusPart       adds fields to the node's status.
    HoldPolicy       retains pages for a prefill/decode transfer.

The other two are `eviction.EvictionPolicy`, and the admin API's `Handler`.
`service/node_assembly.py` registers all of them.
"""

from collections import Counter
from collections.abc import Callable, Container
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from ascend_store.core.pages import PageOwner, PageRun, Tier
from ascend_store.core.reasons import Reason
from ascend_store.node.feature_guard import FEATURES, FeatureGuard
from ascend_store.node.memory.index import Keys, Rows
from ascend_store.protocol import wire
from ascend_store.rules.model import RuleObserver

Send = Callable[[wire.Reply], None]
"""Sends a message to one client."""

MessageT = TypeVar("MessageT", bound=wire.Message)
MessageHandler = Callable[[object, MessageT, Send], None]
"""A feature's handler for one type of message from engines. Its arguments are an object that
identifies the client, the client's message, and a function that sends the client a reply.
"""

StatusPart = Callable[[], dict[str, Any]]
"""A function that returns one feature's part of the node's status, as a dict whose keys are field
names of the admin API's `NodeStatus`.
"""


class NodeObserver(RuleObserver):
    """The base class for a feature that needs to be notified of the node's lookups, saves, and
    stored or removed pages. A feature overrides the methods that it needs, including those for
    changes of the rules, which are inherited from `RuleObserver`.

    An observer must not add or remove pages, because a notification may come while the node is in
    the middle of a write. It can queue such work, and do it in a `BackgroundTask`.

    A method's `engine` argument is None for a client that has not described itself.
    """

    def on_lookup(self, engine: wire.EngineInfo | None, lookup: wire.LookupRequest) -> None:
        """Called for each lookup, right after the eviction policy has processed it. The lookup's
        search of the lower tiers may still be running. It is not called for a lookup that is marked
        as a repeat or a refresh of an earlier one.
        """

    def on_lookup_answered(
        self, engine: wire.EngineInfo | None, lookup: wire.LookupRequest, found: wire.LookupResult
    ) -> None:
        """Called after the node has sent an engine the result, `found`, of its lookup. It is not
        called for a lookup that is marked as a repeat of an earlier one. It is called for a refresh
        (`is_refresh`), which an observer must not count as another request.
        """

    def on_save(self, pages: PageRun) -> None:
        """Called when an engine has asked to save these pages, whether or not there is room for
        them.
        """

    def on_report(self, engine: wire.EngineInfo | None, report: wire.StatsReport) -> None:
        """Called when an engine has sent its periodic report of counters and of its requests'
        outcomes.
        """

    def on_pages_stored(
        self,
        tier: Tier,
        keys: bytes,
        owner: PageOwner | None,
        parents: bytes = b"",
        size_bytes: int = 0,
        stored_at: ArrayLike = 0,
    ) -> None:
        """Called when pages have been stored in `tier`, so that a lookup can find them there.
        `parents` has, for each page, the key of the page before it in its prompt.
        """

    def on_pages_removed(
        self, tier: Tier, keys: bytes, reason: Reason, owner: PageOwner | None = None
    ) -> None:
        """Called when the pages with these keys have been removed from `tier`. `owner` is None for
        pages that the disk has evicted, since the disk does not know their namespace.
        """

    def on_pages_missing(self, keys: Keys, reason: Reason) -> None:
        """Called when the node learns the `reason` why a later lookup of these pages would miss, as
        when they are evicted or their save is dropped. It may be called for pages that were never
        stored.

        If `reason` is `Reason.NOT_STORED`, the observer should forget any reason that it was given
        for these pages earlier.
        """

    def on_write_back_ended(self, tier: Tier, pages: PageRun, loss: Reason | None) -> None:
        """Called when the write-back of these pages to a lower tier has ended. `loss` is None if
        the tier has them, and is otherwise the reason why they were not written.
        """

    def explain_missing_page(self, key: bytes) -> Reason | None:
        """Return why this page is absent, or None to leave the answer to another observer."""
        return None

    def explain_report(
        self, engine: wire.EngineInfo | None, report: wire.StatsReport
    ) -> Counter[str] | None:
        """Return the counters of an engine's report, with missed tokens moved to more exact miss
        reasons than the engine could know. Return None to have the counters used as the engine sent
        them.
        """
        return None


_HOOKS = [name for name in dir(NodeObserver) if not name.startswith("_")]


class ObserverList(NodeObserver):
    """Passes each notification on to the observers that override its method. Each call goes through
    a `FeatureGuard`, which turns the observer's feature off if the observer raises an exception.
    """

    def __init__(self) -> None:
        self._hooks: dict[str, list[tuple[FeatureGuard, Callable[..., Any]]]] = {
            name: [] for name in _HOOKS
        }

    def add(self, observer: NodeObserver, guard: FeatureGuard) -> None:
        """Notify `observer`, after those added before it, for as long as its feature is on."""
        for name, hooks in self._hooks.items():
            if getattr(type(observer), name) is not getattr(NodeObserver, name):
                hooks.append((guard, getattr(observer, name)))

    def on_lookup(self, engine: wire.EngineInfo | None, lookup: wire.LookupRequest) -> None:
        self._notify("on_lookup", engine, lookup)

    def on_lookup_answered(
        self, engine: wire.EngineInfo | None, lookup: wire.LookupRequest, found: wire.LookupResult
    ) -> None:
        self._notify("on_lookup_answered", engine, lookup, found)

    def on_save(self, pages: PageRun) -> None:
        self._notify("on_save", pages)

    def on_report(self, engine: wire.EngineInfo | None, report: wire.StatsReport) -> None:
        self._notify("on_report", engine, report)

    def on_pages_stored(
        self,
        tier: Tier,
        keys: bytes,
        owner: PageOwner | None,
        parents: bytes = b"",
        size_bytes: int = 0,
        stored_at: ArrayLike = 0,
    ) -> None:
        self._notify("on_pages_stored", tier, keys, owner, parents, size_bytes, stored_at)

    def on_pages_removed(
        self, tier: Tier, keys: bytes, reason: Reason, owner: PageOwner | None = None
    ) -> None:
        self._notify("on_pages_removed", tier, keys, reason, owner)

    def on_pages_missing(self, keys: Keys, reason: Reason) -> None:
        self._notify("on_pages_missing", keys, reason)

    def on_write_back_ended(self, tier: Tier, pages: PageRun, loss: Reason | None) -> None:
        self._notify("on_write_back_ended", tier, pages, loss)

    def explain_missing_page(self, key: bytes) -> Reason | None:
        reason: Reason | None = self._first_result("explain_missing_page", key)
        return reason

    def explain_report(
        self, engine: wire.EngineInfo | None, report: wire.StatsReport
    ) -> Counter[str] | None:
        counts: Counter[str] | None = self._first_result("explain_report", engine, report)
        return counts

    def on_epoch_changed(self, namespace: str) -> None:
        self._notify("on_epoch_changed", namespace)

    def on_max_age_changed(self, namespace: str) -> None:
        self._notify("on_max_age_changed", namespace)

    def on_quota_changed(self, tenant: str) -> None:
        self._notify("on_quota_changed", tenant)

    def on_switch_changed(self) -> None:
        self._notify("on_switch_changed")

    def on_namespace_recorded(self, namespace: str) -> None:
        self._notify("on_namespace_recorded", namespace)

    def on_membership_renewed(self, node: str) -> None:
        self._notify("on_membership_renewed", node)

    def _notify(self, name: str, *args: object) -> None:
        for guard, hook in self._hooks[name]:
            guard.call(hook, *args)

    def _first_result(self, name: str, *args: object) -> Any:
        """Call the method `name` of each observer in turn, and return the first result that is not
        None. A `ProtocolError` is raised to the caller, since it is the client's fault and not the
        feature's.
        """
        for guard, hook in self._hooks[name]:
            if (answer := guard.call_for_client(hook, *args)) is not None:
                return answer
        return None


class BackgroundTask:
    """Work that the node does in slices, between the engines' messages."""

    @property
    def has_more(self) -> bool:
        """Whether there is work that is ready to run, so that the main loop must not sleep."""
        return False

    @property
    def is_waiting(self) -> bool:
        """Whether the task polls for something, so that the main loop may sleep only briefly."""
        return False

    def tick(self) -> None:
        """Do the next slice of the task's work, which should take at most about 2 ms. The node
        calls this at every turn of its main loop.
        """

    def on_failure(self) -> None:
        """Free what the task holds. This is called once, when its feature is turned off."""

    def close(self) -> None:
        """Finish the task's work, because the node is shutting down."""


class HoldPolicy:
    """Decides which pages are held for a prefill/decode transfer. This base class holds none.

    An exception in one of its methods ends the node, rather than turning the feature off as it does
    for other features, because a transfer's correctness depends on its holds.
    """

    held_keys: Container[bytes] = ()
    """The keys of the pages that are held for P/D transfers. The eviction policy may not decline to
    store such a page, and it is retained even if that exceeds the limits on pinned bytes.
    """

    def __len__(self) -> int:
        """Return the number of holds."""
        return 0

    def is_awaited(self, key: bytes) -> bool:
        """Return whether an engine on another node waits for this page to reach the backend."""
        return False

    def filter_arrivals(self, rows: Rows) -> Rows:
        """Discard any of these newly stored pages that were meant only for a P/D transfer which has
        already ended. Return the rows of the pages that stay in memory.
        """
        return rows

    def on_backend_write_ended(self, pages: PageRun, is_stored: bool) -> None:
        """Called when the write-back of these pages to the backend has ended. `is_stored` is True
        if the backend has them, and False if the node has given up writing them.
        """

    def on_disconnect(self, client: object) -> None:
        """Called when a client has disconnected, so that the holds which depend on it can be
        ended.
        """

    def tick(self) -> None:
        """End the holds whose TTL has run out."""


class Plugins:
    """The registry of one node's optional features: their observers, background tasks, message
    handlers and status fields. It starts empty, and the node works without any feature.
    """

    def __init__(self, reraises: bool = False) -> None:
        """Create an empty registry of features.

        Normally a feature that raises an exception is turned off. With `reraises`, the exception
        propagates to the caller instead. That is meant for a memory tier that runs outside a node,
        as in a simulation, where a feature that had silently stopped would falsify the results.
        """
        self.guards = {name: FeatureGuard(name, text, reraises) for name, text in FEATURES.items()}
        self.observers = ObserverList()
        self.holds = HoldPolicy()
        self._tasks: list[tuple[FeatureGuard, BackgroundTask]] = []
        self._status_parts: list[tuple[FeatureGuard, StatusPart]] = []
        self._message_handlers: dict[type, MessageHandler[Any]] = {}
        self._essential = FeatureGuard("essential", "the node ends", reraises=True)

    # Registration. Where `guard` is optional and left out, an exception ends the node.

    def add_observer(self, observer: NodeObserver, guard: FeatureGuard) -> None:
        self.observers.add(observer, guard)

    def add_task(self, task: BackgroundTask, guard: FeatureGuard | None = None) -> None:
        if guard is not None:
            guard.add_cleanup(task.on_failure)
        self._tasks.append((guard or self._essential, task))

    def add_status_part(self, part: StatusPart, guard: FeatureGuard | None = None) -> None:
        self._status_parts.append((guard or self._essential, part))

    def add_message_handler(self, kind: type[MessageT], handler: MessageHandler[MessageT]) -> None:
        """Have `handler` called for every message of the type `kind` that an engine sends.

        An exception in the handler ends the node. To have an exception only turn its feature off,
        the handler must itself run its work through that feature's `FeatureGuard`.
        """
        self._message_handlers[kind] = handler

    def set_hold_policy(self, holds: HoldPolicy) -> None:
        self.holds = holds

    # What the node calls

    @property
    def has_more(self) -> bool:
        return any(guard.is_on and task.has_more for guard, task in self._tasks)

    @property
    def is_waiting(self) -> bool:
        return any(guard.is_on and task.is_waiting for guard, task in self._tasks)

    def tick(self) -> None:
        for guard, task in self._tasks:
            guard.call(task.tick)

    def close(self) -> None:
        for guard, task in self._tasks:
            guard.call(task.close)

    def handle(self, client: object, message: wire.Request, send: Send) -> None:
        """Pass a message to its handler. A message that has no handler is ignored."""
        if handler := self._message_handlers.get(type(message)):
            handler(client, message, send)

    def status(self) -> dict[str, Any]:
        """Return the status fields of all features that are on."""
        fields: dict[str, Any] = {}
        for guard, part in self._status_parts:
            fields |= guard.call(part) or {}
        return fields

    def failure_counts(self) -> Counter[str]:
        """Return a counter named `features_failed.NAME`, with the value 1, for each feature that an
        exception has turned off.
        """
        failed = (name for name, guard in self.guards.items() if not guard.is_on)
        return Counter(f"features_failed.{name}" for name in failed)
