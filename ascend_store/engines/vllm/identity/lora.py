"""Fingerprints the content of LoRA adapters, for the keys of the requests that use them.

vLLM's block hashes cover only an adapter's name and path, and the files at that path can change.
"""

import json
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from ascend_store.core.errors import UnreadableWeightsError
from ascend_store.core.namespace import digest
from ascend_store.engines.fingerprint import (
    changed_since,
    in_background,
    weight_files,
    weight_files_digest,
)
from ascend_store.engines.fingerprint.files import FileStamp, wait_for_next_tick
from ascend_store.engines.hugging_face import local_folder
from ascend_store.engines.vllm.versions import release

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest

logger = logging.getLogger(__name__)

K = TypeVar("K")
V = TypeVar("V")

_MAX_ADAPTERS = 16384
"""The most LoRA adapters whose state is remembered. Beyond this, the least recently used are
forgotten. No engine holds nearly so many.
"""
_REFRESH_S = 0.25
"""How often an adapter's files are checked again while one of its requests is queued."""


class _Fingerprint(NamedTuple):
    """The result of one check of an adapter's files."""

    stamps: list[FileStamp]
    content: str
    """A digest of the adapter's config and weights, and of the engine's LoRA options."""
    time: float
    """The monotonic time as of which this digest is known to match the adapter's files. The check
    read the files' metadata (`stamps`) at or after that time.
    """


@dataclass
class _AdapterState:
    """What is known about the adapter with one `lora_int_id`."""

    lora: "LoRARequest"
    loaded_after_ns: int
    """A Unix time from before any worker read the adapter's files. If the files changed after it,
    they may differ from what the workers loaded.
    """
    fingerprint: _Fingerprint | None = None
    is_readable: bool = False
    is_unverified: bool = False
    """Whether the workers may have loaded other weights for this adapter than those that
    `fingerprint` describes. Its requests then bypass the pool.
    """
    checked_at: float = -inf
    check: "Future[_Fingerprint] | None" = None
    """The check of the files that is running in the background, if any."""
    check_started_at: float = -inf


class LoraFingerprints:
    """Provides each adapter's digest without blocking the scheduler.

    Workers cache an adapter by its id, and read its files again after they have evicted it. So once
    the files change, it is unknown which content the workers hold, and the adapter's requests
    bypass the pool until it is reloaded. Only background threads read the files, and at most one
    thread for each adapter.
    """

    def __init__(self, engine_fields: object, on_change: Callable[["LoRARequest"], None]) -> None:
        """Start with no known adapters. `engine_fields` are the engine's LoRA options, which go
        into each digest.

        `on_change` is called with a `LoRARequest` whenever that adapter's KV in vLLM's prefix cache
        may be stale.
        """
        self._engine_fields, self._on_change = engine_fields, on_change
        self._by_id: dict[int, _AdapterState] = {}
        self._content_by_hashed_name: dict[tuple[str, str], str] = {}

    def content(self, lora: "LoRARequest", since: float) -> str | None:
        """Return the adapter's digest, if its files were checked after the monotonic time `since`.

        Otherwise start a check in the background, and return None. The result is also None if the
        adapter's requests must bypass the pool, because its files are unreadable or may differ from
        what the workers loaded. `pending_since` distinguishes the two cases.
        """
        adapter = self._track(lora, time.time_ns())
        self._collect_check(adapter)
        if adapter.is_unverified:
            return None
        if adapter.checked_at < max(since, time.monotonic() - _REFRESH_S):
            self._start_check(adapter)
        if adapter.checked_at < since or not adapter.is_readable or adapter.fingerprint is None:
            return None
        name, content = release().hashed_name(lora), adapter.fingerprint.content
        if self._content_by_hashed_name.get(name, content) != content:
            self._on_change(lora)
        _put_in_lru(self._content_by_hashed_name, name, content)
        return content

    def pending_since(self, lora: "LoRARequest", since: float) -> float | None:
        """Return the monotonic time at which the running check of the adapter's files began.

        Return None if `content(lora, since)` is not waiting for a check, because one has been done
        after `since`, or because the adapter must bypass the pool.
        """
        adapter = self._by_id.get(lora.lora_int_id)
        if adapter is None or adapter.is_unverified or adapter.checked_at >= since:
            return None
        return adapter.check_started_at

    def loaded(self, lora: "LoRARequest", after_ns: int) -> None:
        """Record that the workers read this adapter after the Unix time `after_ns`, and hash it."""
        self._start_check(self._track(lora, after_ns))

    def forget(self, lora_id: int) -> None:
        """Drop an adapter's fingerprint, because the workers removed it or are reloading it."""
        adapter = self._by_id.pop(lora_id, None)
        if adapter is None:
            return
        self._collect_check(adapter)
        name = release().hashed_name(adapter.lora)
        content = (
            adapter.fingerprint.content
            if adapter.fingerprint and not adapter.is_unverified
            else None
        )
        # Requests may have left KV in the engine's cache before the content was known.
        if content is None or self._content_by_hashed_name.setdefault(name, content) != content:
            self._on_change(adapter.lora)

    def prefix_cache_was_reset(self) -> None:
        """Forget which adapter contents have left KV in vLLM's prefix cache."""
        self._content_by_hashed_name.clear()

    def _track(self, lora: "LoRARequest", loaded_after_ns: int) -> _AdapterState:
        """Return the adapter's state, creating it if needed.

        If the adapter's id comes with another path than before, mark the adapter as unverified.
        """
        adapter = self._by_id.get(lora.lora_int_id) or _AdapterState(lora, loaded_after_ns)
        _put_in_lru(self._by_id, lora.lora_int_id, adapter)
        if lora.lora_path != adapter.lora.lora_path:
            self._mark_unverified(adapter)
        if adapter.is_unverified:
            self._on_change(lora)
        return adapter

    def _start_check(self, adapter: _AdapterState) -> None:
        if adapter.check is None and not adapter.is_unverified:
            adapter.check_started_at = time.monotonic()
            read = partial(
                self._fingerprint_files, adapter.lora, adapter.fingerprint, adapter.loaded_after_ns
            )
            adapter.check = in_background(read)

    def _collect_check(self, adapter: _AdapterState) -> None:
        """Apply the result of the adapter's background check, if that has finished."""
        if (check := adapter.check) is None or not check.done():
            return
        adapter.check = None
        if (error := check.exception()) is not None:
            # The adapter is not downloaded yet, is being rewritten, or is broken and will fail in
            # the worker too.
            if adapter.is_readable or adapter.checked_at == -inf:
                name = adapter.lora.lora_name
                logger.warning("requests with adapter %r bypass the pool: %s", name, error)
            adapter.is_readable, adapter.checked_at = False, time.monotonic()
            return
        latest = check.result()
        if adapter.fingerprint is not None and adapter.fingerprint.content != latest.content:
            self._mark_unverified(adapter)
        adapter.fingerprint, adapter.is_readable, adapter.checked_at = latest, True, latest.time

    def _mark_unverified(self, adapter: _AdapterState) -> None:
        if not adapter.is_unverified:
            adapter.is_unverified = True
            self._on_change(adapter.lora)
            logger.warning(
                "the files of adapter %r changed: its requests bypass the pool until it is loaded "
                "again with load_inplace",
                adapter.lora.lora_name,
            )

    def _fingerprint_files(
        self, lora: "LoRARequest", fingerprint: _Fingerprint | None, loaded_after_ns: int
    ) -> _Fingerprint:
        """Return a fingerprint of the adapter's files. This runs in a background thread.

        If the files' metadata still matches the previous `fingerprint`, its digest is reused
        instead of hashing them again. Raises `UnreadableWeightsError` if the files changed while
        they were being loaded or hashed.
        """
        started, folder = time.monotonic(), local_folder(lora.lora_path)
        files = [folder / "adapter_config.json", *weight_files(folder)]
        stamps = [FileStamp.of(path) for path in files]
        if fingerprint is not None and fingerprint.stamps == stamps:
            return fingerprint._replace(time=started)
        wait_for_next_tick(stamps)
        config, weights = json.loads(files[0].read_bytes()), weight_files_digest(files[1:])
        ended = time.monotonic()
        # Only a local folder is compared with the load time. A Hugging Face snapshot never changes,
        # and may have been downloaded after that time.
        is_first = fingerprint is None and Path(lora.lora_path).expanduser().is_dir()
        if stamps != [FileStamp.of(path) for path in files] or (
            is_first and changed_since(files, loaded_after_ns)
        ):
            raise UnreadableWeightsError(f"the files in {folder} changed while they were loaded")
        content = digest(config, weights, lora.is_3d_lora_weight, self._engine_fields)
        return _Fingerprint(stamps, content, ended)


def _put_in_lru(table: dict[K, V], key: K, value: V) -> None:
    """Store the entry as the most recently used, and evict the oldest if the table is full."""
    table.pop(key, None)
    table[key] = value
    if len(table) > _MAX_ADAPTERS:
        del table[next(iter(table))]
