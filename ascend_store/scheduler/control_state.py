"""This engine's copy of what the operator controls: namespace epochs and the on/off mode."""

from ascend_store.core.keys import KeyScope
from ascend_store.core.reasons import Mode


class ControlState:
    """Remembers each namespace's latest epoch and the operator's mode (on, save-only or off), even
    after the node that sent them has exited.
    """

    def __init__(self) -> None:
        self.mode = Mode.ON
        self._epochs: dict[str, int] = {}
        """Maps the id of each invalidated namespace to its epoch. Entries are never removed, since
        the engine would then hit the invalidated pages again.
        """

    def epoch(self, namespace: str) -> int:
        return self._epochs.get(namespace, 0)

    def is_behind(self, scope: KeyScope) -> bool:
        """Return whether the scope's keys belong to an epoch that has been invalidated."""
        return scope.epoch < self._epochs.get(scope.namespace.id, 0)

    def current(self, scope: KeyScope) -> KeyScope:
        """Return this key scope, updated to its namespace's latest known epoch if it is behind."""
        return scope.at(self.epoch(scope.namespace.id)) if self.is_behind(scope) else scope

    def update(self, namespace: str, epoch: int, mode: Mode) -> bool:
        """Record the epoch and mode that a node has sent, and return whether the namespace's epoch
        rose. An epoch lower than the known one is ignored.
        """
        self.mode = mode
        if epoch <= self.epoch(namespace):
            return False
        self._epochs[namespace] = epoch
        return True
