"""Fingerprints a Transformers model in memory, which the program may modify at any time."""

import logging
import secrets
import time
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from ascend_store.engines.fingerprint import in_background, model_classes, model_code_fields
from ascend_store.engines.hugging_face import config_fields, plain
from ascend_store.worker.live_weights import (
    LiveDigest,
    checksum_weights,
    weight_tensors,
    weights_stamp,
)

logger = logging.getLogger(__name__)


class ModelState:
    """A snapshot of a model's identity: its config, its code and its weights.

    The code and the weights are hashed in the background. If the model changes, make a new
    snapshot.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self.started_at = model, time.monotonic()
        self._fields, self._change_markers = (
            _config_and_runtime_fields(model),
            _change_markers(model),
        )
        self._weights = LiveDigest([model], all_buffers=True)
        classes = model_classes([model]) | set(type(model.config).__mro__)
        self._code = in_background(partial(model_code_fields, classes, ()))
        self._identity: dict[str, object] | None = None

    def is_current(self) -> bool:
        """Return whether the model is unchanged since this snapshot was made."""
        model = self._model
        return self._change_markers == _change_markers(
            model
        ) and self._fields == _config_and_runtime_fields(model)

    def identity(self, timeout_s: float) -> dict[str, object] | None:
        """Return the `model` argument for a `Store`, or None if hashing does not end in time.

        The result is valid only if `is_current` is still true afterwards, since the model may have
        changed during hashing.
        """
        if self._identity is None:
            futures: list[Future[Any]] = [self._weights.future, self._code]
            if wait(futures, max(0.0, timeout_s)).not_done:
                return None
            try:
                hashed = self._code.result() | {"weights": self._weights.future.result()}
            except Exception as error:
                logger.warning("this model's pages are private, since it has no digest: %r", error)
                hashed = {"weights": f"private {secrets.token_hex(16)}"}
            self._identity = self._fields | hashed
        return self._identity

    def close(self) -> None:
        """Stop hashing the weights."""
        self._weights.cancel()


def _change_markers(model: PreTrainedModel) -> object:
    """Return a cheap value that changes when the model's weights or classes do.

    Torch's version counters catch most writes. The checksum catches the others, such as writes
    through `.data`.
    """
    stamp = weights_stamp(weight_tensors(model, all_buffers=True))
    return stamp, checksum_weights(model, all_buffers=True), model_classes([model])


def _config_and_runtime_fields(model: PreTrainedModel) -> dict[str, object]:
    """Return the namespace fields that need no hashing."""
    devices = sorted({parameter.device.type for parameter in model.parameters()})
    return config_fields(model.config.to_dict()) | {
        "name": type(model).__name__,
        "transformers_version": transformers.__version__,
        "torch_version": str(torch.__version__),
        "device": devices,
        "attention": plain(model.config._attn_implementation),
    }
