"""Finds the files from which vLLM or SGLang has loaded a model. Their loaders work alike."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ascend_store.core.errors import UnreadableWeightsError
from ascend_store.core.namespace import digest
from ascend_store.engines.fingerprint.weight_digest import checkpoint_digest, weight_files
from ascend_store.engines.hugging_face import local_folder

_FOLDER_FORMATS = {"auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt"}
_FOLDER_FORMATS |= {"npcache", "runai_streamer", "sharded_state", "bitsandbytes", "layered"}
"""The load formats that take the weights from the model's own folder."""


class WeightSource(NamedTuple):
    name: str
    """A folder, or a repository of the Hugging Face hub."""
    revision: str | None = None
    load_format: str = "auto"
    commit: str | None = None
    """The commit from which the engine read a repository's config, if that is known."""
    subfolder: str = ""
    patterns: tuple[str, ...] = ()
    """The globs that pick the files, in place of the usual ones."""


def further_sources(model: object, main: WeightSource) -> list[WeightSource]:
    """Return the sources that a loaded model names itself. This reads no file.

    Ultravox, for one, takes its whole language model from another repository.
    """
    sources = []
    if patterns := getattr(model, "allow_patterns_overrides", None):
        sources.append(main._replace(patterns=tuple(patterns)))
    for other in getattr(model, "secondary_weights", None) or ():
        source = WeightSource(
            str(other.model_or_path),
            other.revision,
            main.load_format,
            subfolder=getattr(other, "subfolder", None) or "",
            patterns=tuple(getattr(other, "allow_patterns_overrides", None) or ()),
        )
        sources.append(source)
    return sources


def sources_digest(
    sources: Iterable[WeightSource], download_dir: str | None, loaded_after_ns: int | None
) -> str:
    """Return the `checkpoint_digest` of each source. This blocks while it reads."""
    digests, hashed = [], set[Path]()
    for source in sources:
        if source.load_format not in _FOLDER_FORMATS:
            raise UnreadableWeightsError(f"load format {source.load_format!r} reads no folder")
        folder = local_folder(source.name, source.revision, download_dir)
        # A snapshot of the hub's never changes, but which one a branch names does.
        is_snapshot = not Path(source.name).expanduser().is_dir()
        if is_snapshot and source.commit not in (None, folder.name):
            raise UnreadableWeightsError(f"the files in {folder} changed while the engine started")
        files = _files(source, folder / source.subfolder)
        if not hashed.issuperset(files):
            digests.append(checkpoint_digest(files, None if is_snapshot else loaded_after_ns))
            hashed.update(files)
    return " ".join(digests)


def processor_digest(folder: Path) -> str:
    """An image's hash covers its pixels, and not how the model's processor scales them."""
    try:
        files = sorted(folder.glob("*processor_config.json"))
        return digest([json.loads(path.read_bytes()) for path in files])
    except (OSError, ValueError) as error:
        raise UnreadableWeightsError(f"cannot read the processor in {folder}: {error}") from None


def _files(source: WeightSource, folder: Path) -> list[Path]:
    if not source.patterns:
        return weight_files(folder, prefer_pickles=source.load_format in ("pt", "npcache"))
    files = sorted({path for pattern in source.patterns for path in folder.glob(pattern)})
    if not files:
        raise UnreadableWeightsError(f"{folder} has no {' or '.join(source.patterns)}")
    return files
