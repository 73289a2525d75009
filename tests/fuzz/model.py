"""A small hybrid model on two ranks, and the valid messages that an engine sends about it."""

import hashlib

from ascend_store.core.block_hashing import STORE
from ascend_store.core.keys import HashChain, KeyScope
from ascend_store.core.layouts import LayerPart, RankLayout
from ascend_store.core.namespace import Namespace
from ascend_store.core.pages import Tier
from ascend_store.core.reasons import Reason
from ascend_store.core.shard_map import ShardMap
from ascend_store.core.specs import CacheSpec, Group, Kind
from ascend_store.protocol import wire
from ascend_store.protocol.hints import Hint, HintMessage
from ascend_store.protocol.request_stats import DroppedSave, RequestStats

SPEC = CacheSpec((Group(Kind.FULL, 64), Group(Kind.WINDOW, 64, 100)), 64)
NUM_TOKENS = 449


def shard_map(tp):
    layers = [[{name: LayerPart("", 4096 // tp, part, tp)} for name in "ab"] for part in range(tp)]
    return ShardMap(SPEC, [RankLayout(tuple(each)) for each in layers])


SHARDS, OTHER_SHARDS = shard_map(2), shard_map(1)
NAMESPACE = Namespace.of(SPEC, "")
SCOPE = KeyScope(NAMESPACE, SHARDS.id)
PROFILE = NAMESPACE.info(SPEC, SHARDS.layout_entry, STORE, ["model"])


def table(group, start, stop):
    return list(range(start, stop))


def chain(text, scope=SCOPE):
    hashes = [hashlib.sha256(f"{text} {i}".encode()).digest() for i in range(NUM_TOKENS // 64)]
    return HashChain(SPEC, SHARDS, scope, hashes)


def pages(chain):
    """Return the whole pages, the short page and the checkpoint of the chain."""
    runs = [chain.prefix_copy(*span, table) for span in ((0, 384), (384, 448))]
    return [run.pages(0) for run in (*runs, chain.checkpoint_copy(448, table))]


def lookup(chain, request="r", **fields):
    return wire.LookupRequest(
        prefix=chain.prefix_keys,
        keys_per_page=2,
        checkpoints=chain.keys(chain.scope.checkpoint, 0, 448, 64),
        layout_entry=SHARDS.layout_entry,
        directory=chain.scope.directory,
        owner=chain.scope.prefix_owner,
        request_id=request,
        num_tokens=NUM_TOKENS,
        wait_s=60.0,
        **fields,
    )


def describe():
    return wire.EngineInfo(
        model="model",
        role="kv_both",
        namespace=NAMESPACE.id,
        fields=dict(NAMESPACE.summary()),
        engine="engine",
        namespace_info=PROFILE,
        follows_removals=True,
    )


def report(chain, request="r"):
    misses = ((Reason.NOT_STORED, 256),)
    return wire.StatsReport(
        counts={"tokens_hit": 128, "tokens_missed.not_stored": 256},
        requests=[RequestStats(request, NUM_TOKENS, 64, ((Tier.MEMORY, 128),), misses)],
        dropped_saves=[DroppedSave(Reason.SAVE_SHED, chain.prefix_keys)],
    )


def hinted(chain, hint=None):
    asked, kept = lookup(chain), tuple((run.keys, run.shape.size_bytes) for run in pages(chain))
    hint = hint or Hint((("name", 60.0),))
    return wire.HintUpdate(
        message=HintMessage(
            hint, b"id", True, asked.owner, asked.prefix, 2, asked.checkpoints, kept
        )
    )
