"""Keeps the rules of a node and of its admin process equal. Each of the two has a `RuleSync`."""

from collections.abc import Callable

from ascend_store.admin.messages import RulesChanged
from ascend_store.rules.store import RuleStore
from ascend_store.v1 import admin_pb2 as pb


class RuleSync:
    """Keeps one process's rules equal to those of its peer. The two peers are a node and its admin
    process.

    Each rule that takes effect in this process is sent to the peer, unless it came from the peer.
    """

    def __init__(self, rules: RuleStore, send: Callable[[RulesChanged], None]) -> None:
        self._rules = rules
        self._send = send
        self._is_receiving = False
        rules.listeners.append(self._send_rule)

    def send_all(self) -> None:
        """Send every rule to the other process. The node uses this when its admin process has just
        started.
        """
        for rule in self._rules:
            self._send_rule(rule)

    def on_rules_changed(self, message: RulesChanged) -> None:
        """Merge the rules that the other process has sent."""
        self._is_receiving = True
        try:
            self._rules.merge(map(pb.Rule.FromString, message.rules))
        finally:
            self._is_receiving = False

    def _send_rule(self, rule: pb.Rule) -> None:
        if not self._is_receiving:
            self._send(RulesChanged(rules=[rule.SerializeToString()]))
