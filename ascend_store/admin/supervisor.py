"""The node's end of the admin API: it runs the admin process and answers that process's calls."""

import logging
import os
import time
from collections.abc import Iterable, Mapping
from typing import Any

from ascend_store.admin.handlers.runner import HandlerRunner
from ascend_store.admin.handlers.task import Handler, Task, Yield
from ascend_store.admin.messages import (
    AdminStatus,
    CancelCall,
    HandlerCall,
    NodeFaults,
    RpcError,
    RulesChanged,
    StartAdmin,
    ToNode,
)
from ascend_store.admin.rule_sync import RuleSync
from ascend_store.core.errors import StoreError
from ascend_store.ipc.child_process import ChildProcess, OnMessage
from ascend_store.ipc.event_loop import EventLoop
from ascend_store.ipc.supervised_process import SupervisedProcess
from ascend_store.rules.recorder import RecordError, RuleRecorder
from ascend_store.rules.state_folder import StateFolder
from ascend_store.rules.store import RuleStore
from ascend_store.settings import Settings
from ascend_store.utils.backoff import Backoff
from ascend_store.v1 import admin_pb2 as pb

logger = logging.getLogger(__name__)

_ADMIN_MAIN = "ascend_store.service.admin_main"
_MIN_RESTART_DELAY_S = 0.5
_MAX_RESTART_DELAY_S = 60.0
_EXIT_TIMEOUT_S = 2.0


class AdminProcessSupervisor:
    """Keeps the admin process running, and keeps its rules and the rule files up to date.

    gRPC, TLS and Redis run in a process of their own, so that they never hold the node's GIL.
    """

    def __init__(
        self,
        settings: Settings,
        loop: EventLoop,
        rules: RuleStore,
        handlers: Mapping[str, Handler],
        is_required: bool,
    ) -> None:
        """Start the admin process.

        With `is_required`, a failure of this first start ends the node. Otherwise the start is
        retried.
        """
        self._settings = settings
        self._loop = loop
        self._rules = rules
        self._failure_is_fatal = is_required
        self._status: dict[str, Any] = {}
        self._faults: list[str] = []
        self._recorder: RuleRecorder | None = None
        self._process = SupervisedProcess(
            self._spawn,
            on_message=self._on_message,
            on_failure=self._on_failure,
            clock=time.monotonic,
            backoff=Backoff(_MIN_RESTART_DELAY_S, _MAX_RESTART_DELAY_S),
            exit_timeout_s=_EXIT_TIMEOUT_S,
        )
        self._handlers = dict(handlers)
        self.runner = HandlerRunner(self._handlers, self._process.send)
        self._rule_sync = RuleSync(rules, self._process.send)
        self.tick()

    @property
    def status(self) -> dict[str, Any]:
        """The admin API's fields of the node's status. They include the faults (deleted files that
        cannot be restored) of both the node and the admin process.
        """
        faults = [*self._faults, *self._status.get("faults", ())]
        return self._status | {"state_dir": str(self._settings.state_dir), "faults": faults}

    def record_rules_in(self, state: StateFolder, earlier: Iterable[pb.Rule]) -> None:
        """Start saving the rules to files in the state folder `state`, after merging the rules
        `earlier`, which were read from the node's previous state folders.

        The node writes the files itself, so they stay up to date while the admin API is down.
        """
        self._rules.merge(earlier)
        self._recorder = RuleRecorder(self._settings, state, self._rules)
        self._handlers["RecordRules"] = self._record_rules

    def report_faults(self, faults: list[str]) -> None:
        """Tell the admin process which of the node's files were deleted and cannot be restored.

        This replaces the previous list. The health probes fail for as long as the list is not
        empty.
        """
        if self._recorder and self._recorder.fault:
            faults = [*faults, self._recorder.fault]
        if faults != self._faults:
            for fault in set(faults).difference(self._faults):
                logger.error("%s", fault)
            self._faults = faults
            self._process.send(NodeFaults(faults=faults))

    def tick(self) -> None:
        """Write changed rules to their files, advance the admin calls in progress, and restart the
        admin process if that is due.
        """
        if self._recorder:
            self._recorder.tick()
        self.runner.advance()
        if self._process.start_if_due():
            self._status = {"admin_state": "starting"}
            self._rule_sync.send_all()
            self._process.send(NodeFaults(faults=self._faults))
            self._process.send(RulesChanged(rules=[], is_current=True))

    def close(self) -> None:
        """Stop the admin process, and write the rules that are not yet in the rule files."""
        self._process.stop(_EXIT_TIMEOUT_S)
        if self._recorder:
            self._recorder.close()

    def _record_rules(self, *_: object) -> Task[pb.Outcome]:
        """Handle `RecordRules`: reply once all current rules are durable on disk."""
        assert self._recorder is not None
        try:
            for _poll in self._recorder.flush():
                yield Yield.WAIT
        except RecordError as error:
            raise RpcError(
                "UNAVAILABLE",
                f"the change is in effect, but node {self._settings.node_name} cannot record it: "
                f"{error}",
            ) from None
        return pb.Outcome()

    def _spawn(self, on_message: OnMessage) -> ChildProcess:
        start = StartAdmin(settings=self._settings.as_given(), node_pid=os.getpid())
        return ChildProcess(_ADMIN_MAIN, ToNode, self._loop, start, None, on_message)

    def _on_message(self, message: ToNode) -> None:
        match message:
            case HandlerCall():
                self.runner.submit(message)
            case CancelCall():
                self.runner.cancel(message.id)
            case RulesChanged():
                self._rule_sync.on_rules_changed(message)
                if message.is_current:
                    self._rules.is_current = True
            case AdminStatus():
                self._status = {"admin_state": "up", "admin_pid": self._process.pid}
                self._status |= message.status
                self._failure_is_fatal = False
                self._process.mark_healthy()

    def _on_failure(self, error: str) -> None:
        if self._failure_is_fatal:
            raise StoreError(f"the admin API cannot start: {error}")
        logger.warning("the admin API is down: %s", error)
        self.runner.cancel_all()
        self._status = {"admin_state": "down", "admin_error": error}
