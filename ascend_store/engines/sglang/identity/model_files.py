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
    in_background,
    model_classes,
    model_code_fields,
    processor_digest,
    secondary_sources,
    sources_digest,
)
from ascend_store.engines.hugging_face import config_fields, local_folder
from ascend_store.engines.sglang.identity import namespace_fields
from ascend_store.engines.sglang.lockstep import gather

logger = logging.getLogger(__name__)


class ModelFileDigests(NamedTuple):
    weights_name: str
    """The name that identifies the loaded weights in the namespace. It is the digest of their
    files, or comes from the `weights_id` setting.
    """
    fields: Mapping[str, object]
    """The namespace fields for the LoRA adapters, the model's custom code and its media processor.
    """


class _RankDigests(NamedTuple):
    """The digests that one rank has computed. A part that it could not read is None."""

    weights_name: str | None
    fields: Mapping[str, object] | None
    error: str


class ModelFiles:
    """Hashes the model's files on a background thread, on one rank of each machine.

    All ranks that divide a page must call `poll` in the same step.
    """

    def __init__(self, models: Sequence[Any], weights_id: str, loaded_after_ns: int) -> None:
        from sglang.srt.runtime_context import get_lora, get_parallel, process_model_config

        self.digests: ModelFileDigests | None = None
        self._options, self._loaded_after_ns = namespace_fields.arguments(), loaded_after_ns
        self._weights_id, self._classes = weights_id, model_classes(models)
        config = process_model_config()
        self._is_multimodal = config.is_multimodal
        self._sources = _sources(self._options, getattr(config.hf_config, "_commit_hash", None))
        self._model = models[0]
        # SGLang's keys identify an adapter from `--lora-paths` only by its name and path, so its
        # content must go into the namespace. An adapter that is loaded later gets a random id.
        self._adapters = {ref.lora_name: ref.lora_path for ref in get_lora().lora_paths or ()}
        if self._options["uno_lora_path"]:
            self._adapters[""] = self._options["uno_lora_path"]
        is_reader = get_parallel().attn_tp_rank % namespace_fields.ranks_per_machine() == 0
        self._future = in_background(self._read) if is_reader else None

    def poll(self) -> bool:
        """Return whether all ranks have finished hashing the model's files. If so, set `digests`.

        This is a collective, and does not wait for I/O.
        """
        future = self._future
        if not all(gather(future is None or future.done())):
            return False
        results = [result for result in gather(future and future.result()) if result]
        weights_name, fields, _ = results[0]
        private = f"private {gather(secrets.token_hex(16))[0]}"
        cause = max(result.error for result in results) or "its ranks see different files"
        if fields is None or any(result.fields != fields for result in results):
            logger.warning("this server's pages are private: %s", cause)
            fields = {"model_files": private}
        if weights_name is None or any(result.weights_name != weights_name for result in results):
            logger.warning(
                "this server's pages are private, since its weights have no digest: %s. "
                "To share them, name the weights with the weights_id setting",
                cause,
            )
            weights_name = private
        self.digests = ModelFileDigests(weights_name, fields)
        return True

    def _read(self) -> _RankDigests:
        weights_name, fields, errors = None, None, []
        # An error here must only cost hits. It must not crash the scheduler, which reads the
        # result.
        try:
            weights_name = (
                f"named {self._weights_id}" if self._weights_id else self._weights_digest()
            )
        except Exception as error:
            errors.append(str(error))
        try:
            fields = self._fields()
        except Exception as error:
            errors.append(str(error))
        return _RankDigests(weights_name, fields, "; ".join(errors))

    def _weights_digest(self) -> str:
        """Return the digests of the model's weights, of the draft model's weights and config, and
        of the file of KV cache scales, joined by spaces.
        """
        options = self._options
        for option in ("modelopt_checkpoint_restore_path", "kt_weight_path"):
            if options[option]:
                raise UnreadableWeightsError(f"some of them come from {option}")
        sources = [*self._sources, *secondary_sources(self._model, self._sources[0])]
        parts = [sources_digest(sources, options["download_dir"], self._loaded_after_ns)]
        for draft in self._sources[1:]:
            folder = local_folder(draft.name, draft.revision, options["download_dir"])
            parts.append(_json_digest(folder / "config.json"))
        if scales := options["quantization_param_path"]:
            parts.append(_json_digest(Path(scales)))
        return " ".join(parts)

    def _fields(self) -> dict[str, object]:
        options = self._options
        folders = []
        if options["trust_remote_code"] or self._is_multimodal:
            folders = [_config_folder(source, options["download_dir"]) for source in self._sources]
        remote_code = [folder for folder in folders if folder and options["trust_remote_code"]]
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


def _sources(options: Mapping[str, Any], commit: str | None) -> list[WeightSource]:
    """Return the source of the model's weights, and of the draft model's if that differs."""
    main = WeightSource(options["model_path"], options["revision"], options["load_format"])
    draft = WeightSource(
        options["speculative_draft_model_path"],
        options["speculative_draft_model_revision"],
        options["speculative_draft_load_format"] or options["load_format"],
    )
    sources = [main._replace(commit=commit)]
    return [*sources, draft] if draft.name and draft != main else sources


def _config_folder(source: WeightSource, cache_dir: str | None) -> Path | None:
    """Return the local folder with the model's config and code, or None if there is none.

    Try the default Hugging Face cache before `cache_dir` (SGLang's `--download-dir`), because
    SGLang downloads only the weights into the latter.
    """
    for download_dir in dict.fromkeys((None, cache_dir)):
        try:
            return local_folder(source.name, source.revision, download_dir)
        except UnreadableWeightsError:
            continue
    return None


def _json_digest(path: Path) -> str:
    try:
        return digest(config_fields(json.loads(path.read_bytes())))
    except (OSError, ValueError) as error:
        raise UnreadableWeightsError(f"cannot read {path}: {error}") from None
