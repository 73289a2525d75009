"""Digests of the files that decide what a model computes: its checkpoint and its own code.

Reading them can take minutes, and never ends on a mount that hangs. So an engine calls these
functions through `in_background`, and shares no page until the result is there.
"""

from ascend_store.core.errors import UnreadableWeightsError
from ascend_store.engines.fingerprint.files import changed_since
from ascend_store.engines.fingerprint.model_code import model_classes, model_code_fields
from ascend_store.engines.fingerprint.sources import (
    WeightSource,
    further_sources,
    processor_digest,
    sources_digest,
)
from ascend_store.engines.fingerprint.weight_digest import checkpoint_digest, weight_files
from ascend_store.utils.threads import in_background

__all__ = [
    "UnreadableWeightsError",
    "WeightSource",
    "changed_since",
    "checkpoint_digest",
    "further_sources",
    "in_background",
    "model_classes",
    "model_code_fields",
    "processor_digest",
    "sources_digest",
    "weight_files",
]
