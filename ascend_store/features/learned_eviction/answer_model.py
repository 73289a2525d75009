"""Corrects the prediction of a run's reuse, once the request's answer has ended.

A long answer delays the next turn. A tool's result follows within seconds, while a person may take
minutes to reply to a final answer. How much each matters is learned from the node's own traffic.
"""

from math import log2

import numpy as np
from numpy.typing import NDArray

from ascend_store.features.learned_eviction.hazard_fit import (
    BAND_OFFSET,
    BASIS,
    Adam,
    Floats,
    clipped_exp,
    loss_derivatives,
    offset_gradient,
)
from ascend_store.protocol.answers import Answer, FinishReason
from ascend_store.protocol.eviction_scores import AGE_BAND_OF, MAX_AGE, NUM_AGE_BANDS

NUM_ANSWER_FEATURES = 7
_LEARNING_RATE, _WEIGHT_DECAY = 0.004, 0.002
_SCALE_LEARNING_RATE = 0.02


def length_band(answer: Answer) -> int:
    """Return the band of an answer's length in tokens, on the scale of the age bands."""
    return int(AGE_BAND_OF.item(min(answer.num_tokens, MAX_AGE)))


def answer_features(answer: Answer, age: int) -> list[float]:
    """Return the inputs for an answer that ended `age` lookups after its request had arrived, each
    scaled to a magnitude of about 1.

    A tool call has no input of its own: the other finish reasons are learned as departures from it.
    """
    log_length = log2(1 + min(answer.num_tokens, MAX_AGE)) / 2 - 4
    has_stopped = answer.finish_reason == FinishReason.STOP
    return [
        1,
        log_length,
        log2(1 + age) / 2 - 1,
        2 * has_stopped,
        has_stopped * log_length,
        answer.finish_reason == FinishReason.LENGTH,
        answer.finish_reason == FinishReason.ABORT,
    ]


class AnswerModel:
    """Predicts a term that is added to the log hazards of `ReusePredictor`. For an answer with the
    features x, whose length is in the band g, the term in the age band b is

        scale * (base[b] + (x @ effects @ BASIS)[b] + length_effects[b - g])

    The last part lets it learn that the time to the next turn is proportional to the length.
    `scale`, from 0 to 1, is fitted on held-out runs, on which nothing else is trained. So it
    shrinks the term where the other weights have only fitted noise.

    It is a linear model of its own, so that answers cannot disturb the predictions for engines that
    report none. As inputs of the predictor's hidden layer, answers that predict nothing cost half a
    percentage point of hits.
    """

    def __init__(self) -> None:
        shapes = [(NUM_ANSWER_FEATURES, len(BASIS)), (1, NUM_AGE_BANDS), (1, 2 * NUM_AGE_BANDS)]
        self._adam = Adam(shapes, _LEARNING_RATE, _WEIGHT_DECAY)
        self._effects, self._base, self._length_effects = self._adam.matrices
        self._scale_adam = Adam([(1, 1)], _SCALE_LEARNING_RATE, weight_decay=0)
        (self._scale,) = self._scale_adam.matrices

    def corrections(self, features: Floats, length_bands: NDArray[np.uint8]) -> Floats:
        """Return the term for each answer (row) in each age band (column)."""
        return self._scale * self._unscaled(features, length_bands)

    def learn(
        self,
        log_hazards: Floats,
        features: Floats,
        length_bands: NDArray[np.uint8],
        *,
        answer_ages: NDArray[np.int64],
        ages: NDArray[np.int64],
        reused: NDArray[np.bool_],
        is_held_out: NDArray[np.bool_],
    ) -> None:
        """Update the weights by one step on a batch of runs, for which `ReusePredictor` has
        predicted `log_hazards`. Only a run's life after its answer counts, which ended at the age
        in `answer_ages`. A run must be held out either in every batch or in none.
        """
        terms, held_out = self._unscaled(features, length_bands), is_held_out[:, None]
        hazards = clipped_exp(log_hazards + np.where(held_out, self._scale * terms, terms))
        errors = loss_derivatives(hazards, ages, reused, since=answer_ages)
        errors /= len(ages)
        self._scale_adam.step([(errors * terms)[is_held_out].sum(keepdims=True)])
        self._scale.clip(0, 1, out=self._scale)
        errors[is_held_out] = 0
        self._adam.step(
            [features.T @ (errors @ BASIS.T), errors.sum(0), offset_gradient(length_bands, errors)]
        )

    def _unscaled(self, features: Floats, length_bands: NDArray[np.uint8]) -> Floats:
        terms: Floats = features @ self._effects @ BASIS + self._base
        terms += self._length_effects.take(BAND_OFFSET[length_bands])
        return terms
