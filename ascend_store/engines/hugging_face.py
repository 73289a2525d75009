"""Finds a Hugging Face model's files on this host, and turns its config into namespace fields."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ascend_store.core.errors import UnreadableWeightsError

# These config keys are left out of the namespace. Every other key is included, because a needless
# miss is better than a wrong hit.
_IGNORED_KEYS = {
    "_name_or_path",
    "name_or_path",
    "_commit_hash",
    "transformers_version",
    "use_cache",
}
_MARKER_FILES = ["model.safetensors", "model.safetensors.index.json", "config.json", "params.json"]
_MARKER_FILES += ["adapter_config.json"]


def local_folder(
    name: str,
    revision: str | None = None,
    cache_dir: str | None = None,
    marker_files: Sequence[str] = _MARKER_FILES,
) -> Path:
    """Return the local folder of a model or a LoRA adapter. This downloads nothing.

    `name` is a folder or a repository. A repository's snapshot in the Hugging Face cache is located
    through any one of `marker_files`. Raises `UnreadableWeightsError` if there is none.
    """
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    from huggingface_hub import try_to_load_from_cache

    for file in marker_files:
        try:
            found = try_to_load_from_cache(name, file, cache_dir, revision)
        except ValueError:  # not a repository's name
            break
        if isinstance(found, str):
            return Path(found).parent
    raise UnreadableWeightsError(f"{name} is neither a folder nor in the Hugging Face cache")


def config_fields(config: Mapping[str, object]) -> dict[str, object]:
    """Return one namespace field, `config.<key>`, for each relevant key of a model's config."""
    return {f"config.{name}": value for name, value in _without_ignored_keys(plain(config)).items()}


def plain(value: object) -> Any:
    """Return `value` as plain JSON values. Anything that JSON cannot represent becomes a string."""
    return json.loads(json.dumps(value, default=str))


def _without_ignored_keys(config: dict[str, object]) -> dict[str, object]:
    return {
        name: _without_ignored_keys(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _IGNORED_KEYS
    }
