"""Reads the JSON file in which a storage product keeps its own configuration."""

import json
from pathlib import Path

from ascend_store.core.errors import SettingsError
from ascend_store.settings import read_file


def read_pairs(variable: str, path: Path) -> list[tuple[str, object]]:
    """Return the keys and values of a JSON object as pairs, so that duplicate keys can be seen.

    `variable` is the environment variable that named the file. It appears in errors.
    """
    data = read_file(path, variable)
    try:
        pairs = json.loads(data, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{variable}: {path} is not JSON: {error}") from None
    if not isinstance(pairs, tuple):
        raise SettingsError(f"{variable}: {path} must hold one JSON object")
    return list(pairs)
