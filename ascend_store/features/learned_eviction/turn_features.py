"""The inputs of the reuse predictor: what a request's keys reveal about its conversation."""

from math import log2
from typing import NamedTuple

NUM_FEATURES = 21


class Turn(NamedTuple):
    """Describes one request as a turn of a conversation, with the numbers from which the eviction
    policy predicts whether its pages will be reused. Lengths are in pages.
    """

    length: float = 0
    shared: int = 0
    """The number of leading pages that other conversations have also used."""
    new: float = 0
    """The number of pages that no earlier request had."""
    dropped: int = 0
    """The number of the previous turn's pages that this turn does not include."""
    number: int = 0
    """The number of earlier turns in the conversation."""
    repeats: int = 0
    """How many times this turn's identical prompt was looked up again, for example while the
    request waited in the engine's queue, or by a second engine.
    """
    mean_log_gap: float = 0
    """A moving average of log2 of the gaps between the conversation's turns. A gap is the number of
    lookups that the node answered from one turn to the next.
    """
    num_tokens: int = 0
    """The prompt's exact length, or 0 if the lookup did not give it."""

    def is_continued_by(self, num_known: int) -> bool:
        """Return whether a new request that repeats the first `num_known` pages of this turn is the
        next turn of the same conversation.

        The request counts as the next turn if it repeats at least half of the pages that this turn
        shares with no other conversation.
        """
        return num_known > self.shared and 2 * num_known >= int(self.length) + self.shared

    def next_turn(
        self, length: float, shared: int, num_known: int, gap: int, num_tokens: int
    ) -> "Turn":
        """Return the `Turn` for the conversation's next request, which arrives `gap` lookups after
        this one. Its prompt has `length` pages. Earlier requests have used the first `num_known` of
        them, and other conversations the first `shared`.

        If the prompt has this turn's keys, return this turn with `repeats` increased, unless the
        prompt has more tokens. It is then a new turn that is too short to have filled a block.
        """
        has_same_keys = length == self.length and num_known == int(length)
        if has_same_keys and num_tokens <= self.num_tokens:
            return self._replace(repeats=self.repeats + 1)
        mean_log_gap = self.mean_log_gap + (log2(gap) - self.mean_log_gap) / min(self.number + 1, 4)
        return Turn(
            length=length,
            shared=shared,
            new=length - num_known,
            dropped=max(0, int(self.length) - num_known),
            number=self.number + 1,
            repeats=self.repeats if has_same_keys else 0,
            mean_log_gap=mean_log_gap,
            num_tokens=num_tokens,
        )

    def features(self, num_pages: int, num_sharers: int, gap: int) -> list[float]:
        """Return the reuse predictor's `NUM_FEATURES` inputs for one run of this turn's pages, each
        scaled to a magnitude of about 1. The run has `num_pages` pages, and `gap` is the number of
        lookups since their previous use (for new pages, since the previous turn), or 0 if there was
        none.

        `num_sharers` is the number of conversations that have used the run's pages, or 0 if the
        pages are new. Features that do not apply to a run are 0:

            [0]       always 1
            [1:5]     for a run that several conversations share
            [5:16]    for any other run
            [16:21]   in addition, for a run of new pages
        """
        log_gap = log2(gap) / 4 - 1.5 if gap else 0
        if num_sharers > 1:
            return [1, 1, log2(num_sharers) / 2, log_gap, log2(num_pages) / 2 - 1] + [0] * 16
        is_new, is_later_turn, new = (
            not num_sharers,
            self.number > 0,
            log2(0.25 + self.new) / 2 - 0.5,
        )
        turn_features = [
            log2(1 + self.number) / 2,
            is_later_turn,
            self.number > 1,
            new,
            is_later_turn * new,
            self.new < 1,
            log2(self.length) / 2 - 2,
            log_gap,
            log2(1 + self.repeats),
            log2(1 + self.dropped) / 2,
            log2(1 + self.shared) / 2,
        ]
        new_page_features = [
            1,
            self.dropped > 0,
            is_later_turn,
            is_later_turn * new,
            self.shared > 1,
        ]
        return [1, 0, 0, 0, 0, *turn_features, *(new_page_features if is_new else [0] * 5)]
