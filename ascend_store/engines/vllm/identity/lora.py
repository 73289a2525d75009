"""The content of LoRA adapters. vLLM's block hashes cover only an adapter's name and path."""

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
    checkpoint_digest,
    in_background,
    weight_files,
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
"""Those unused for longest are forgotten. No engine holds nearly so many."""
_REFRESH_S = 0.25
"""While a request is queued, its adapter's files are looked at again this often."""


class _Reading(NamedTuple):
    stamps: list[FileStamp]
    content: str
    time: float
    """The files had these stamps at this monotonic time, or later."""


@dataclass
class _Adapter:
    lora: "LoRARequest"
    loaded_after_ns: int
    """A Unix time from before any worker read the files."""
    known: _Reading | None = None
    is_readable: bool = False
    is_in_doubt: bool = False
    """Whether the workers may have another content than `known`."""
    checked_at: float = -inf
    check: "Future[_Reading] | None" = None
    check_started_at: float = -inf


class LoraFingerprints:
    """Workers keep an adapter by its number, and read its files again whenever they dropped it.

    So once the files change, nobody knows what the workers hold until they are told to reload.
    Only background threads touch the files, and at most one for each adapter.
    """

    def __init__(self, engine_fields: object, on_change: Callable[["LoRARequest"], None]) -> None:
        """`on_change` is given an adapter of which the engine's own cache may hold older KV."""
        self._engine_fields, self._on_change = engine_fields, on_change
        self._by_number: dict[int, _Adapter] = {}
        self._by_hashed_name: dict[tuple[str, str], str] = {}

    def content(self, lora: "LoRARequest", since: float) -> str | None:
        """Return the adapter's digest, if its files have been checked since that monotonic time.

        Otherwise this returns None, and starts a check. `pending_since` tells that case from the
        one in which the request must do without the pool.
        """
        adapter = self._adapter(lora, time.time_ns())
        self._collect(adapter)
        if adapter.is_in_doubt:
            return None
        if adapter.checked_at < max(since, time.monotonic() - _REFRESH_S):
            self._start_check(adapter)
        if adapter.checked_at < since or not adapter.is_readable or adapter.known is None:
            return None
        name, content = release().hashed_name(lora), adapter.known.content
        if self._by_hashed_name.get(name, content) != content:
            self._on_change(lora)
        _remember(self._by_hashed_name, name, content)
        return content

    def pending_since(self, lora: "LoRARequest", since: float) -> float | None:
        """Return when the check began that the last call of `content` lacked, if it lacked one."""
        adapter = self._by_number.get(lora.lora_int_id)
        if adapter is None or adapter.is_in_doubt or adapter.checked_at >= since:
            return None
        return adapter.check_started_at

    def loaded(self, lora: "LoRARequest", after_ns: int) -> None:
        """The workers have read this adapter's files, or are about to, after that Unix time."""
        self._start_check(self._adapter(lora, after_ns))

    def forget(self, number: int) -> None:
        """The workers have dropped this adapter, or are reading it anew."""
        adapter = self._by_number.pop(number, None)
        if adapter is None:
            return
        self._collect(adapter)
        name = release().hashed_name(adapter.lora)
        content = adapter.known.content if adapter.known and not adapter.is_in_doubt else None
        # Requests may have left KV in the engine's cache before the content was known.
        if content is None or self._by_hashed_name.setdefault(name, content) != content:
            self._on_change(adapter.lora)

    def prefix_cache_was_reset(self) -> None:
        self._by_hashed_name.clear()

    def _adapter(self, lora: "LoRARequest", loaded_after_ns: int) -> _Adapter:
        adapter = self._by_number.get(lora.lora_int_id) or _Adapter(lora, loaded_after_ns)
        _remember(self._by_number, lora.lora_int_id, adapter)
        if lora.lora_path != adapter.lora.lora_path:
            self._doubt(adapter)
        if adapter.is_in_doubt:
            self._on_change(lora)
        return adapter

    def _start_check(self, adapter: _Adapter) -> None:
        if adapter.check is None and not adapter.is_in_doubt:
            adapter.check_started_at = time.monotonic()
            read = partial(self._read, adapter.lora, adapter.known, adapter.loaded_after_ns)
            adapter.check = in_background(read)

    def _collect(self, adapter: _Adapter) -> None:
        if (check := adapter.check) is None or not check.done():
            return
        adapter.check = None
        if (error := check.exception()) is not None:
            # It is not downloaded yet, is being rewritten, or is about to fail in the worker.
            if adapter.is_readable or adapter.checked_at == -inf:
                name = adapter.lora.lora_name
                logger.warning("requests with adapter %r bypass the pool: %s", name, error)
            adapter.is_readable, adapter.checked_at = False, time.monotonic()
            return
        reading = check.result()
        if adapter.known is not None and adapter.known.content != reading.content:
            self._doubt(adapter)
        adapter.known, adapter.is_readable, adapter.checked_at = reading, True, reading.time

    def _doubt(self, adapter: _Adapter) -> None:
        if not adapter.is_in_doubt:
            adapter.is_in_doubt = True
            self._on_change(adapter.lora)
            logger.warning(
                "the files of adapter %r changed: its requests bypass the pool until it is loaded "
                "again with load_inplace",
                adapter.lora.lora_name,
            )

    def _read(self, lora: "LoRARequest", known: _Reading | None, loaded_after_ns: int) -> _Reading:
        """This runs in the background, and hashes the files only if their stamps have changed."""
        started, folder = time.monotonic(), local_folder(lora.lora_path)
        files = [folder / "adapter_config.json", *weight_files(folder)]
        stamps = [FileStamp.of(path) for path in files]
        if known is not None and known.stamps == stamps:
            return known._replace(time=started)
        wait_for_next_tick(stamps)
        config, weights = json.loads(files[0].read_bytes()), checkpoint_digest(files[1:])
        ended = time.monotonic()
        # A snapshot of the hub's never changes, and may have been downloaded since.
        is_first = known is None and Path(lora.lora_path).expanduser().is_dir()
        if stamps != [FileStamp.of(path) for path in files] or (
            is_first and changed_since(files, loaded_after_ns)
        ):
            raise UnreadableWeightsError(f"the files in {folder} changed while they were loaded")
        content = digest(config, weights, lora.is_3d_lora_weight, self._engine_fields)
        return _Reading(stamps, content, ended)


def _remember(table: dict[K, V], key: K, value: V) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > _MAX_ADAPTERS:
        del table[next(iter(table))]
