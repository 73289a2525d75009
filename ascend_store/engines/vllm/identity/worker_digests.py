"""Hashes a worker's weight files, model code and live weights, in background threads."""

import logging
import secrets
from concurrent.futures import Future, wait
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch

from ascend_store.core.errors import UnreadableWeightsError
from ascend_store.engines.fingerprint import in_background, model_classes
from ascend_store.engines.vllm.identity import namespace_fields
from ascend_store.worker.live_weights import LiveDigest, sample_weights

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = logging.getLogger(__name__)


class FileDigests(NamedTuple):
    """A worker's digests of the weight files and of the model's code on its host.

    Each `_error` field says why that digest failed, or is "" if it did not fail.
    """

    weights: str
    """The digest of the weight files. It is empty if this worker skipped them or failed."""
    weights_error: str
    code: dict[str, object]
    """The namespace fields for the model's code."""
    code_error: str


class WorkerDigests:
    """Starts a worker's digests, and returns their results when the scheduler polls for them.

    Every method runs on the worker's main thread, and returns at once unless it has a timeout.
    """

    def __init__(
        self, config: "VllmConfig", model: torch.nn.Module | None, hashes_weight_files: bool
    ) -> None:
        """Start hashing the weight files in the background, if `hashes_weight_files` is true.

        Call this right after the weights are loaded, so that the hashing overlaps vLLM's warm-up.
        """
        self._config, self._started_ns = config, namespace_fields.started_ns(config)
        work = partial(namespace_fields.loaded_weights_digest, config, self._started_ns, model)
        self._weight_files: Future[str] = in_background(work if hashes_weight_files else str)
        self._code: Future[dict[str, object]] | None = None
        self._live: LiveDigest | None = None

    def files(self, models: list[torch.nn.Module]) -> FileDigests | None:
        """Return the digests of the files, or None while they are being hashed."""
        if self._code is None:
            classes = model_classes(models)
            work = partial(namespace_fields.code_fields, self._config, classes, self._started_ns)
            self._code = in_background(work)
        if not (self._weight_files.done() and self._code.done()):
            return None
        weights_error, code_error = self._weight_files.exception(), self._code.exception()
        return FileDigests(
            weights="" if weights_error else self._weight_files.result(),
            weights_error=_error_text(weights_error),
            code={} if code_error else self._code.result(),
            code_error=_error_text(code_error),
        )

    def start_live(self, models: list[torch.nn.Module]) -> list[str]:
        """Start hashing all of the live weights in the background.

        Return at once, for each model, a digest of a small sample of its weights.
        """
        self.cancel_live()
        try:
            samples = [sample_weights(model) for model in models]
            self._live = LiveDigest(models)
        except Exception:  # a random digest matches no other weights
            logger.exception("cannot read the weights")
            return [secrets.token_hex(16)]
        return samples

    def live(self, timeout_s: float) -> str | None:
        """Return the digest that `start_live` began, or None if it is not ready in time.

        If hashing failed, the result is random, so that it matches no other weights.
        """
        if self._live is None:
            return secrets.token_hex(16)
        if not wait([self._live.future], timeout_s).done:
            return None
        if (error := self._live.future.exception()) is not None:
            logger.warning("cannot hash the weights: %s", _error_text(error))
            self._live = None
            return secrets.token_hex(16)
        return self._live.future.result()

    def cancel_live(self) -> None:
        """Cancel the live digest. Once this returns, no hashing thread reads the weights."""
        live, self._live = self._live, None
        if live is not None:
            live.cancel()


def _error_text(error: BaseException | None) -> str:
    if error is None:
        return ""
    return str(error) if isinstance(error, UnreadableWeightsError) else repr(error)
