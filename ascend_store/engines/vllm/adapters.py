"""The content of LoRA adapters. vLLM's block hashes cover only an adapter's name and path."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ascend_store.core.namespace import digest
from ascend_store.engines.hugging_face import local_folder
from ascend_store.engines.vllm.versions import release
from ascend_store.scheduler.fingerprint import UnreadableWeightsError, fingerprint, weight_files

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest

logger = logging.getLogger(__name__)

K = TypeVar("K")
V = TypeVar("V")

_MAX_ADAPTERS = 16384
"""Those unused for longest are forgotten. No engine holds nearly so many."""


@dataclass
class _Loaded:
    stamp: object
    content: str | None
    """None once it is in doubt which content the workers have."""


class Adapters:
    """Workers keep an adapter by its number, and read its files again whenever they dropped it.

    So once the files change, nobody knows what the workers hold until they are told to reload.
    """

    def __init__(self, engine_fields: object, on_change: Callable[["LoRARequest"], None]) -> None:
        """`on_change` is given an adapter of which the engine's own cache may hold older KV."""
        self._engine_fields, self._on_change = engine_fields, on_change
        self._by_number: dict[int, _Loaded] = {}
        self._by_hashed_name: dict[tuple[str, str], str | None] = {}

    def content(self, lora: "LoRARequest") -> str | None:
        """None if the request must do without the pool."""
        loaded = self._by_number.get(lora.lora_int_id)
        try:
            folder = local_folder(lora.lora_path)
            files = [folder / "adapter_config.json", *weight_files(folder)]
            stamp = [(path, (stat := path.stat()).st_size, stat.st_ctime_ns) for path in files]
            if loaded is None or loaded.stamp != stamp:
                loaded = self._reread(lora, loaded, _Loaded(stamp, self._read(lora, files)))
        except (UnreadableWeightsError, OSError, ValueError):
            return None  # not downloaded yet, being rewritten, or about to fail in the worker
        _remember(self._by_number, lora.lora_int_id, loaded)
        name = release().hashed_name(lora)
        if self._by_hashed_name.get(name, loaded.content) != loaded.content:
            self._on_change(lora)
        _remember(self._by_hashed_name, name, loaded.content)
        return loaded.content

    def forget(self, number: int) -> None:
        """The workers have dropped this adapter, or are reading it anew."""
        self._by_number.pop(number, None)

    def _read(self, lora: "LoRARequest", files: list[Path]) -> str:
        config = json.loads(files[0].read_bytes())
        return digest(config, fingerprint(files[1:]), lora.is_3d_lora_weight, self._engine_fields)

    @staticmethod
    def _reread(lora: "LoRARequest", before: _Loaded | None, now: _Loaded) -> _Loaded:
        if before is None or before.content == now.content:
            return now
        if before.content is not None:
            logger.warning(
                "the files of adapter %r changed: its requests bypass the pool until it is loaded "
                "again with load_inplace",
                lora.lora_name,
            )
        return _Loaded(now.stamp, None)


def _remember(table: dict[K, V], key: K, value: V) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > _MAX_ADAPTERS:
        del table[next(iter(table))]
