"""What the operator has decided, as far as this engine has heard."""

from collections.abc import Callable

from ascend_store.core.keys import KeyScope
from ascend_store.core.reasons import Mode


class ControlState:
    """It outlasts the node that told it."""

    def __init__(self) -> None:
        self.mode = Mode.ON
        self.on_change: Callable[[bool], None] = lambda was_invalidated: None
        self._epochs: dict[str, int] = {}
        """The invalidated namespaces that this engine has used. None may ever be forgotten."""

    def epoch(self, namespace: str) -> int:
        return self._epochs.get(namespace, 0)

    def is_behind(self, scope: KeyScope) -> bool:
        return scope.epoch < self._epochs.get(scope.namespace.id, 0)

    def current(self, scope: KeyScope) -> KeyScope:
        return scope.at(self.epoch(scope.namespace.id)) if self.is_behind(scope) else scope

    def hear(self, namespace: str, epoch: int, mode: Mode) -> None:
        if was_invalidated := epoch > self.epoch(namespace):
            self._epochs[namespace] = epoch
        if was_invalidated or mode is not self.mode:
            self.mode = mode
            self.on_change(was_invalidated)
