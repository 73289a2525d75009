"""Finds the files from which vLLM or SGLang has loaded a model. Their loaders work alike."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ascend_store.core.errors import UnreadableWeightsError
from ascend_store.core.namespace import digest
from ascend_store.engines.fingerprint.weight_digest import weight_files, weight_files_digest
from ascend_store.engines.hugging_face import local_folder

_FOLDER_FORMATS = {"auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt"}
_FOLDER_FORMATS |= {"npcache", "runai_streamer", "sharded_state", "bitsandbytes", "layered"}
"""The values of the engine's `--load-format` that read the weights from the model's own folder."""


class WeightSource(NamedTuple):
    """One location from which an engine loads weights."""

    name: str
    """A folder, or a repository of the Hugging Face hub."""
    revision: str | None = None
    load_format: str = "auto"
    commit: str | None = None
    """The commit from which the engine read a repository's config, if that is known."""
    subfolder: str = ""
    patterns: tuple[str, ...] = ()
    """Glob patterns that select the weight files. If empty, `weight_files` selects them."""


def secondary_sources(model: object, main: WeightSource) -> list[WeightSource]:
    """Return the additional weight sources that a loaded model declares. This reads no file.

    Ultravox, for example, loads its whole language model from another repository.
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
    """Return the sources' `weight_files_digest`s, joined by spaces. This blocks while it reads.

    Raises `UnreadableWeightsError` if a source is not a local folder or has changed during
    start-up.
    """
    digests, hashed = [], set[Path]()
    for source in sources:
        if source.load_format not in _FOLDER_FORMATS:
            raise UnreadableWeightsError(
                f"load format {source.load_format!r} does not read the model's folder"
            )
        folder = local_folder(source.name, source.revision, download_dir)
        # A Hugging Face snapshot never changes, but a branch can move to another snapshot.
        is_snapshot = not Path(source.name).expanduser().is_dir()
        if is_snapshot and source.commit not in (None, folder.name):
            raise UnreadableWeightsError(f"the files in {folder} changed while the engine started")
        files = _source_files(source, folder / source.subfolder)
        if not hashed.issuperset(files):
            digests.append(weight_files_digest(files, None if is_snapshot else loaded_after_ns))
            hashed.update(files)
    return " ".join(digests)


def processor_digest(folder: Path) -> str:
    """Return a digest of the configs of the media processors in a model's folder.

    The namespace needs this digest, because the image hash in a page's key covers the pixels, but
    not how the processor resizes or normalises them.
    """
    try:
        files = sorted(folder.glob("*processor_config.json"))
        return digest([json.loads(path.read_bytes()) for path in files])
    except (OSError, ValueError) as error:
        raise UnreadableWeightsError(f"cannot read the processor in {folder}: {error}") from None


def _source_files(source: WeightSource, folder: Path) -> list[Path]:
    if not source.patterns:
        return weight_files(folder, prefer_pickles=source.load_format in ("pt", "npcache"))
    files = sorted({path for pattern in source.patterns for path in folder.glob(pattern)})
    if not files:
        raise UnreadableWeightsError(f"{folder} has no {' or '.join(source.patterns)}")
    return files
