"""A hazard model that predicts when a run of pages will be reused, and scores the run from that.

Time is counted in lookups, because keeping a page costs nothing while no request competes for its
memory. So the request rate does not matter, an idle night teaches the model nothing, and a replay
gives the same hits at any speed.
"""

import numpy as np
from numpy.typing import NDArray

from ascend_store.protocol.eviction_scores import AGE_BAND_EDGES, AGE_BAND_OF, NUM_AGE_BANDS

Floats = NDArray[np.float32]

NO_BAND = NUM_AGE_BANDS
"""Stands in for the index of an age band when the time between two uses is unknown, as it is for a
conversation's first turn.
"""

_BANDS = np.arange(NUM_AGE_BANDS)
_BAND_STARTS, _BAND_WIDTHS = (
    AGE_BAND_EDGES[:-1].astype(np.float32),
    np.diff(AGE_BAND_EDGES).astype(np.float32),
)
_NOT_BEFORE = _BANDS[:, None] <= _BANDS
_BASIS = np.vstack(
    [np.ones(NUM_AGE_BANDS), np.exp(-((_BANDS - _BANDS[::4, None]) ** 2) / 18) / 2]
).astype(np.float32)
"""The basis functions from which the model builds a curve over the age bands (columns). The first
row is a constant, and each other row is a Gaussian bump that overlaps its neighbours.

Each input's effect is a weighted sum of these, so that neighbouring bands share their evidence.
"""
_BAND_OFFSET = np.vstack(
    [NUM_AGE_BANDS + _BANDS - _BANDS[:, None], np.zeros(NUM_AGE_BANDS, np.int64)]
)
"""A table of indices into the weights with which the model learns that a prompt tends to be reused
after about the same gap as before. Gaps and ages are grouped into ranges called bands.

If an earlier gap between uses fell into band g, the weight for a reuse in band b depends only on b
- g. The element [g, b] is that weight's index. The row `NO_BAND`, for an unknown gap, is all 0.
"""

_NUM_HIDDEN = 16
_PRIOR_LOG_HAZARD = -4.0
_LEARNING_RATE, _WEIGHT_DECAY = 0.008, 0.001


class ReusePredictor:
    """Predicts how likely a run of pages is to be reused at each age. Ages are counted in lookups,
    and are grouped into ranges called *bands*. The output H[b] is the cumulative hazard of reuse in
    band b.

    A run that enters band b without having been reused is reused within that band with probability
    1 - exp(-H[b]). For a run with the features x:

        inputs   = [x, relu(x @ hidden)]
        log H[b] = prior + base[b] + (inputs @ effects @ BASIS)[b]
                   + gap_effects[0][b - g0] + gap_effects[1][b - g1]

    The logarithm is clipped to [-12, 1.5]. g0 and g1 are the two columns of `gaps`: the bands of
    the run's latest gap and of its conversation's mean gap. Their terms let the model learn that a
    prompt which returned after some gap often returns after a similar gap.
    """

    def __init__(self, num_features: int) -> None:
        shapes = [
            (num_features + _NUM_HIDDEN, len(_BASIS)),
            (num_features, _NUM_HIDDEN),
            (1, NUM_AGE_BANDS),
            (2, 2 * NUM_AGE_BANDS),
        ]
        ends = np.cumsum([rows * columns for rows, columns in shapes])
        self._weights, self._first_moment, self._second_moment = np.zeros((3, ends[-1]), np.float32)
        # These four are views of `_weights`, so one update changes them all.
        self._effects, self._hidden, self._base, self._gap_effects = map(
            np.reshape, np.split(self._weights, ends[:-1]), shapes
        )
        self._hidden[:] = np.random.default_rng(0).normal(0, 0.5, self._hidden.shape)
        self._num_steps = 0
        self._tabulate()

    def log_scores(self, features: Floats, gaps: NDArray[np.uint8]) -> NDArray[np.float64]:
        """Return the logarithm of the score of each run (row) in each age band (column).

        The score is the expected number of hits per lookup spent in memory, if the run is kept
        until the age that maximises that ratio. This is a Gittins index. For a run in band a:

            survival[b] = exp(-sum(H[:b]))                 not reused before band b
            hits[b]     = survival[b] * (1 - exp(-H[b]))   reused in band b
            time[b]     = hits[b] * width[b] / H[b]        expected lookups spent in band b
            score[a]    = max over c >= a of  sum(hits[a..c]) / sum(time[a..c])
        """
        hazards = self._hazards(self._inputs(features), gaps).astype(np.float64)
        hits = np.exp(hazards - hazards.cumsum(1)) * -np.expm1(-hazards)
        hits_and_time = np.array([hits, hits / hazards * _BAND_WIDTHS])
        hits, time = (hits_and_time[:, :, None] * _NOT_BEFORE).cumsum(3)
        best: NDArray[np.float64] = (hits / (time + 1e-300)).max(2)
        return np.log(best)

    def learn(
        self,
        features: Floats,
        gaps: NDArray[np.uint8],
        ages: NDArray[np.int64],
        reused: NDArray[np.bool_],
    ) -> None:
        """Update the weights by one step of Adam on a batch of runs.

        Each run was either `reused` at its age, or has reached that age without reuse (it is
        censored). The loss is the negative log-likelihood of a piecewise exponential model, where
        exposure[b] is the fraction of band b that the run has lived through:

            loss = mean over runs of (sum(H * exposure) - reused * log H[band of age])
                   + WEIGHT_DECAY / 2 * sum(weights ** 2)

        `errors` is the derivative of the loss by log H, ignoring the clipping, and is propagated
        back by hand because the node has no torch. With the gradient g, at step t:

            m       += 0.1 * (g - m)
            v       += max(0.01, 1 / t) * (g ** 2 - v)
            weights -= LEARNING_RATE * m / (sqrt(v) + 0.001)
        """
        inputs = self._inputs(features)
        exposure = ((ages[:, None].astype(np.float32) + 0.5 - _BAND_STARTS) / _BAND_WIDTHS).clip(
            0, 1
        )
        errors = self._hazards(inputs, gaps) * exposure
        errors[np.arange(len(ages)), AGE_BAND_OF[ages]] -= reused
        errors /= len(ages)
        basis_errors = errors @ _BASIS.T
        hidden_errors = (
            basis_errors @ self._effects[-_NUM_HIDDEN:].T * (inputs[:, -_NUM_HIDDEN:] > 0)
        )
        gradients = [
            inputs.T @ basis_errors,
            features.T @ hidden_errors,
            errors.sum(0),
            *(
                np.bincount(_BAND_OFFSET[gap].ravel(), errors.ravel(), 2 * NUM_AGE_BANDS)
                for gap in gaps.T
            ),
        ]
        gradient = np.concatenate(gradients, axis=None) + _WEIGHT_DECAY * self._weights
        self._num_steps += 1
        self._first_moment += 0.1 * (gradient - self._first_moment)
        self._second_moment += max(0.01, 1 / self._num_steps) * (gradient**2 - self._second_moment)
        self._weights -= _LEARNING_RATE * self._first_moment / (np.sqrt(self._second_moment) + 1e-3)
        self._tabulate()

    def _tabulate(self) -> None:
        """Precompute the terms of the predicted log hazard that depend only on the gaps between a
        run's uses, as tables with a row for each age band of a gap. Call this whenever the weights
        change.
        """
        self._by_gap, self._by_mean_gap = self._gap_effects[:, _BAND_OFFSET]
        self._by_gap += self._base + _PRIOR_LOG_HAZARD

    def _inputs(self, features: Floats) -> Floats:
        return np.concatenate([features, np.maximum(features @ self._hidden, 0)], 1)

    def _hazards(self, inputs: Floats, gaps: NDArray[np.uint8]) -> Floats:
        # In this order each product is too small for BLAS to wake its threads.
        log_hazards = inputs @ self._effects @ _BASIS + self._by_gap.take(gaps[:, 0], 0)
        log_hazards += self._by_mean_gap.take(gaps[:, 1], 0)
        hazards: Floats = np.exp(np.minimum(np.maximum(log_hazards, -12), 1.5))
        return hazards
