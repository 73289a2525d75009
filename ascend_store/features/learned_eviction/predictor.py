"""A hazard model that predicts when a run of pages will be reused, and scores the run from that.

Time is counted in lookups, because keeping a page costs nothing while no request competes for its
memory. So the request rate does not matter, an idle night teaches the model nothing, and a replay
gives the same hits at any speed.
"""

import numpy as np
from numpy.typing import NDArray

from ascend_store.features.learned_eviction.hazard_fit import (
    BAND_OFFSET,
    BAND_WIDTHS,
    BASIS,
    Adam,
    Floats,
    clipped_exp,
    loss_derivatives,
    offset_gradient,
)
from ascend_store.protocol.eviction_scores import NUM_AGE_BANDS

_NOT_BEFORE = np.tri(NUM_AGE_BANDS, dtype=np.bool_).T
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

    g0 and g1 are the two columns of `gaps`: the bands of the run's latest gap and of its
    conversation's mean gap. Their terms let the model learn that a prompt which returned after some
    gap often returns after a similar gap.
    """

    def __init__(self, num_features: int) -> None:
        shapes = [
            (num_features + _NUM_HIDDEN, len(BASIS)),
            (num_features, _NUM_HIDDEN),
            (1, NUM_AGE_BANDS),
            (2, 2 * NUM_AGE_BANDS),
        ]
        self._adam = Adam(shapes, _LEARNING_RATE, _WEIGHT_DECAY)
        self._effects, self._hidden, self._base, self._gap_effects = self._adam.matrices
        self._hidden[:] = np.random.default_rng(0).normal(0, 0.5, self._hidden.shape)
        self._tabulate()

    def log_hazards(self, features: Floats, gaps: NDArray[np.uint8]) -> Floats:
        """Return log H for each run (row) in each age band (column)."""
        return self._log_hazards(self._inputs(features), gaps)

    def learn(
        self,
        features: Floats,
        gaps: NDArray[np.uint8],
        ages: NDArray[np.int64],
        reused: NDArray[np.bool_],
    ) -> Floats:
        """Update the weights by one step on a batch of runs, each of which was either `reused` at
        its age, or has reached that age without reuse. Return their log H from before the step.
        """
        inputs = self._inputs(features)
        log_hazards = self._log_hazards(inputs, gaps)
        errors = loss_derivatives(clipped_exp(log_hazards), ages, reused)
        errors /= len(ages)
        basis_errors = errors @ BASIS.T
        hidden_errors = (
            basis_errors @ self._effects[-_NUM_HIDDEN:].T * (inputs[:, -_NUM_HIDDEN:] > 0)
        )
        self._adam.step(
            [
                inputs.T @ basis_errors,
                features.T @ hidden_errors,
                errors.sum(0),
                *(offset_gradient(gap, errors) for gap in gaps.T),
            ]
        )
        self._tabulate()
        return log_hazards

    def _tabulate(self) -> None:
        """Precompute the terms of the predicted log hazard that depend only on the gaps between a
        run's uses, as tables with a row for each age band of a gap. Call this whenever the weights
        change.
        """
        self._by_gap, self._by_mean_gap = self._gap_effects[:, BAND_OFFSET]
        self._by_gap += self._base + _PRIOR_LOG_HAZARD

    def _inputs(self, features: Floats) -> Floats:
        return np.concatenate([features, np.maximum(features @ self._hidden, 0)], 1)

    def _log_hazards(self, inputs: Floats, gaps: NDArray[np.uint8]) -> Floats:
        # In this order each product is too small for BLAS to wake its threads.
        log_hazards: Floats = inputs @ self._effects @ BASIS + self._by_gap.take(gaps[:, 0], 0)
        log_hazards += self._by_mean_gap.take(gaps[:, 1], 0)
        return log_hazards


def log_scores(log_hazards: Floats) -> NDArray[np.float64]:
    """Return the logarithm of the score of each run (row) in each age band (column).

    The score is the expected number of hits per lookup spent in memory, if the run is kept
    until the age that maximises that ratio. This is a Gittins index. For a run in band a:

        survival[b] = exp(-sum(H[:b]))                 not reused before band b
        hits[b]     = survival[b] * (1 - exp(-H[b]))   reused in band b
        time[b]     = hits[b] * width[b] / H[b]        expected lookups spent in band b
        score[a]    = max over c >= a of  sum(hits[a..c]) / sum(time[a..c])
    """
    hazards = clipped_exp(log_hazards).astype(np.float64)
    hits = np.exp(hazards - hazards.cumsum(1)) * -np.expm1(-hazards)
    hits_and_time = np.array([hits, hits / hazards * BAND_WIDTHS])
    hits, time = (hits_and_time[:, :, None] * _NOT_BEFORE).cumsum(3)
    best: NDArray[np.float64] = (hits / (time + 1e-300)).max(2)
    return np.log(best)
