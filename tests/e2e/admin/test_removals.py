"""Test the eviction notices that a node sends to an engine that publishes KV events."""

from ascend_store.core.keys import HashChain
from ascend_store.core.lookup import LookupRequest
from ascend_store.core.pages import Tier
from ascend_store.protocol.clients import Notifications
from tests.support.nodes import eventually
from tests.support.ranks import Engine, ModelLayer, prompt


def test_a_removal_is_published_only_once_the_page_has_left_both_memory_and_disk(nodes, tmp_path):
    nodes.serve("2MiB", disk=tmp_path / "disk", disk_size="4MiB")
    nodes.settled()
    with Engine([ModelLayer()] * 4, [nodes]) as engine:
        index, removed, keys = engine.index, bytearray(), []
        index.describe(
            "m", "kv_both", engine.namespace, engine.namespace_info, follows_removals=True
        )
        news, index.take_notifications = (
            index.take_notifications,
            Notifications,
        )  # so that this test can read them
        for text in range(24):
            engine.ask(513, text)
            nodes.settled()
            hashes = engine.hashes(prompt(513, text))
            chain = HashChain(engine.store.spec, engine.shards, engine.scope, hashes)
            keys += [chain.prefix_keys[at - 16 : at] for at in range(128, 513, 128)]

        def is_all_told():
            removed.extend(news().removed)
            ticket = index.start_lookup(
                LookupRequest(
                    prefix=b"".join(keys),
                    keys_per_page=1,
                    checkpoints=b"",
                    layout_entry=engine.shards.layout_entry,
                )
            )
            tiers = eventually(lambda: index.poll_lookup(ticket, 1)).prefix
            index.end_ticket(ticket)
            told = {bytes(removed[at : at + 16]) for at in range(0, len(removed), 16)}
            return told == {k for k, tier in zip(keys, tiers, strict=True) if not tier} and tiers

        assert set(eventually(is_all_told)) == {0, Tier.MEMORY, Tier.DISK}
