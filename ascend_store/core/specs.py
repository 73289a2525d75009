"""Describes a model's KV cache: its groups of layers, block sizes and page size."""

from dataclasses import dataclass
from functools import cached_property
from math import lcm

from ascend_store.compat import StrEnum
from ascend_store.core.errors import UnsupportedError
from ascend_store.core.math import round_up

MIN_PAGE_TOKENS = 128
"""The default for the smallest number of tokens in a whole page. Several small blocks share one
page, because a lookup's cost grows with its number of keys.
"""


class Kind(StrEnum):
    """Which of the past tokens' state a layer needs in order to resume."""

    FULL = "full"
    """The layer needs every token. MLA, compressed and indexer caches are of this kind too."""
    WINDOW = "window"
    """The layer needs the last `span - 1` tokens."""
    CHUNKED = "chunked"
    """The layer needs the tokens since the last multiple of `span`."""
    STATE = "state"
    """The layer needs one recurrent state, as Mamba does. A block has the state at its own end."""


@dataclass(frozen=True)
class Group:
    """Layers of one kind that share a block table."""

    kind: Kind
    block_size: int
    span: int = 0
    """The size of the window or of the chunk, in tokens."""

    def __post_init__(self) -> None:
        if self.kind not in list(Kind):
            raise UnsupportedError(f"kind must be one of {', '.join(Kind)}, not {self.kind!r}")
        object.__setattr__(self, "kind", Kind(self.kind))
        least_span = int(self.kind in (Kind.WINDOW, Kind.CHUNKED))
        for name, value, least in (
            ("block_size", self.block_size, 1),
            ("span", self.span, least_span),
        ):
            if not isinstance(value, int) or value < least:
                raise UnsupportedError(f"{name} must be an integer from {least} up, not {value!r}")

    def blocks_to_resume(self, position: int) -> range:
        """Return the indices in this group's block table of the blocks that the engine needs in
        order to continue from token `position`, which must be a block boundary.
        """
        match self.kind:
            case Kind.FULL:
                first_token = 0
            case Kind.WINDOW:
                first_token = max(0, position - self.span + 1)
            case Kind.CHUNKED:
                first_token = position - position % self.span
            case Kind.STATE:
                first_token = max(0, position - 1)
        return range(first_token // self.block_size, position // self.block_size)


@dataclass(frozen=True)
class CacheSpec:
    """All the groups that the pool stores for one model, and how its tokens are hashed."""

    groups: tuple[Group, ...]
    hash_block_size: int
    lookahead: int = 0
    """How many tokens past a block's end the block's hash covers. It is nonzero under speculative
    decoding, where the draft model's KV for a block depends on the tokens that follow it.
    """
    min_page_tokens: int = MIN_PAGE_TOKENS
    """The smallest number of tokens in a whole page. It is rounded up to a multiple of `alignment`
    to give `page_tokens`, and is 1 for an engine that saves and loads single blocks.
    """

    def __post_init__(self) -> None:
        if not self.groups:
            raise UnsupportedError("a cache needs at least one group")
        if not 1 <= self.min_page_tokens <= MIN_PAGE_TOKENS:
            raise UnsupportedError(f"min_page_tokens must be from 1 to {MIN_PAGE_TOKENS}")
        if self.hash_block_size < 1 or self.alignment % self.hash_block_size:
            raise UnsupportedError(
                f"blocks of {self.alignment} tokens are not a multiple of the hash block size, "
                f"{self.hash_block_size}"
            )

    @cached_property
    def alignment(self) -> int:
        """The LCM of the groups' block sizes. Hits and saves end on multiples of it."""
        return lcm(*(group.block_size for group in self.groups))

    @cached_property
    def page_tokens(self) -> int:
        """The number of tokens in a whole prefix page."""
        return round_up(self.min_page_tokens, self.alignment)

    @cached_property
    def has_prefix(self) -> bool:
        """Whether any group has full attention, which is what prefix pages store."""
        return any(group.kind is Kind.FULL for group in self.groups)

    @cached_property
    def has_checkpoints(self) -> bool:
        """Whether any group has sliding-window, chunked-attention or Mamba layers. The state of
        such layers is stored in checkpoints.
        """
        return any(group.kind is not Kind.FULL for group in self.groups)

    def align(self, num_tokens: int) -> int:
        """Return `num_tokens` rounded down to a multiple of `alignment`."""
        return max(0, num_tokens) // self.alignment * self.alignment

    def longest_hit(self, num_tokens: int) -> int:
        """Return the length in tokens of the longest possible hit on a prompt of `num_tokens`.

        The hit leaves out the last token, because the engine must compute that token to sample the
        next one, or the last `lookahead` tokens if those are more. It ends on a multiple of
        `alignment`.
        """
        return self.align(num_tokens - max(1, self.lookahead))

    def needs_checkpoint(self, position: int) -> bool:
        """Return whether a hit that ends at token `position` needs a checkpoint there.

        It needs none if the model has only full attention. Chunked-attention layers need none at
        the end of a chunk either, because the next token attends to no earlier chunk.
        """
        return any(
            group.kind is not Kind.FULL and group.blocks_to_resume(position)
            for group in self.groups
        )
