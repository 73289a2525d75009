"""The digests that a worker computes in the background, and that its scheduler asks for."""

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
    """What a worker has found in its host's files."""

    checkpoint: str
    """Empty if this worker does not hash the checkpoint, or cannot."""
    weights_error: str
    code: dict[str, object]
    code_error: str


class WorkerDigests:
    """Every method runs on the worker's own thread, and returns at once unless it has a timeout."""

    def __init__(
        self, config: "VllmConfig", model: torch.nn.Module | None, hashes_weight_files: bool
    ) -> None:
        """Make it once the weights are loaded. Hashing then overlaps the engine's warm-up."""
        self._config, self._started_ns = config, namespace_fields.started_ns(config)
        work = partial(namespace_fields.checkpoint_id, config, self._started_ns, model)
        self._checkpoint: Future[str] = in_background(work if hashes_weight_files else str)
        self._code: Future[dict[str, object]] | None = None
        self._live: LiveDigest | None = None

    def files(self, models: list[torch.nn.Module]) -> FileDigests | None:
        """Return None while the files are being hashed."""
        if self._code is None:
            classes = model_classes(models)
            work = partial(namespace_fields.code_fields, self._config, classes, self._started_ns)
            self._code = in_background(work)
        if not (self._checkpoint.done() and self._code.done()):
            return None
        weights_error, code_error = self._checkpoint.exception(), self._code.exception()
        return FileDigests(
            checkpoint="" if weights_error else self._checkpoint.result(),
            weights_error=_describe(weights_error),
            code={} if code_error else self._code.result(),
            code_error=_describe(code_error),
        )

    def start_live(self, models: list[torch.nn.Module]) -> list[str]:
        """Start hashing the weights in memory, and return a sample of each model's."""
        self.cancel_live()
        try:
            samples = [sample_weights(model) for model in models]
            self._live = LiveDigest(models)
        except Exception:  # weights that cannot be read are like no others
            logger.exception("cannot read the weights")
            return [secrets.token_hex(16)]
        return samples

    def live(self, timeout_s: float) -> str | None:
        """Return the digest that `start_live` began, or None if it has not come in time."""
        if self._live is None:
            return secrets.token_hex(16)
        if not wait([self._live.future], timeout_s).done:
            return None
        if (error := self._live.future.exception()) is not None:
            logger.warning("cannot hash the weights: %s", _describe(error))
            self._live = None
            return secrets.token_hex(16)
        return self._live.future.result()

    def cancel_live(self) -> None:
        """Afterwards no thread of ours reads the weights."""
        live, self._live = self._live, None
        if live is not None:
            live.cancel()


def _describe(error: BaseException | None) -> str:
    if error is None:
        return ""
    return str(error) if isinstance(error, UnreadableWeightsError) else repr(error)
