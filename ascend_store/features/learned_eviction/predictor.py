"""Learns when runs of pages are asked for again, and so what it is worth to keep them.

Time is counted in lookups. Memory costs nothing while nobody wants it, so nothing here depends on
the traffic's pace, a quiet night is no evidence, and a replay at any speed gives the same hits.
"""

import numpy as np
from numpy.typing import NDArray

from ascend_store.protocol.eviction_scores import AGE_BAND_EDGES, AGE_BAND_OF, NUM_AGE_BANDS

Floats = NDArray[np.float32]

NO_BAND = NUM_AGE_BANDS

_BANDS = np.arange(NUM_AGE_BANDS)
_STARTS, _WIDTHS = (
    AGE_BAND_EDGES[:-1].astype(np.float32),
    np.diff(AGE_BAND_EDGES).astype(np.float32),
)
_NOT_BEFORE = _BANDS[:, None] <= _BANDS
_SHAPES = np.vstack(
    [np.ones(NUM_AGE_BANDS), np.exp(-((_BANDS - _BANDS[::4, None]) ** 2) / 18) / 2]
).astype(np.float32)
"""An input's effect is a sum of these, so that neighbouring bands learn from each other."""
_DISTANCE = np.vstack([NUM_AGE_BANDS + _BANDS - _BANDS[:, None], np.zeros(NUM_AGE_BANDS, np.int64)])
"""From the band of an earlier gap to each band. 0 from `NO_BAND`."""

_NUM_HIDDEN = 16
_PRIOR = -4.0
_STEP, _DECAY = 0.008, 0.001


class ReusePredictor:
    """The rate of reuse in each band of age, for a run that has not been reused yet.

    Its logarithm is the sum of a base, the effects of the run's traits and of one small hidden
    layer, and an *echo* of two earlier gaps: what came back after so long often does so again.
    """

    def __init__(self, num_traits: int) -> None:
        shapes = [
            (num_traits + _NUM_HIDDEN, len(_SHAPES)),
            (num_traits, _NUM_HIDDEN),
            (1, NUM_AGE_BANDS),
            (2, 2 * NUM_AGE_BANDS),
        ]
        ends = np.cumsum([rows * columns for rows, columns in shapes])
        self._weights, self._mean, self._square = np.zeros((3, ends[-1]), np.float32)
        self._effects, self._hidden, self._base, self._echoes = map(
            np.reshape, np.split(self._weights, ends[:-1]), shapes
        )
        self._hidden[:] = np.random.default_rng(0).normal(0, 0.5, self._hidden.shape)
        self._num_steps = 0
        self._tabulate()

    def worth(self, traits: Floats, gaps: NDArray[np.uint8]) -> NDArray[np.float64]:
        """For each run and band, the logarithm of the hits to come for each lookup that it is kept,
        if it is kept for as long as makes that greatest.
        """
        rates = self._rates(self._inputs(traits), gaps).astype(np.float64)
        hits = np.exp(rates - rates.cumsum(1)) * -np.expm1(-rates)
        both = np.array([hits, hits / rates * _WIDTHS])
        hits, time = (both[:, :, None] * _NOT_BEFORE).cumsum(3)
        best: NDArray[np.float64] = (hits / (time + 1e-300)).max(2)
        return np.log(best)

    def learn(
        self,
        traits: Floats,
        gaps: NDArray[np.uint8],
        ages: NDArray[np.int64],
        reused: NDArray[np.bool_],
    ) -> None:
        """One step of Adam. Each run was reused at that age, or has not been so far."""
        inputs = self._inputs(traits)
        lived = ((ages[:, None].astype(np.float32) + 0.5 - _STARTS) / _WIDTHS).clip(0, 1)
        errors = self._rates(inputs, gaps) * lived
        errors[np.arange(len(ages)), AGE_BAND_OF[ages]] -= reused
        errors /= len(ages)
        by_shape = errors @ _SHAPES.T
        behind = by_shape @ self._effects[-_NUM_HIDDEN:].T * (inputs[:, -_NUM_HIDDEN:] > 0)
        slopes = [
            inputs.T @ by_shape,
            traits.T @ behind,
            errors.sum(0),
            *(
                np.bincount(_DISTANCE[gap].ravel(), errors.ravel(), 2 * NUM_AGE_BANDS)
                for gap in gaps.T
            ),
        ]
        slope = np.concatenate(slopes, axis=None) + _DECAY * self._weights
        self._num_steps += 1
        self._mean += 0.1 * (slope - self._mean)
        self._square += max(0.01, 1 / self._num_steps) * (slope**2 - self._square)
        self._weights -= _STEP * self._mean / (np.sqrt(self._square) + 1e-3)
        self._tabulate()

    def _tabulate(self) -> None:
        self._by_gap, self._by_pace = self._echoes[:, _DISTANCE]
        self._by_gap += self._base + _PRIOR

    def _inputs(self, traits: Floats) -> Floats:
        return np.concatenate([traits, np.maximum(traits @ self._hidden, 0)], 1)

    def _rates(self, inputs: Floats, gaps: NDArray[np.uint8]) -> Floats:
        # In this order each product is too small for BLAS to wake its threads.
        logs = inputs @ self._effects @ _SHAPES + self._by_gap.take(gaps[:, 0], 0)
        logs += self._by_pace.take(gaps[:, 1], 0)
        rates: Floats = np.exp(np.minimum(np.maximum(logs, -12), 1.5))
        return rates
