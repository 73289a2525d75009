"""Turns one prompt's block hashes into page keys, lookup requests and runs of pages to copy.

`KeyChain` is the abstract base class, which derives the keys. Its two subclasses differ in where
the block hashes come from. `HashChain` reads the growing list of a request inside an engine, and
can also build that engine's copies. `PackedChain` reads a fixed byte string, and serves the admin
API, which has no engine, ranks or blocks.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.hit_rule import Hit, PageSpan, pages_for, split_by_layout
from ascend_store.core.jobs import ABSENT, PageCopy
from ascend_store.core.lookup import MAX_REQUEST_CHARS, LookupRequest, LookupResult
from ascend_store.core.namespace import Namespace, NamespaceInfo, digest
from ascend_store.core.pages import KEY_BYTES, LayoutEntry, PageOwner, PageRun, Tier
from ascend_store.core.shard_map import ShardMap, whole_shape
from ascend_store.core.specs import CacheSpec, Kind

BlockTable = Callable[[int, int, int], list[int]]
"""`table(group, start, stop)` returns that slice of a request's block ids, with `ABSENT` where the
engine has no block."""


def placeholder_blocks(group: int, start: int, stop: int) -> list[int]:
    """Return a block id of 0 for each block from `start` to `stop`.

    Pass this function as the `BlockTable` to build a `PageCopy` whose blocks are never copied,
    because only the keys and sizes of its pages are needed.
    """
    return [0] * (stop - start)


class KeyScope:
    """Holds the salts that make a page's key specific to one namespace, one set of compatible
    layouts, one LoRA adapter and one epoch.

    A key is a block hash XOR a digest of those four. Both are uniform, so the result is as good as
    hashing them together, which for a long prompt would take longer than the whole lookup.
    """

    def __init__(
        self,
        namespace: Namespace | NamespaceInfo,
        compat_id: str,
        adapter_id: str = "",
        epoch: int = 0,
    ) -> None:
        """Derive the two salts that turn block hashes into keys: one for prefix (full-attention)
        pages, and one for checkpoints.

        `compat_id` is the digest of the engine's `LayoutCompatKey`, so it is equal for engines
        whose layouts let them read each other's pages.
        """
        self.namespace = namespace
        self.compat_id = compat_id
        self.adapter_id = adapter_id
        self.epoch = epoch
        self.directory = namespace.directory
        self._at_other_epoch: KeyScope | None = None
        epoch_if_any = [epoch] if epoch else []
        self.prefix, self.checkpoint = (
            bytes.fromhex(digest(namespace.id, compat_id, adapter_id, kind, *epoch_if_any))
            for kind in ("prefix", "checkpoint")
        )
        self.prefix_owner = PageOwner(namespace.id, namespace.tenant, epoch, self.prefix, False)
        self.checkpoint_owner = PageOwner(
            namespace.id, namespace.tenant, epoch, self.checkpoint, True, self.prefix
        )

    def at(self, epoch: int) -> "KeyScope":
        """Return this scope at another epoch. The result is cached, as every request needs it."""
        if self._at_other_epoch is None or self._at_other_epoch.epoch != epoch:
            self._at_other_epoch = KeyScope(self.namespace, self.compat_id, self.adapter_id, epoch)
        return self._at_other_epoch


class KeyChain:
    """The abstract base class that derives the page keys of one prompt from its block hashes.

    A prompt has a key for each *aligned position*, which is a token count that is a multiple of
    `spec.alignment`. The subclasses, `HashChain` and `PackedChain`, supply the hashes.
    """

    def __init__(self, spec: CacheSpec, scope: KeyScope) -> None:
        self.spec = spec
        self.scope = scope
        self.prefix_keys = self.keys(scope.prefix, 0, self.end, spec.alignment)
        """The packed prefix-page keys of the prompt: one for each multiple of `spec.alignment`
        tokens that had a block hash when this chain was created.
        """

    @property
    def end(self) -> int:
        """The number of tokens that the block hashes cover, rounded down to `spec.alignment`."""
        raise NotImplementedError

    def keys(self, salt: bytes, start: int, stop: int, step: int) -> bytes:
        """Return the packed keys of the pages that end at the token positions `start + step`,
        `start + 2 * step`, ... up to `stop`. `salt` is `scope.prefix` or `scope.checkpoint`.
        """
        words = self._copy_hashes(start, stop, step)
        if words is None:
            return b""
        for i, word in enumerate(np.frombuffer(salt, np.uint64)):
            words[i::2] ^= word  # numpy is slow to broadcast a row of two
        return words.tobytes()

    def span_keys(self, span: PageSpan) -> bytes:
        """Return the keys of the pages in `span`, concatenated into one byte string."""
        salt = self.scope.checkpoint if span.is_checkpoint else self.scope.prefix
        if span.stop - span.start > self.spec.page_tokens:
            return self.keys(salt, span.start, span.stop, self.spec.page_tokens)
        return self.keys(salt, span.stop - self.spec.alignment, span.stop, self.spec.alignment)

    def page_run(self, span: PageSpan, layout: bytes, tiers: bytes = b"") -> PageRun:
        """Return the span's pages as a `PageRun`, with the size of every shard that they have in
        the encoded `layout`. Unlike a `PageCopy`, the result names no engine blocks.
        """
        spec, scope = self.spec, self.scope
        parent = b""
        if span.start and spec.has_prefix:
            parent = self.span_keys(PageSpan(span.start - spec.page_tokens, span.start))
        shape = whole_shape(spec, layout, span.stop, span.is_checkpoint)
        owner = scope.checkpoint_owner if span.is_checkpoint else scope.prefix_owner
        return PageRun(self.span_keys(span), parent, shape, tiers, owner)

    def lookup_request(
        self,
        layout: LayoutEntry,
        num_tokens: int,
        *,
        spans_nodes: bool = False,
        request_id: str = "",
        is_repeat: bool = False,
        is_refresh: bool = False,
    ) -> LookupRequest:
        """Return a new request for every page that could serve a prompt of `num_tokens`."""
        spec, scope = self.spec, self.scope
        checkpoints = b""
        if spec.has_checkpoints:
            longest_hit = spec.longest_hit(num_tokens)
            checkpoints = self.keys(scope.checkpoint, 0, longest_hit, spec.alignment)
        return LookupRequest(
            prefix=self.prefix_keys,
            keys_per_page=spec.page_tokens // spec.alignment,
            checkpoints=checkpoints,
            has_prefix=spec.has_prefix,
            layout_entry=layout,
            directory=scope.directory,
            spans_nodes=spans_nodes,
            owner=scope.prefix_owner,
            request_id=request_id[:MAX_REQUEST_CHARS],
            num_tokens=num_tokens,
            adapter=scope.adapter_id,
            is_repeat=is_repeat,
            is_refresh=is_refresh,
        )

    def _copy_hashes(self, start: int, stop: int, step: int) -> NDArray[np.uint64] | None:
        """Return a writable copy of the block hashes at the token positions `start + step`, `start
        + 2 * step`, ... up to `stop`. Each is two uint64. Return None if there are none.
        """
        raise NotImplementedError


class PackedChain(KeyChain):
    """A `KeyChain` for code outside any engine, such as the admin API.

    Its hashes are one fixed byte string, with `KEY_BYTES` for each multiple of `spec.alignment`
    tokens. It knows no ranks or blocks, so it can name pages but cannot build a `PageCopy`.
    """

    def __init__(self, spec: CacheSpec, scope: KeyScope, packed_hashes: bytes) -> None:
        self._hashes = np.frombuffer(packed_hashes, f"V{KEY_BYTES}")
        super().__init__(spec, scope)

    @property
    def end(self) -> int:
        return len(self._hashes) * self.spec.alignment

    def _copy_hashes(self, start: int, stop: int, step: int) -> NDArray[np.uint64] | None:
        unit = self.spec.alignment
        hashes = self._hashes[(start + step) // unit - 1 : stop // unit : step // unit]
        return hashes.copy().view(np.uint64) if len(hashes) else None


class HashChain(KeyChain):
    """A `KeyChain` for a request inside an engine.

    Its hashes are the engine's own list, with one for each `spec.hash_block_size` tokens. It also
    knows the engine's ranks, so its `*_copy` methods can build a `PageCopy`: a run of pages
    together with the engine's blocks that a job copies them to or from.
    """

    def __init__(
        self, spec: CacheSpec, shards: ShardMap, scope: KeyScope, hashes: Sequence[bytes]
    ) -> None:
        """Create the chain of a request with the block hashes `hashes`. They are not copied,
        because the engine appends to that list during decode, and the chain must see the new
        hashes.
        """
        self.shards = shards
        self.hashes = hashes
        super().__init__(spec, scope)
        keys_per_page = spec.page_tokens // spec.alignment
        keys = np.frombuffer(self.prefix_keys, f"V{KEY_BYTES}")
        self._whole_page_keys = keys[keys_per_page - 1 :: keys_per_page].tobytes()

    @property
    def end(self) -> int:
        return self.spec.align(len(self.hashes) * self.spec.hash_block_size)

    def prefix_copy(
        self, start: int, stop: int, table: BlockTable, layout: bytes | None = None
    ) -> PageCopy:
        """Return the `PageCopy` of the prefix pages between the token positions `start` and `stop`.
        The range must be either whole pages or one short page.

        `start` is a page boundary. For a load, `layout` is the one that the pages were written in.
        """
        step = min(self.spec.page_tokens, stop - start)
        block_ids = [
            table(i, start // group.block_size, stop // group.block_size)
            if group.kind is Kind.FULL
            else []
            for i, group in enumerate(self.spec.groups)
        ]
        keys = self._prefix_page_keys(start, stop, step)
        return self._copy(keys, start, stop, block_ids, layout, self.scope.prefix_owner)

    def checkpoint_copy(
        self, position: int, table: BlockTable, layout: bytes | None = None
    ) -> PageCopy:
        """Return the `PageCopy` of the checkpoint that holds the sliding-window or Mamba state
        after `position` tokens.
        """
        block_ids = []
        for i, group in enumerate(self.spec.groups):
            needed = group.blocks_to_resume(position)
            block_ids.append([] if group.kind is Kind.FULL else table(i, needed.start, needed.stop))
        step = self.spec.alignment
        key = self.keys(self.scope.checkpoint, position - step, position, step)
        start = position - position % self.spec.page_tokens
        return self._copy(key, start, position, block_ids, layout, self.scope.checkpoint_owner)

    def span_copy(self, span: PageSpan, table: BlockTable, layout: bytes | None = None) -> PageCopy:
        """Return the `PageCopy` of a span, which is either prefix pages or a checkpoint."""
        if span.is_checkpoint:
            return self.checkpoint_copy(span.stop, table, layout)
        return self.prefix_copy(span.start, span.stop, table, layout)

    def load_copies(
        self, hit: Hit, num_local: int, table: BlockTable, result: LookupResult
    ) -> tuple[PageCopy, ...]:
        """Return the copies that load the tokens from `num_local`, where the engine's own cache hit
        ends, to `hit.position`. The checkpoint's copy, if there is one, is first.

        The first and the last page may overlap blocks outside that range. Those blocks are given as
        `ABSENT`, so that the load does not write to them.
        """
        spec = self.spec

        def new_blocks(group: int, start: int, stop: int) -> list[int]:
            block_size = spec.groups[group].block_size
            first = min(max(start, num_local // block_size), stop)
            last = min(stop, hit.position // block_size)
            return [ABSENT] * (first - start) + table(group, first, last) + [ABSENT] * (stop - last)

        runs: list[PageCopy] = []
        spans = pages_for(spec, hit.position, hit.reach, num_local)
        for span, layout in split_by_layout(spec, spans, result):
            run = self.span_copy(span, new_blocks, layout or self.shards.layout_entry.layout)
            if result.speeds:  # without lower tiers, every page is in memory
                tiers = span.tiers(spec, result)
                if max(tiers, default=0) > Tier.MEMORY:
                    run = run._replace(tiers=tiers)
            runs.insert(0 if span.is_checkpoint else len(runs), run)
        return tuple(runs)

    def _copy_hashes(self, start: int, stop: int, step: int) -> NDArray[np.uint64] | None:
        unit = self.spec.hash_block_size
        hashes = self.hashes[(start + step) // unit - 1 : stop // unit : step // unit]
        if not hashes:
            return None
        # The dtype cuts each hash to the length of a key.
        return np.fromiter(hashes, f"S{KEY_BYTES}", len(hashes)).view(np.uint64)

    def _prefix_page_keys(self, start: int, stop: int, step: int) -> bytes:
        """Return the packed keys of the prefix pages from token `start` to token `stop`, in pages
        of `step` tokens. They are sliced from the precomputed keys where possible.

        Each step of a prefill needs a few keys, and a slice costs far less than a call of numpy.
        """
        first, last = start // step * KEY_BYTES, stop // step * KEY_BYTES
        if step == self.spec.page_tokens and last <= len(self._whole_page_keys):
            return self._whole_page_keys[first:last]
        end = stop // self.spec.alignment * KEY_BYTES
        if step == stop - start and end <= len(self.prefix_keys):
            return self.prefix_keys[end - KEY_BYTES : end]
        return self.keys(self.scope.prefix, start, stop, step)

    def _copy(
        self,
        keys: bytes,
        start: int,
        stop: int,
        block_ids: list[list[int]],
        layout: bytes | None,
        owner: PageOwner,
    ) -> PageCopy:
        page, num_pages = self.spec.page_tokens, len(keys) // KEY_BYTES
        parent = b""
        if start and self.spec.has_prefix:
            parent = self._prefix_page_keys(start - page, start, page)
        plan = self.shards.plan(tuple(len(group) // num_pages for group in block_ids), layout)
        return PageCopy(keys, parent, tuple(block_ids), plan, b"", owner, stop)
