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
    WeightSource,
    further_sources,
    in_background,
    model_classes,
    model_code_fields,
    processor_digest,
    sources_digest,
)
from ascend_store.engines.hugging_face import config_fields, local_folder
from ascend_store.engines.sglang.identity import namespace_fields
from ascend_store.engines.sglang.lockstep import gather

logger = logging.getLogger(__name__)


class ModelFileDigests(NamedTuple):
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

        self.digests: ModelFileDigests | None = None
        self._given, self._loaded_after_ns = namespace_fields.arguments(), loaded_after_ns
        self._weights_id, self._classes = weights_id, model_classes(models)
        config = process_model_config()
        self._is_multimodal = config.is_multimodal
        self._sources = _sources(self._given, getattr(config.hf_config, "_commit_hash", None))
        self._model = models[0]
        # SGLang's keys know an adapter of `--lora-paths` by its name and path alone. One that is
        # loaded later has a random id.
        self._adapters = {ref.lora_name: ref.lora_path for ref in get_lora().lora_paths or ()}
        if self._given["uno_lora_path"]:
            self._adapters[""] = self._given["uno_lora_path"]
        is_reader = get_parallel().attn_tp_rank % namespace_fields.ranks_per_machine() == 0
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
        self.digests = ModelFileDigests(checkpoint, fields)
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

    def _checkpoint(self) -> str:
        """Return the digests of the model's weights, the drafter's, and the KV scales."""
        given = self._given
        for option in ("modelopt_checkpoint_restore_path", "kt_weight_path"):
            if given[option]:
                raise UnreadableWeightsError(f"some of them come from {option}")
        sources = [*self._sources, *further_sources(self._model, self._sources[0])]
        parts = [sources_digest(sources, given["download_dir"], self._loaded_after_ns)]
        for draft in self._sources[1:]:
            folder = local_folder(draft.name, draft.revision, given["download_dir"])
            parts.append(_json_digest(folder / "config.json"))
        if scales := given["quantization_param_path"]:
            parts.append(_json_digest(Path(scales)))
        return " ".join(parts)

    def _fields(self) -> dict[str, object]:
        given = self._given
        folders = []
        if given["trust_remote_code"] or self._is_multimodal:
            folders = [_config_folder(source, given["download_dir"]) for source in self._sources]
        remote_code = [folder for folder in folders if folder and given["trust_remote_code"]]
        fields = model_code_fields(self._classes, {"sglang"}, remote_code, self._loaded_after_ns)
        if self._is_multimodal and folders[0]:
            fields["media.processor"] = processor_digest(folders[0])
        adapters = {}
        for name, path in self._adapters.items():
            config = _json_digest(local_folder(path) / "adapter_config.json")
            weights = sources_digest([WeightSource(path)], None, self._loaded_after_ns)
            adapters[name] = digest(config, weights)
        if adapters:
            fields["adapters"] = adapters
        return fields


def _sources(given: Mapping[str, Any], commit: str | None) -> list[WeightSource]:
    """Return the model's source, and its drafter's if that is another."""
    main = WeightSource(given["model_path"], given["revision"], given["load_format"])
    draft = WeightSource(
        given["speculative_draft_model_path"],
        given["speculative_draft_model_revision"],
        given["speculative_draft_load_format"] or given["load_format"],
    )
    sources = [main._replace(commit=commit)]
    return [*sources, draft] if draft.name and draft != main else sources


def _config_folder(source: WeightSource, cache_dir: str | None) -> Path | None:
    """Return a model's folder. SGLang puts only the weights into `--download-dir`."""
    for place in dict.fromkeys((None, cache_dir)):
        try:
            return local_folder(source.name, source.revision, place)
        except UnreadableWeightsError:
            continue
    return None


def _json_digest(path: Path) -> str:
    try:
        return digest(config_fields(json.loads(path.read_bytes())))
    except (OSError, ValueError) as error:
        raise UnreadableWeightsError(f"cannot read {path}: {error}") from None
