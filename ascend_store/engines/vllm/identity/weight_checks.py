"""Polls the workers for their digests of the weights, between the scheduler's steps."""

import time
from collections.abc import Callable
from typing import Any

from ascend_store.core.namespace import digest
from ascend_store.engines.vllm import worker
from ascend_store.engines.vllm.identity.namespace_manager import NamespaceManager

_MIN_POLL_S, _MAX_POLL_S = 0.002, 1.0
_POLL_SHARE = 0.1
"""The pause between two polls for the workers' digests, as a fraction of the time since hashing
began.

Each poll delays a step, so polls become rarer the longer that hashing takes.
"""
_FINISH_POLL_S, _FINISH_TIMEOUT_S = 0.02, 60.0


class WeightChecks:
    """Detects changes of the live weights, by hashing them again and comparing the digests.

    A new digest starts when the engine next computes after a call that may have changed them.
    """

    def __init__(
        self,
        namespaces: NamespaceManager,
        rpc: Callable[..., list[Any]],
        has_requests: Callable[[], bool],
    ) -> None:
        """Make the workers start their first digest of the live weights.

        `rpc` runs one of `worker.py`'s `rpc_` functions on every worker. `has_requests` returns
        whether any request is running or waiting in the engine.
        """
        self._namespaces, self._rpc, self._has_requests = namespaces, rpc, has_requests
        self.is_in_deep_sleep = False
        """Whether a sleep at level 2 has discarded the weights, and no step has run since."""
        self.is_due = False
        """Whether the weights may have changed since the workers last began to hash them."""
        self._sample = digest(rpc(worker.rpc_start_live_digest))
        self._is_hashing, self._has_marked_kv_stale = True, False
        self._started_at = self._next_poll = time.monotonic()
        self.poll()

    def before_change(self, is_falling_asleep: bool = False) -> None:
        """Finish or cancel the hashing of the live weights, before a call that may change or unmap
        them.

        This waits for the digest up to `_FINISH_TIMEOUT_S`. If the engine has a request and is not
        falling asleep, it stops waiting early, so that the request is not delayed. An unfinished
        digest is cancelled, and the engine's existing KV is then marked as stale, because it is
        unknown which weights computed it.
        """
        deadline = time.monotonic() + _FINISH_TIMEOUT_S
        while self._is_hashing and not self._collect_live(_FINISH_POLL_S):
            if time.monotonic() > deadline or (self._has_requests() and not is_falling_asleep):
                self.cancel()
                self.is_due = True
                self._namespaces.on_digest_dropped()

    def cancel(self) -> None:
        """Cancel the hashing of the live weights, before a call that replaces them."""
        if self._is_hashing:
            self._rpc(worker.rpc_cancel_live_digest)
            self._is_hashing = False

    def mark_unverified(self) -> None:
        """Stop using the pool until the live weights have been hashed again."""
        self.before_change()
        self.is_due = True
        self._namespaces.mark_weights_unverified()

    def start(self) -> None:
        """Start a new digest of the live weights.

        Call this only when the engine is about to compute. In the middle of an update, the weights
        may be unmapped.
        """
        self.is_in_deep_sleep = False
        sample = digest(self._rpc(worker.rpc_start_live_digest))
        # A quick digest of a sample of the weights reveals most changes, before any KV is
        # computed with the new weights.
        self._has_marked_kv_stale = sample != self._sample
        if self._has_marked_kv_stale:
            self._namespaces.mark_kv_stale()
        self._sample, self._is_hashing, self.is_due = sample, True, False
        self._started_at = self._next_poll = time.monotonic()

    def poll(self) -> None:
        """Collect any digests that the workers have finished, if a poll is due."""
        needs_files = not self._namespaces.has_file_digests
        if not (needs_files or self._is_hashing) or time.monotonic() < self._next_poll:
            return
        if needs_files and None not in (replies := self._rpc(worker.rpc_file_digests)):
            self._namespaces.on_files_hashed(replies)
        if self._is_hashing:
            self._collect_live(0.0)
        now = time.monotonic()
        pause_s = (now - self._started_at) * _POLL_SHARE
        self._next_poll = now + min(max(pause_s, _MIN_POLL_S), _MAX_POLL_S)

    def _collect_live(self, timeout_s: float) -> bool:
        """Wait up to `timeout_s` for the digest of the live weights. Return whether it arrived."""
        replies = self._rpc(worker.rpc_live_digest, timeout_s)
        if None in replies:
            return False
        self._is_hashing = False
        self._namespaces.on_weights_hashed(digest(replies), self._has_marked_kv_stale)
        return True
