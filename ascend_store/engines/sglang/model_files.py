"""Digests of the files that a server has loaded, which are hashed in the background."""

import json
import logging
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ascend_store.core.namespace import digest
from ascend_store.engines.fingerprint import (
    UnreadableWeightsError,
    checkpoint_digest,
    in_background,
    model_classes,
    model_code_fields,
    weight_files,
)
from ascend_store.engines.hugging_face import config_fields, local_folder
from ascend_store.engines.sglang import identity
from ascend_store.engines.sglang.lockstep import gather

logger = logging.getLogger(__name__)

# The loaders that take the weights from the model's own folder.
_FOLDER_FORMATS = {"auto", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt"}
_FOLDER_FORMATS |= {"npcache", "runai_streamer", "sharded_state", "bitsandbytes", "layered"}


class FileDigests(NamedTuple):
    checkpoint: str
    """The name of the weights as they were loaded."""
    fields: Mapping[str, object]
    """The namespace's fields for the adapters, the model's code and its processor."""


class _Findings(NamedTuple):
    """What one rank has read. A part that it could not read is None."""

    checkpoint: str | None
    fields: Mapping[str, object] | None
    error: str


class ModelFiles:
    """One rank on each machine reads the files. The ranks that divide a page `poll` together."""

    def __init__(self, models: Sequence[Any], weights_id: str, loaded_after_ns: int) -> None:
        from sglang.srt.runtime_context import get_lora, get_parallel, process_model_config

        self.digests: FileDigests | None = None
        self._given, self._loaded_after_ns = identity.arguments(), loaded_after_ns
        self._weights_id, self._classes = weights_id, model_classes(models)
        self._is_multimodal = process_model_config().is_multimodal
        # SGLang's keys know an adapter of `--lora-paths` by its name and path alone. One that is
        # loaded later has a random id.
        self._adapters = {ref.lora_name: ref.lora_path for ref in get_lora().lora_paths or ()}
        if self._given["uno_lora_path"]:
            self._adapters[""] = self._given["uno_lora_path"]
        is_reader = get_parallel().attn_tp_rank % identity.ranks_per_machine() == 0
        self._future = in_background(self._read) if is_reader else None

    def poll(self) -> bool:
        """Set `digests` and return True once every rank has its result. This never waits."""
        future = self._future
        if not all(gather(future is None or future.done())):
            return False
        found = [each for each in gather(future and future.result()) if each]
        checkpoint, fields, _ = found[0]
        private = f"private {gather(secrets.token_hex(16))[0]}"
        why = max(each.error for each in found) or "its ranks see different files"
        if fields is None or any(each.fields != fields for each in found):
            logger.warning("this server's pages are private: %s", why)
            fields = {"model_files": private}
        if checkpoint is None or any(each.checkpoint != checkpoint for each in found):
            logger.warning(
                "this server's pages are private, since its weights have no digest: %s. "
                "To share them, name the weights with the weights_id setting",
                why,
            )
            checkpoint = private
        self.digests = FileDigests(checkpoint, fields)
        return True

    def _read(self) -> _Findings:
        checkpoint, fields, errors = None, None, []
        # A fault here must cost hits, and not end the scheduler that asks for the result.
        try:
            checkpoint = f"named {self._weights_id}" if self._weights_id else self._checkpoint()
        except Exception as error:
            errors.append(str(error))
        try:
            fields = self._fields()
        except Exception as error:
            errors.append(str(error))
        return _Findings(checkpoint, fields, "; ".join(errors))

    def _sources(self) -> list[tuple[str, str | None, str]]:
        """Return the name, revision and load format of the model, and of its drafter."""
        given = self._given
        sources = [(given["model_path"], given["revision"], given["load_format"])]
        if draft := given["speculative_draft_model_path"]:
            load_format = given["speculative_draft_load_format"] or given["load_format"]
            sources.append((draft, given["speculative_draft_model_revision"], load_format))
        return list(dict.fromkeys(sources))

    def _checkpoint(self) -> str:
        """Return the digests of the model's weights, the drafter's, and the KV scales."""
        given, parts = self._given, []
        for option in ("modelopt_checkpoint_restore_path", "kt_weight_path"):
            if given[option]:
                raise UnreadableWeightsError(f"some of them come from {option}")
        for name, revision, load_format in self._sources():
            if load_format not in _FOLDER_FORMATS:
                raise UnreadableWeightsError(f"load format {load_format!r} reads no folder")
            folder = local_folder(name, revision, given["download_dir"])
            files = weight_files(folder, prefer_pickles=load_format in ("pt", "npcache"))
            parts.append(self._digest(name, files))
            if parts[1:]:
                parts.append(_json_digest(folder / "config.json"))
        if scales := given["quantization_param_path"]:
            parts.append(_json_digest(Path(scales)))
        return " ".join(parts)

    def _fields(self) -> dict[str, object]:
        given = self._given
        folders = []
        if given["trust_remote_code"] or self._is_multimodal:
            cache_dir = given["download_dir"]
            folders = [_config_folder(name, at, cache_dir) for name, at, _ in self._sources()]
        remote_code = [folder for folder in folders if folder and given["trust_remote_code"]]
        fields = model_code_fields(self._classes, {"sglang"}, remote_code, self._loaded_after_ns)
        if self._is_multimodal and folders[0]:
            # An image's hash may cover its pixels, and not how the model's processor scales them.
            configs = sorted(folders[0].glob("*processor_config.json"))
            fields["media.processor"] = digest([_json_digest(path) for path in configs])
        adapters = {}
        for name, path in self._adapters.items():
            folder = local_folder(path)
            config = _json_digest(folder / "adapter_config.json")
            adapters[name] = digest(config, self._digest(path, weight_files(folder)))
        if adapters:
            fields["adapters"] = adapters
        return fields

    def _digest(self, name: str, files: list[Path]) -> str:
        """A snapshot of the hub's never changes, and may have been downloaded since the start."""
        return checkpoint_digest(files, self._loaded_after_ns if Path(name).is_dir() else None)


def _config_folder(name: str, revision: str | None, cache_dir: str | None) -> Path | None:
    """Return a model's folder. SGLang puts only the weights into `--download-dir`."""
    for place in dict.fromkeys((None, cache_dir)):
        try:
            return local_folder(name, revision, place)
        except UnreadableWeightsError:
            continue
    return None


def _json_digest(path: Path) -> str:
    try:
        return digest(config_fields(json.loads(path.read_bytes())))
    except (OSError, ValueError) as error:
        raise UnreadableWeightsError(f"cannot read {path}: {error}") from None
