"""Models as Hugging Face keeps them: where their files are, and what their configs say."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ascend_store.core.errors import UnreadableWeightsError

# Every key that is not named here counts: a needless miss is better than a wrong hit.
_IRRELEVANT = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version", "use_cache"}
_LANDMARKS = ["model.safetensors", "model.safetensors.index.json", "config.json", "params.json"]
_LANDMARKS += ["adapter_config.json"]


def local_folder(
    name: str,
    revision: str | None = None,
    cache_dir: str | None = None,
    landmarks: Sequence[str] = _LANDMARKS,
) -> Path:
    """Return where a model's or an adapter's files are on this host. This downloads nothing.

    A repository's snapshot in the Hugging Face cache is found by any one of the `landmarks`.
    """
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    from huggingface_hub import try_to_load_from_cache

    for file in landmarks:
        try:
            found = try_to_load_from_cache(name, file, cache_dir, revision)
        except ValueError:  # not a repository's name
            break
        if isinstance(found, str):
            return Path(found).parent
    raise UnreadableWeightsError(f"{name} is neither a folder nor in the Hugging Face cache")


def config_fields(config: Mapping[str, object]) -> dict[str, object]:
    return {f"config.{name}": value for name, value in _relevant(plain(config)).items()}


def plain(value: object) -> Any:
    """As JSON values, with anything else as its text."""
    return json.loads(json.dumps(value, default=str))


def _relevant(config: dict[str, object]) -> dict[str, object]:
    return {
        name: _relevant(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _IRRELEVANT
    }
