"""Hashes the files that determine what a model computes: its weight files and its custom code.

The digests go into the namespace, so that engines share pages only if their models are identical.

- `sources` finds the files from which an engine loaded its weights.
- `weight_digest` hashes those files, and `digest_cache` keeps the results between starts.
- `model_code` hashes code that comes with the model and not with the engine.
- `files` detects that a file has changed, without reading it.

Hashing can take minutes, and never ends on a mount that hangs. So an engine calls these functions
through `in_background`, and shares no page until the result is ready.
"""

from ascend_store.core.errors import UnreadableWeightsError
from ascend_store.engines.fingerprint.files import changed_since
from ascend_store.engines.fingerprint.model_code import model_classes, model_code_fields
from ascend_store.engines.fingerprint.sources import (
    WeightSource,
    processor_digest,
    secondary_sources,
    sources_digest,
)
from ascend_store.engines.fingerprint.weight_digest import weight_files, weight_files_digest
from ascend_store.utils.threads import in_background

__all__ = [
    "UnreadableWeightsError",
    "WeightSource",
    "changed_since",
    "in_background",
    "model_classes",
    "model_code_fields",
    "processor_digest",
    "secondary_sources",
    "sources_digest",
    "weight_files",
    "weight_files_digest",
]
