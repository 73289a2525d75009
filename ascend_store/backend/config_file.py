"""Reading the JSON file in which a product keeps its own configuration."""

import json
from pathlib import Path

from ascend_store.core.errors import SettingsError
from ascend_store.settings import read_file


def read_pairs(variable: str, path: Path) -> list[tuple[str, object]]:
    """Each key with its value, so that one that is given twice shows. `variable` names the file."""
    data = read_file(path, variable)
    try:
        pairs = json.loads(data, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{variable}: {path} is not JSON: {error}") from None
    if not isinstance(pairs, tuple):
        raise SettingsError(f"{variable}: {path} must hold one JSON object")
    return list(pairs)
