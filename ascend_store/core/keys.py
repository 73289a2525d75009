"""One request's block hashes, as the keys of pages and as runs of pages to copy."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from ascend_store.core.hit_rule import Hit, LookupResult
from ascend_store.core.jobs import ABSENT, PageCopy
from ascend_store.core.namespace import Namespace, digest
from ascend_store.core.namespace_info import NamespaceInfo
from ascend_store.core.pages import KEY_BYTES, PageOwner, Tier
from ascend_store.core.shard_map import ShardMap
from ascend_store.core.specs import CacheSpec, Kind

BlockTable = Callable[[int, int, int], list[int]]
"""(group, start, stop) gives that slice of a request's block ids, with `ABSENT` in the gaps."""


class KeyScope:
    """Turns a block hash into a key that only its namespace, terms, adapter and epoch ask for.

    The key is the hash XOR a digest of those. Both are uniform, so the result is as good as hashing
    them together, which for a long prompt would take longer than the whole lookup.
    """

    def __init__(
        self,
        namespace: Namespace | NamespaceInfo,
        terms_id: str,
        adapter_id: str = "",
        epoch: int = 0,
    ) -> None:
        self.namespace, self.terms_id, self.adapter_id = namespace, terms_id, adapter_id
        self.directory, self.epoch = namespace.directory, epoch
        self._other: KeyScope | None = None
        since = [epoch] if epoch else []
        self.prefix, self.checkpoint = (
            bytes.fromhex(digest(namespace.id, terms_id, adapter_id, kind, *since))
            for kind in ("prefix", "checkpoint")
        )
        self.prefix_origin = PageOwner(namespace.id, namespace.tenant, epoch, self.prefix, False)
        self.checkpoint_origin = PageOwner(
            namespace.id, namespace.tenant, epoch, self.checkpoint, True, self.prefix
        )

    def at(self, epoch: int) -> "KeyScope":
        if self._other is None or self._other.epoch != epoch:  # each request asks for the same
            self._other = KeyScope(self.namespace, self.terms_id, self.adapter_id, epoch)
        return self._other


class HashChain:
    """`hashes` is the engine's own list, and grows as the request generates."""

    def __init__(
        self, spec: CacheSpec, shards: ShardMap, scope: KeyScope, hashes: Sequence[bytes]
    ) -> None:
        self.spec, self.shards, self.scope, self.hashes = spec, shards, scope, hashes
        self.prefix_keys = self.keys(scope.prefix, 0, self.end, spec.alignment)
        """Of every aligned position that had a hash at first."""
        per_page = spec.page_tokens // spec.alignment
        keys = np.frombuffer(self.prefix_keys, f"V{KEY_BYTES}")
        self._whole_page_keys = keys[per_page - 1 :: per_page].tobytes()

    @property
    def end(self) -> int:
        """The last aligned position that has a hash."""
        return self.spec.align(len(self.hashes) * self.spec.hash_block_size)

    def keys(self, salt: bytes, start: int, stop: int, step: int) -> bytes:
        """The keys of the positions `start + step`, `start + 2 * step` and so on up to `stop`."""
        unit = self.spec.hash_block_size
        hashes = self.hashes[(start + step) // unit - 1 : stop // unit : step // unit]
        if not hashes:
            return b""
        words = np.fromiter(hashes, f"S{KEY_BYTES}", len(hashes)).view(np.uint64)  # cuts each
        for i, word in enumerate(np.frombuffer(salt, np.uint64)):
            words[i::2] ^= word
        return words.tobytes()

    def _page_keys(self, start: int, stop: int, step: int) -> bytes:
        """Each step of a prefill needs a few, and a slice costs far less than a call of numpy."""
        first, last = (at // step * KEY_BYTES for at in (start, stop))
        if step == self.spec.page_tokens and last <= len(self._whole_page_keys):
            return self._whole_page_keys[first:last]
        end = stop // self.spec.alignment * KEY_BYTES
        if step == stop - start and end <= len(self.prefix_keys):
            return self.prefix_keys[end - KEY_BYTES : end]
        return self.keys(self.scope.prefix, start, stop, step)

    def prefix_run(
        self, start: int, stop: int, table: BlockTable, layout: bytes | None = None
    ) -> PageCopy:
        """Whole prefix pages from a page boundary on, or one short page.

        `layout` is for a load: the one in which they were written.
        """
        step = min(self.spec.page_tokens, stop - start)
        ids = [
            table(i, start // group.block_size, stop // group.block_size)
            if group.kind is Kind.FULL
            else []
            for i, group in enumerate(self.spec.groups)
        ]
        keys = self._page_keys(start, stop, step)
        return self._run(keys, start, stop, ids, layout, self.scope.prefix_origin)

    def checkpoint_run(
        self, position: int, table: BlockTable, layout: bytes | None = None
    ) -> PageCopy:
        ids = []
        for i, group in enumerate(self.spec.groups):
            needed = group.blocks_to_resume(position)
            ids.append([] if group.kind is Kind.FULL else table(i, needed.start, needed.stop))
        step = self.spec.alignment
        key = self.keys(self.scope.checkpoint, position - step, position, step)
        after = position - position % self.spec.page_tokens
        return self._run(key, after, position, ids, layout, self.scope.checkpoint_origin)

    def load_runs(
        self, hit: Hit, num_local: int, table: BlockTable, presence: LookupResult
    ) -> tuple[PageCopy, ...]:
        """The pages that take the engine from its own hit to the pool's, and no other block."""

        def new_blocks(group: int, start: int, stop: int) -> list[int]:
            block_size = self.spec.groups[group].block_size
            first = min(max(start, num_local // block_size), stop)
            last = min(stop, hit.position // block_size)
            return [ABSENT] * (first - start) + table(group, first, last) + [ABSENT] * (stop - last)

        def located(run: PageCopy, found: bytes, end: int) -> PageCopy:
            if not presence.speeds:
                return run
            last, stride = (
                end // self.spec.alignment - 1,
                self.spec.page_tokens // self.spec.alignment,
            )
            tiers = found[last - (run.num_pages - 1) * stride : last + 1 : stride]
            return run._replace(tiers=tiers) if max(tiers, default=0) > Tier.MEMORY else run

        layouts, step = (self.shards.listing.layout, *presence.layouts), self.spec.alignment

        def layout_at(end: int, first: int = 0) -> bytes:
            return layouts[presence.written_as[first + end // step - 1] if presence.layouts else 0]

        runs = []
        if self.spec.needs_checkpoint(hit.position):
            layout = layout_at(hit.position, len(presence.prefix))
            run = self.checkpoint_run(hit.position, new_blocks, layout)
            runs.append(located(run, presence.checkpoints, hit.position))
        if self.spec.has_prefix:
            page = self.spec.page_tokens
            start, stop = num_local // page * page, min(hit.reach, -(-hit.position // page) * page)
            whole = stop // page * page
            ends = range(start + page, whole, page) if presence.layouts else ()
            changes = [end for end in ends if layout_at(end) is not layout_at(end + page)]
            for a, b in pairwise([start, *changes, whole, stop]):
                if a < b:
                    run = self.prefix_run(a, b, new_blocks, layout_at(b))
                    runs.append(located(run, presence.prefix, b))
        return tuple(runs)

    def tokens_by_tier(self, runs: Sequence[PageCopy], start: int, stop: int) -> dict[Tier, int]:
        """Whence a load's tokens come: their prefix page's tier, or else the checkpoint's."""
        if not any(run.tiers for run in runs):
            return {Tier.MEMORY: stop - start}
        if not self.spec.has_prefix:
            return {Tier(runs[0].tiers[0]): stop - start}
        pages = (run for run in runs if not run.origin.is_checkpoint)
        tiers = b"".join(run.tiers or bytes([Tier.MEMORY]) * run.num_pages for run in pages)
        page = self.spec.page_tokens
        tokens = {Tier(tier): tiers.count(tier) * page for tier in dict.fromkeys(tiers)}
        tokens[Tier(tiers[0])] -= start % page
        tokens[Tier(tiers[-1])] -= -stop % page
        return tokens

    def _run(
        self,
        keys: bytes,
        after: int,
        end: int,
        ids: list[list[int]],
        layout: bytes | None,
        origin: PageOwner,
    ) -> PageCopy:
        page, num_pages = self.spec.page_tokens, len(keys) // KEY_BYTES
        has_parent = after and self.spec.has_prefix
        return PageCopy(
            keys,
            self._page_keys(after - page, after, page) if has_parent else b"",
            tuple(ids),
            self.shards.cut(tuple(len(group) // num_pages for group in ids), layout),
            b"",
            origin,
            end,
        )
