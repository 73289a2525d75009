"""The rules, kept where the node finds them when it starts."""

import os
from collections.abc import Iterable
from pathlib import Path

from google.protobuf.message import DecodeError

from ascend_store.core.errors import StoreError
from ascend_store.settings import Settings
from ascend_store.v1 import admin_pb2 as pb

_NAME = "rules.v1"


def load(settings: Settings) -> list[pb.Rule]:
    """Without a damaged file's rules, invalidated pages would come back."""
    rules: list[pb.Rule] = []
    for path in filter(Path.exists, _paths(settings)):
        try:
            rules += pb.ListRulesResponse.FromString(path.read_bytes()).rules
        except (OSError, DecodeError) as error:
            raise StoreError(f"cannot read the rules in {path}: {error}") from None
    return rules


def save(settings: Settings, rules: Iterable[pb.Rule]) -> None:
    content = pb.ListRulesResponse(rules=rules).SerializeToString()
    for path in _paths(settings):
        with (new := path.with_suffix(".new")).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        new.replace(path)


def _paths(settings: Settings) -> list[Path]:
    """The disk's copy lasts as long as the pages that it rules."""
    return [folder / _NAME for folder in (settings.admin_dir, settings.disk) if folder]
