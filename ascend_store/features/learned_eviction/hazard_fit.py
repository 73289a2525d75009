"""The parts that the two hazard models share: curves over the age bands, the loss, and Adam."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ascend_store.protocol.eviction_scores import AGE_BAND_EDGES, AGE_BAND_OF, NUM_AGE_BANDS

Floats = NDArray[np.float32]

NO_BAND = NUM_AGE_BANDS
"""Stands in for the index of an age band when the time between two uses is unknown, as it is for a
conversation's first turn.
"""

_BANDS = np.arange(NUM_AGE_BANDS)
_BAND_STARTS = AGE_BAND_EDGES[:-1].astype(np.float32)
BAND_WIDTHS = np.diff(AGE_BAND_EDGES).astype(np.float32)
BASIS = np.vstack(
    [np.ones(NUM_AGE_BANDS), np.exp(-((_BANDS - _BANDS[::4, None]) ** 2) / 18) / 2]
).astype(np.float32)
"""The basis functions from which the model builds a curve over the age bands (columns). The first
row is a constant, and each other row is a Gaussian bump that overlaps its neighbours.

Each input's effect is a weighted sum of these, so that neighbouring bands share their evidence.
"""
BAND_OFFSET = np.vstack(
    [NUM_AGE_BANDS + _BANDS - _BANDS[:, None], np.zeros(NUM_AGE_BANDS, np.int64)]
)
"""A table of indices into the weights with which the model learns that a prompt tends to be reused
after about the same gap as before. Gaps and ages are grouped into ranges called bands.

If an earlier gap between uses fell into band g, the weight for a reuse in band b depends only on b
- g. The element [g, b] is that weight's index. The row `NO_BAND`, for an unknown gap, is all 0.
"""


def clipped_exp(log_hazards: Floats) -> Floats:
    """Return the hazards that have these logarithms, which are first clipped to [-12, 1.5]."""
    hazards: Floats = np.exp(np.minimum(np.maximum(log_hazards, -12), 1.5))
    return hazards


def loss_derivatives(
    hazards: Floats,
    ages: NDArray[np.int64],
    reused: NDArray[np.bool_],
    since: NDArray[np.int64] | None = None,
) -> Floats:
    """Return the derivative of each run's loss by the logarithms of its hazards H.

    Each run was either `reused` at its age, or has reached that age without reuse (it is censored).
    The loss is the negative log-likelihood of a piecewise exponential model, where exposure[b] is
    the fraction of band b that the run has lived through, after the age `since` if that is given:

        loss = sum(H * exposure) - reused * log H[band of age]
    """
    exposure = _exposure(ages) if since is None else _exposure(ages) - _exposure(since)
    errors = hazards * exposure
    errors[np.arange(len(ages)), AGE_BAND_OF[ages]] -= reused
    return errors


def offset_gradient(bands: NDArray[np.uint8], errors: Floats) -> NDArray[np.floating]:
    """Return the gradient of weights that each run reads through `BAND_OFFSET[its band]`."""
    gradient = np.bincount(BAND_OFFSET[bands].ravel(), errors.ravel(), 2 * NUM_AGE_BANDS)
    return gradient.astype(np.float64, copy=False)


def _exposure(ages: NDArray[np.int64]) -> Floats:
    fractions = (ages[:, None].astype(np.float32) + 0.5 - _BAND_STARTS) / BAND_WIDTHS
    return fractions.clip(0, 1).astype(np.float32, copy=False)


class Adam:
    """A model's weights, which start at 0, and the state of the optimizer that trains them.

    The node has no torch, so the models compute their gradients by hand. At step t:

        g        = gradient + weight_decay * weights
        m       += 0.1 * (g - m)
        v       += max(0.01, 1 / t) * (g ** 2 - v)
        weights -= learning_rate * m / (sqrt(v) + 0.001)
    """

    def __init__(
        self, shapes: Sequence[tuple[int, int]], learning_rate: float, weight_decay: float
    ) -> None:
        ends = np.cumsum([rows * columns for rows, columns in shapes])
        self._weights, self._first_moment, self._second_moment = np.zeros((3, ends[-1]), np.float32)
        self.matrices: list[Floats] = list(
            map(np.reshape, np.split(self._weights, ends[:-1]), shapes)
        )
        """The weights in the given shapes. They are views, which each step changes in place."""
        self._learning_rate, self._weight_decay = learning_rate, weight_decay
        self._num_steps = 0

    def step(self, gradients: Sequence[NDArray[np.floating]]) -> None:
        """Update the weights, given the gradients of all `matrices` in the same order."""
        gradient = np.concatenate(gradients, axis=None) + self._weight_decay * self._weights
        self._num_steps += 1
        self._first_moment += 0.1 * (gradient - self._first_moment)
        self._second_moment += max(0.01, 1 / self._num_steps) * (gradient**2 - self._second_moment)
        scale = np.sqrt(self._second_moment) + 1e-3
        self._weights -= self._learning_rate * self._first_moment / scale
