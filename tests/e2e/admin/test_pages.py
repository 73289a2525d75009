"""Test quotas, maximum ages, events, page lists, evictions and drains on a real node."""

from contextlib import closing

import pytest

from ascend_store.client import Prompt, pb
from tests.support import admin
from tests.support.nodes import Nodes, eventually
from tests.support.rank_models import DENSE, DISK, HYBRID, MEMORY, ask, await_namespace
from tests.support.ranks import Engine, prompt

PAGE_BYTES = 68 << 10
"""Of 128 tokens of `DENSE`, with its headers."""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("pool")) as nodes:
        nodes.serve("2MiB")
        with admin.client(nodes) as client:
            yield nodes, client


def pages_of(client, engine):
    await_namespace(client, engine)
    return list(client.list_pages(namespace=engine.namespace_info.id))


def test_reserved_bytes_survive_a_flood_and_a_quota_limits_the_flood(shared):
    nodes, client = shared
    with (
        Engine(DENSE, [nodes], name="m", tenant="quiet") as quiet,
        Engine(DENSE, [nodes], name="m", tenant="loud") as loud,
    ):
        ask(nodes, quiet, 4 * 128 + 1)
        await_namespace(client, quiet)
        client.set_quota("quiet", reserved_bytes=3 * PAGE_BYTES)
        for text in range(10, 22):
            ask(nodes, loud, 640, text=text)
        assert ask(nodes, quiet, 4 * 128 + 1, saves=False) == 3 * 128

        await_namespace(client, loud)
        client.set_quota("loud", max_bytes=2 * PAGE_BYTES)
        eventually(lambda: len(pages_of(client, loud)) == 2)
        loud.ask(640, text=30)
        assert loud.save_failure == "over_quota"
        eventually(lambda: not nodes.status()["leased_bytes"])
        assert ask(nodes, loud, 640, text=30, saves=False) == 2 * 128

        (eviction,) = client.evict(tenant="loud").evictions
        assert (eviction.pages, eviction.size_bytes) == (2, 2 * PAGE_BYTES)
        assert (len(pages_of(client, loud)), len(pages_of(client, quiet))) == (0, 3)
        client.set_max_age(0.001, quiet.namespace_info.id)
        assert ask(nodes, quiet, 4 * 128 + 1, saves=False) == 0
        eventually(lambda: nodes.count("pages_removed.expired") == 3)


def test_events_rebuild_the_index_with_the_engines_own_hashes(shared):
    (nodes, client), tokens = shared, prompt(301)
    with Engine(HYBRID, [nodes], name="events") as engine, closing(client.watch_events()) as stream:
        sequence, index, reasons = next(stream).sequence, {}, set()
        ask(nodes, engine, tokens)
        at = {block_hash[:16]: 16 * i for i, block_hash in enumerate(engine.hashes(tokens), 1)}
        assert {
            (at[page.block_hash], at.get(page.parent_block_hash), page.is_checkpoint)
            for page in pages_of(client, engine)
        } == {(128, None, False), (256, 128, False), (288, 256, False), (288, 256, True)}

        ask(nodes, engine, tokens[:150] + [7] * 200)
        (eviction,) = client.evict(Prompt(model="events", token_ids=tokens)).evictions
        assert eviction.pages >= 4
        listed = client.call(pb.ListPagesRequest(namespace=engine.namespace_info.id))
        while sequence < listed.sequence:
            batch = next(stream)
            assert not batch.gap
            for event in batch.events:
                sequence += 1
                assert event.sequence == sequence
                if event.page.namespace == engine.namespace_info.id:
                    index[event.page.key] = event.page
                    if event.removed:
                        reasons.add(event.reason)
                        del index[event.page.key]
        assert index == {page.key: page for page in listed.pages} != {}
        assert reasons == {"evicted"}
        assert ask(nodes, engine, tokens, saves=False) == 0

    with closing(
        client.watch_events(after_sequence=sequence, stream_id="an earlier one")
    ) as stream:
        assert next(stream).gap
    assert "no disk" in admin.refused("FAILED_PRECONDITION", list, client.list_pages(tier=DISK))
    admin.refused("INVALID_ARGUMENT", list, client.list_pages(tier=pb.TIER_BACKEND))


def test_a_drained_node_has_its_pages_on_disk_and_still_hits(nodes, tmp_path):
    nodes.serve(disk=tmp_path / "disk", disk_size="64MiB")
    nodes.settled()
    with admin.client(nodes) as client, Engine(DENSE, [nodes]) as engine:

        def keys(tier):
            listing = client.pages(pb.ListPagesRequest(tier=tier, page_size=2))
            return sorted(page.key for part in listing for page in part.pages)

        ask(nodes, engine, 5 * 128 + 1)
        assert client.drain(timeout_s=15).drained
        assert keys(DISK) == keys(MEMORY) and len(keys(MEMORY)) == 5

        assert ask(nodes, engine, 5 * 128 + 1, saves=False) == 5 * 128
        engine.ask(200, text=2)
        assert (engine.save_failure, nodes.status()["draining"]) == ("draining", True)
        assert not client.drain(resume=True).drained
        ask(nodes, engine, 200, text=3)
        assert len(keys(MEMORY)) > 5
