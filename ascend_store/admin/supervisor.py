"""Keeps the admin process running, and its rules and the rule files in step with the node's."""

import logging
import os
import signal
import time
from collections.abc import Iterable, Mapping
from typing import Any

from ascend_store.admin.handlers.runner import HandlerRunner
from ascend_store.admin.handlers.task import Handler
from ascend_store.admin.messages import (
    AdminStatus,
    CancelCall,
    HandlerCall,
    NodeFaults,
    RulesChanged,
    StartAdmin,
    ToNode,
)
from ascend_store.core.errors import StoreError
from ascend_store.ipc.child_process import ChildProcess
from ascend_store.ipc.event_loop import EventLoop
from ascend_store.protocol.wire import FatalError, Message
from ascend_store.rules.recorder import RuleRecorder
from ascend_store.rules.state_folder import StateFolder
from ascend_store.rules.store import RuleStore
from ascend_store.settings import Settings
from ascend_store.v1 import admin_pb2 as pb

logger = logging.getLogger(__name__)

_PAUSE_S, _MAX_PAUSE_S, _CLOSE_S = 0.5, 60.0, 2.0


class AdminProcessSupervisor:
    """gRPC, TLS and Redis have a process of their own, so that they never hold the node's GIL."""

    def __init__(
        self,
        settings: Settings,
        loop: EventLoop,
        rules: RuleStore,
        handlers: Mapping[str, Handler],
        is_needed: bool,
    ) -> None:
        """If `is_needed`, a first start that fails ends the node."""
        self._handlers = dict(handlers)
        self.desk = HandlerRunner(self._handlers, self._send)
        self._status: dict[str, Any] = {}
        self._recorder: RuleRecorder | None = None
        self._faults: list[str] = []
        self._settings, self._loop, self._rules = settings, loop, rules
        self._is_needed, self._pause_s, self._retry_at = is_needed, _PAUSE_S, 0.0
        self._child: ChildProcess | None = None
        self._is_hearing = False
        rules.listeners.append(self._tell)
        self.tick()

    @property
    def status(self) -> dict[str, Any]:
        faults = [*self._faults, *self._status.get("faults", ())]  # and the admin process's own
        return self._status | {"state_dir": str(self._settings.state_dir), "faults": faults}

    def record_rules_in(self, state: StateFolder, earlier: Iterable[pb.Rule]) -> None:
        """Start to write the rule files, with the rules of the node's `earlier` state folders.

        The node writes them itself, so they are kept while the admin API is down.
        """
        self._rules.merge(earlier)
        self._recorder = RuleRecorder(self._settings, state, self._rules)
        self._handlers["RecordRules"] = self._recorder.record

    def report_faults(self, faults: list[str]) -> None:
        """Fail the probes while there are any faults: these, or one of the state folder."""
        if self._recorder and self._recorder.fault:
            faults = [*faults, self._recorder.fault]
        if faults != self._faults:
            for fault in set(faults).difference(self._faults):
                logger.error("%s", fault)
            self._faults = faults
            self._send(NodeFaults(faults=faults))

    def tick(self) -> None:
        if self._recorder:
            self._recorder.tick()
        self.desk.advance()
        if self._child is None and time.monotonic() >= self._retry_at:
            self._status = {"admin_state": "starting"}
            start = StartAdmin(settings=self._settings.as_given(), node_pid=os.getpid())
            try:
                self._child = ChildProcess(
                    "ascend_store.service.admin_main", ToNode, self._loop, start, None, self._hear
                )
            except OSError as error:
                self._break(f"cannot start its process: {error.strerror}")
                return
            for rule in self._rules:
                self._tell(rule)
            self._send(NodeFaults(faults=self._faults))
            self._send(RulesChanged(rules=[], is_current=True))

    def close(self) -> None:
        if self._child is not None:
            self._child.end(signal.SIGTERM)
            self._child.wait(_CLOSE_S)
            self._child.end()
        if self._recorder:
            self._recorder.close()

    def _tell(self, rule: pb.Rule) -> None:
        if not self._is_hearing:
            self._send(RulesChanged(rules=[rule.SerializeToString()]))

    def _send(self, message: Message) -> None:
        if self._child is not None:
            self._child.send(message)

    def _hear(self, child: ChildProcess, word: ToNode) -> None:
        if child is not self._child:
            return
        match word:
            case HandlerCall():
                self.desk.take(word)
            case CancelCall():
                self.desk.cancel(word.id)
            case RulesChanged():
                self._is_hearing = True
                try:
                    self._rules.merge(map(pb.Rule.FromString, word.rules))
                finally:
                    self._is_hearing = False
                self._rules.is_current |= word.is_current
            case AdminStatus():
                self._status = {"admin_state": "up", "admin_pid": child.pid} | word.status
                self._is_needed, self._pause_s = False, _PAUSE_S
            case FatalError():
                child.end()
                child.wait(_CLOSE_S)
                self._break(word.error)

    def _break(self, error: str) -> None:
        if self._is_needed:
            raise StoreError(f"the admin API cannot start: {error}")
        logger.warning("the admin API is down: %s", error)
        self.desk.cancel_all()
        self._child, self._status = None, {"admin_state": "down", "admin_error": error}
        self._retry_at = time.monotonic() + self._pause_s
        self._pause_s = min(2 * self._pause_s, _MAX_PAUSE_S)
