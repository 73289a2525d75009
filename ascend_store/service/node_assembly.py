"""Builds a node, and attaches the optional features and the admin API to it.

This is the only place that knows all of them. `node/plugins.py` has the interfaces. To add a
feature, name it in `node/feature_guard.py`, and attach it here behind its guard.
"""

import socket
import time
from typing import NamedTuple

from ascend_store.admin.handlers.context import HandlerContext
from ascend_store.admin.handlers.pins import PinManager
from ascend_store.admin.handlers.table import HandlerTable
from ascend_store.admin.supervisor import AdminProcessSupervisor
from ascend_store.features.capacity import handlers as capacity_handlers
from ascend_store.features.capacity.workload_sampler import WorkloadSampler
from ascend_store.features.disagg.transfer_holds import TransferHolds
from ascend_store.features.eviction_policies import EVICTIONS
from ascend_store.features.hints.node_hints import NodeHints
from ascend_store.features.kv_events import handlers as event_handlers
from ascend_store.features.kv_events.event_log import PageEventLog
from ascend_store.features.kv_events.eviction_notifier import EvictionNotifier
from ascend_store.features.miss_analysis import handlers as miss_handlers
from ascend_store.features.miss_analysis.classifier import MissClassifier
from ascend_store.features.miss_analysis.eviction_reasons import MissingPageTracker
from ascend_store.features.miss_analysis.request_log import RequestLog
from ascend_store.node.eviction.fallback import with_lru_fallback
from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.node.node import Node
from ascend_store.node.plugins import BackgroundTask, Plugins
from ascend_store.node.server import NodeServer
from ascend_store.node.tiers.processes import NodeConfig
from ascend_store.protocol import wire
from ascend_store.rules import rule_file
from ascend_store.rules.store import RuleStore


class AssembledNode(NamedTuple):
    """A node's server, and the supervisor of its admin process."""

    server: NodeServer
    admin: AdminProcessSupervisor


def assemble_node(
    listener: socket.socket, capacity_bytes: int, embedded: bool, config: NodeConfig
) -> AssembledNode:
    """Return a complete node that is ready to `serve`. This starts its child processes."""
    settings = config.settings
    rules = RuleStore()
    rules.is_current = not settings.fleet
    plugins = Plugins()
    eviction = with_lru_fallback(EVICTIONS[settings.eviction], plugins.guards["learned_eviction"])
    memory = MemoryTier(capacity_bytes, eviction, rules, plugins)
    server = NodeServer(listener, memory, embedded, config)
    node = server.node

    events = PageEventLog(rules.clock)
    context = HandlerContext(
        name=settings.node_name,
        settings=settings,
        node=node,
        rules=rules,
        events=events,
        status=server.reporter.status,
    )
    handlers = HandlerTable(context)
    TransferHolds(memory, node.write_backs, time.monotonic).attach(plugins)
    _attach_pins(context, handlers)
    _attach_hints(node, settings.max_keep)
    _attach_miss_analysis(context, handlers)
    _attach_kv_events(node, events, handlers)
    _attach_estimates(context, handlers)

    rules.merge(rule_file.load(settings))  # This comes last, so that every observer sees them.
    admin = AdminProcessSupervisor(settings, server.loop, rules, handlers.by_method, not embedded)
    plugins.add_task(_AdminTask(admin))
    plugins.add_status_part(lambda: admin.status)
    return AssembledNode(server, admin)


def _attach_pins(context: HandlerContext, handlers: HandlerTable) -> None:
    plugins = context.node.plugins
    guard = plugins.guards["pins"]
    pins = PinManager(context)
    plugins.add_observer(pins, guard)
    plugins.add_task(pins, guard)
    handlers.add(pins.handlers(), guard)


def _attach_hints(node: Node, max_keep_s: float) -> None:
    plugins = node.plugins
    guard = plugins.guards["hints"]
    hints = NodeHints(node.memory, max_keep_s, time.monotonic)
    plugins.add_observer(hints.shared_prefixes, guard)
    plugins.add_task(hints, guard)
    plugins.add_message_handler(wire.HintUpdate, hints.on_hint_update)


def _attach_miss_analysis(context: HandlerContext, handlers: HandlerTable) -> None:
    node, plugins = context.node, context.node.plugins
    guard = plugins.guards["miss_analysis"]
    tracker = MissingPageTracker(context.rules.clock)
    classifier = MissClassifier(node.memory, tracker.table, has_lower_tiers=bool(node.tier_clients))
    log = RequestLog(classifier, tracker.table, context.rules)
    for observer in (tracker, classifier, log):
        plugins.add_observer(observer, guard)
    plugins.add_status_part(log.status, guard)
    handlers.add(miss_handlers.handlers(context, log), guard)
    handlers.add(miss_handlers.peer_handlers(context))


def _attach_kv_events(node: Node, events: PageEventLog, handlers: HandlerTable) -> None:
    plugins = node.plugins
    guard = plugins.guards["events"]
    notifier = EvictionNotifier(
        node.memory, node.tier_clients, node.sessions.removal_subscribers, guard
    )
    plugins.add_observer(events, guard)
    plugins.add_observer(notifier, guard)
    plugins.add_task(notifier, guard)
    handlers.add(event_handlers.handlers(events), guard)


def _attach_estimates(context: HandlerContext, handlers: HandlerTable) -> None:
    plugins = context.node.plugins
    guard = plugins.guards["estimates"]
    sampler = WorkloadSampler(context.memory)
    plugins.add_observer(sampler, guard)
    plugins.add_status_part(sampler.status, guard)
    handlers.add(capacity_handlers.handlers(context, sampler), guard)


class _AdminTask(BackgroundTask):
    """Runs the admin handlers and the admin process's supervisor at each turn of the main loop."""

    def __init__(self, admin: AdminProcessSupervisor) -> None:
        self._admin = admin

    @property
    def has_more(self) -> bool:
        return self._admin.runner.has_more

    @property
    def is_waiting(self) -> bool:
        return self._admin.runner.is_waiting

    def tick(self) -> None:
        self._admin.tick()

    def close(self) -> None:
        self._admin.close()
