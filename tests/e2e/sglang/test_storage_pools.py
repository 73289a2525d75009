"""Test the storage backend between SGLang's real host pools and a real node."""

from contextlib import ExitStack
from functools import partial

import msgspec
import pytest
import torch
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.device_pool_info import MLASplitBuffers
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
)
from sglang.srt.mem_cache.pool_host import dsa, mamba, mla
from sglang.srt.runtime_context import get_parallel

from ascend_store.core.errors import SettingsError, UnsupportedError
from ascend_store.engines.sglang import server_info
from tests.support import admin
from tests.support.nodes import Nodes, eventually
from tests.support.sglang import host_pools
from tests.support.sglang.host_pools import LOADER, PAGE, host_pool, keys, mha, slots

KEYS = keys(6)
SOURCES, TARGETS = [9, 2, 31, 0, 17, 5], [4, 30, 1, 12, 31, 7]
PATIENT = {"lookup_timeout": "30s", "transfer_timeout": "30s"}


@pytest.fixture
def attach(nodes, request):
    with ExitStack() as stack:

        def attach(kv, pools=None, settings=None, **ranks):
            extra = {"dir": str(nodes.dir), "autostart": False, **PATIENT}
            extra["weights_id"] = request.node.name
            config = host_pools.config(LOADER | extra | (settings or {}), **ranks)
            storage = host_pools.attach("dynamic", config, kv, **pools or {})
            stack.callback(storage.close)
            return storage

        yield attach


def latent(layout="page_first", device=None):
    device = device or memory_pool.MLATokenToKVPool(
        PAGE, PAGE, torch.bfloat16, 32, 8, 3, "cpu", False
    )
    info = host_pools.buffer_info(device)
    if layout == "page_first_kv_split":  # This is the layout of an NPU's cache.
        k, v = (torch.zeros(3, 2, PAGE, 1, width, dtype=info.dtype) for width in (32, 8))
        no_indexer = {"index_k": None, "index_scales": None, "index_layer_indices": ()}
        split = MLASplitBuffers(k=k, v=v, k_width=32, v_width=8, index_width=0, **no_indexer)
        info = msgspec.structs.replace(info, buffers=split)
    return host_pool(mla.MLATokenToKVPoolHost, info, layout, 32, 3, target_layer_num=3)


def states(layout="page_first", **more):
    conv = torch.zeros(3, 4, 24, 3, dtype=torch.bfloat16)
    info = mamba.MambaStateBufferInfo(temporal=torch.zeros(3, 4, 2, 8, 8), conv=(conv,), **more)
    return mamba.MambaPoolHost(info, 8, 0, device_capacity=4, pin_memory=False, layout=layout)


def sparse(layout="page_first"):
    """Return the two host pools of sparse attention: the latent KV, and the indexer's keys."""
    with get_parallel().override(attn_dcp_size=1):
        device = memory_pool.DSATokenToKVPool(
            64, 64, 32, torch.bfloat16, 8, 3, "cpu", 128, False, kv_cache_dim=40
        )
    indexer = dsa.DSAIndexerPoolHost(
        device.get_device_pool_infos()[1].buffer_info,
        layer_mapping={layer: layer for layer in range(3)},
        target_device_layer_num=3,
        num_host_pages=32,
        transfer_page_size=64,
        layout=layout,
        buffer_device="cpu",
        dtype=device.store_dtype,
        pin_memory=False,
    )
    return latent(layout, device), {"indexer": indexer}


def buffers(pool):
    """Return the pool's tensors as bytes, pages first, using each layout's own shape."""
    if isinstance(pool, mamba.MambaPoolHost):
        tensors = [pool.temporal_buffer, *pool.conv_buffer]
    elif isinstance(pool, dsa.DSAIndexerPoolHost):
        tensors = [pool.index_k_with_scale_buffer]
    elif pool.layout == "page_unified" or (
        isinstance(pool, mla.MLATokenToKVPoolHost) and pool.layout != "page_first_kv_split"
    ):
        tensors = [pool.kv_buffer]
    else:
        tensors = [pool.k_buffer, pool.v_buffer]
    tensors = [tensor.view(torch.uint8) for tensor in tensors]
    if pool.layout == "layer_first":
        tensors = [tensor.transpose(0, 1) for tensor in tensors]
    return [t.unflatten(0, (-1, pool.page_size)) if len(t) == pool.size else t for t in tensors]


def scrambled(pool):
    for tensor in buffers(pool):
        tensor.random_(0, 256)
    return pool


def has(target, source, pages=TARGETS, origins=SOURCES):
    pairs = zip(buffers(target), buffers(source), strict=True)
    return all(torch.equal(ours[pages], theirs[origins]) for ours, theirs in pairs)


def put(storage, names=KEYS):
    return storage.batch_set_v1(names, slots(SOURCES, storage.mem_pool_host.page_size))


def get(storage, names=KEYS):
    return storage.batch_get_v1(names, slots(TARGETS, storage.mem_pool_host.page_size))


def trailing(name, names, pages=(0,), page_size=PAGE):
    policy = PoolHitPolicy.TRAILING_PAGES
    return PoolTransfer(PoolName(name), slots(pages, page_size), keys=names, hit_policy=policy)


LAYOUTS = ["layer_first", "page_first", "page_first_direct"]
POOLS = {f"mha {name}": partial(mha, name) for name in (*LAYOUTS, "page_head", "page_unified")}
POOLS |= {f"mla {name}": partial(latent, name) for name in (*LAYOUTS, "page_first_kv_split")}
POOLS |= {f"narrow v {name}": partial(mha, name, v_head_dim=4) for name in LAYOUTS[1:]}
POOLS["fp8"] = partial(mha, dtype=torch.float8_e4m3fn)


class TestLayouts:
    @pytest.fixture(scope="class")
    @classmethod
    def nodes(cls, tmp_path_factory):
        with Nodes(tmp_path_factory.mktemp("layouts") / "pool") as nodes:
            nodes.serve()
            yield nodes

    @pytest.mark.parametrize("kind", POOLS)
    def test_each_layout_round_trips_exactly_and_no_other_page_changes(self, nodes, attach, kind):
        source, target = scrambled(POOLS[kind]()), scrambled(POOLS[kind]())
        others = sorted(set(range(32)) - set(TARGETS))
        before = [tensor[others] for tensor in buffers(target)]
        writer, reader = attach(source), attach(target)
        assert reader.batch_exists(KEYS) == 0
        assert all(put(writer))
        eventually(lambda: reader.batch_exists(KEYS + keys(2, seed=1)) == 6)
        assert get(reader) == [True] * 6
        assert has(target, source)
        assert all(map(torch.equal, before, (tensor[others] for tensor in buffers(target))))
        eventually(lambda: not nodes.status()["leased_bytes"])

    def test_a_host_pool_that_cannot_locate_its_pages_is_refused(self, attach):
        with pytest.raises(UnsupportedError, match=r"indexer pool.*in the layout layer_first"):
            attach(*sparse("layer_first"))
        with pytest.raises(UnsupportedError, match=r"mamba pool.*side states"):
            attach(mha(), {"mamba": states(extra_checkpoint_buffers=(torch.zeros(4, 2),))})

    @pytest.mark.parametrize("layout", [*LAYOUTS, "page_head"])
    @pytest.mark.parametrize(("written", "read"), [(4, 2), (1, 4), (8, 1)])
    def test_another_tp_size_gets_its_own_heads(self, attach, monkeypatch, layout, written, read):
        alone = server_info.without_server  # only a server knows the model's heads
        monkeypatch.setattr(
            server_info, "without_server", lambda *given: alone(*given)._replace(num_heads=4)
        )
        whole, axis = scrambled(mha(layout, head_num=4)), 1 if layout == "page_head" else 3

        def heads(rank, size):
            return [t.narrow(axis, rank * 4 // size, max(1, 4 // size)) for t in buffers(whole)]

        for rank in range(written):
            source = mha(layout, head_num=max(1, 4 // written))
            for tensor, own in zip(buffers(source), heads(rank, written), strict=True):
                tensor.copy_(own)
            assert all(put(attach(source, tp=(rank, written))))
        for rank in range(read):
            reader = attach(target := mha(layout, head_num=4 // read), tp=(rank, read))
            eventually(lambda reader=reader: reader.batch_exists(KEYS) == 6)
            assert all(get(reader))
            for tensor, own in zip(buffers(target), heads(rank, read), strict=True):
                assert torch.equal(tensor[TARGETS], own[SOURCES])

    @pytest.mark.parametrize(("layout", "tag"), [("page_unified", None), ("page_first", "hnd")])
    def test_heads_in_another_order_are_not_split(self, attach, monkeypatch, layout, tag):
        def pool(num_heads):
            made = mha(layout, head_num=num_heads)
            made.storage_format_tag = tag
            return made

        alone = server_info.without_server
        monkeypatch.setattr(
            server_info, "without_server", lambda *given: alone(*given)._replace(num_heads=4)
        )
        writer = attach(pool(4))
        assert all(put(writer))
        eventually(lambda: writer.batch_exists(KEYS) == 6)
        assert attach(pool(2), tp=(0, 2)).batch_exists(KEYS) == 0


def test_pages_of_equal_size_but_different_format_are_not_shared(node, attach):
    assert all(put(attach(mha())))
    eventually(lambda: node.status()["pages"] == 6)
    incompatible_layouts = [
        attach(mha("page_first_direct")),
        attach(mha(dtype=torch.float16)),
        attach(mha(), settings={"weights_id": "other"}),
        attach(mha(), settings={"cache_prefix": "other"}),
        attach(mha(), settings={"tenant": "other"}),
        attach(mha(), pp=(1, 2)),
    ]
    assert [(s.batch_exists(KEYS), any(get(s))) for s in incompatible_layouts] == [(0, False)] * 6
    assert attach(mha()).batch_exists(KEYS) == 6


def test_each_pipeline_stage_has_pages_of_its_own(node, attach, monkeypatch):
    sources = [scrambled(mha()) for _ in range(2)]
    for stage, source in enumerate(sources):
        assert all(put(attach(source, pp=(stage, 2))))
    eventually(lambda: node.status()["pages"] == 12)
    for stage, source in enumerate(sources):
        assert all(get(attach(target := mha(), pp=(stage, 2)))) and has(target, source)
    monkeypatch.setenv("SGLANG_PP_LAYER_PARTITION", "1,3")
    assert attach(mha(), pp=(1, 2)).batch_exists(KEYS) == 0


def test_a_page_is_there_once_every_rank_has_saved(node, attach):
    sources = [scrambled(mha()) for _ in range(2)]
    writers = [attach(source, tp=(rank, 2)) for rank, source in enumerate(sources)]
    assert all(put(writers[0]))
    assert writers[0].batch_exists(KEYS) == 0
    assert all(writers[1].batch_set_v1(KEYS[:4], slots(SOURCES[:4])))
    eventually(lambda: writers[0].batch_exists(KEYS) == 4)
    for rank, source in enumerate(sources):
        assert get(attach(target := mha(), tp=(rank, 2))) == [True] * 4 + [False] * 2
        assert has(target, source, TARGETS[:4], SOURCES[:4])


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_mla_is_stored_once_and_the_state_beside_it_for_each_rank(node, attach, layout):
    kv, own = scrambled(latent(layout)), [scrambled(states(layout)) for _ in range(2)]
    state = partial(trailing, "mamba", KEYS[3:4], page_size=1)
    for rank in (1, 0):
        writer = attach(kv, {"mamba": own[rank]}, tp=(rank, 2), is_mla=True)
        assert writer.batch_exists(KEYS) == 0
        assert all(put(writer))
        assert writer.batch_set_v2([state([3])]) == {"mamba": [True]}
    eventually(lambda: node.status()["pages"] == 7)
    payload = sum(tensor[SOURCES].nbytes for tensor in buffers(kv))
    payload += 2 * sum(tensor[3].nbytes for tensor in buffers(own[0]))
    assert payload < node.status()["used_bytes"] < 1.5 * payload

    for rank in range(2):
        pools = {"mamba": states(layout)}
        reader = attach(target := latent(layout), pools, tp=(rank, 2), is_mla=True)
        found = reader.batch_exists_v2(KEYS, [state()])
        assert (found.kv_hit_pages, found.restorable_prefix_pages) == (4, [4])
        assert all(get(reader)) and reader.batch_get_v2([state([8])]) == {"mamba": [True]}
        assert has(target, kv) and has(pools["mamba"], own[rank], [8], [3])


def test_an_mla_pool_that_differs_between_ranks_is_stored_for_each(node, attach):
    """An MLA pool differs between ranks when it also holds the heads of a drafter."""
    sources = [scrambled(latent()) for _ in range(2)]
    attach_rank = partial(attach, is_mla=True, rank_replicated=False)
    for rank, source in enumerate(sources):
        writer = attach_rank(source, tp=(rank, 2))
        assert all(put(writer))
    eventually(lambda: writer.batch_exists(KEYS) == 6)
    for rank, source in enumerate(sources):
        assert all(get(attach_rank(target := latent(), tp=(rank, 2)))) and has(target, source)


def test_a_window_may_have_any_name_and_come_in_several_transfers(node, attach):
    def window(names, pages):
        policy = PoolHitPolicy.TRAILING_PAGES
        return PoolTransfer("window_128", slots(pages), keys=names, hit_policy=policy)

    storage = attach(mha(), {"window_128": mha()})
    assert all(put(storage))
    saved = storage.batch_set_v2([window(KEYS[4:5], [0]), window(KEYS[5:], [1])])
    assert saved == {"window_128": [True, True]}
    eventually(lambda: storage.batch_exists_v2(KEYS, [window(["?"] * 2, [0, 1])]).kv_hit_pages == 6)
    loaded = storage.batch_get_v2([window(KEYS[3:4], [2]), window(KEYS[4:], [3, 4])])
    assert loaded == {"window_128": [False, True, True]}


def test_a_hit_ends_only_where_a_whole_window_is_stored(node, attach):
    names, window = keys(12), scrambled(mha())
    storage = attach(mha(), {"swa": window})
    storage.batch_set_v1(names[:11], slots(range(11)))
    for pages in ([0], [3, 4, 5, 6], [8], [9, 10, 11]):
        storage.batch_set_v2([trailing("swa", [names[i] for i in pages], pages)])
    eventually(lambda: node.status()["pages"] == 20)
    three = [trailing("swa", ["?"] * 3)]
    found = storage.batch_exists_v2(names, three)
    assert (found.kv_hit_pages, found.restorable_prefix_pages) == (11, [1, 6, 7, 11])
    found = storage.batch_exists_v2(names[4:10], three, HiCacheStorageExtraInfo(names[:4]))
    assert (found.kv_hit_pages, found.restorable_prefix_pages) == (3, [1, 2, 3])

    reader = attach(mha(), {"swa": (target := mha())})
    assert reader.batch_get_v2([trailing("swa", names[4:7], [1, 2, 3])]) == {"swa": [True] * 3}
    assert has(target, window, [1, 2, 3], [4, 5, 6])


def test_an_indexer_is_stored_with_the_rest(node, attach):
    def indexer(pages):
        return [PoolTransfer(PoolName.INDEXER, slots(pages, 64), keys=KEYS[: len(pages)])]

    source, target = sparse(), sparse()
    scrambled(source[1]["indexer"])
    writer, reader = attach(*source), attach(*target)
    assert all(put(writer)) and all(writer.batch_set_v2(indexer(SOURCES[:4]))["indexer"])
    eventually(lambda: node.status()["pages"] == 10)
    assert reader.batch_exists_v2(KEYS, indexer(TARGETS)).kv_hit_pages == 4
    assert all(reader.batch_get_v2(indexer(TARGETS[:4]))["indexer"])
    assert has(target[1]["indexer"], source[1]["indexer"], TARGETS[:4], SOURCES[:4])


def test_a_page_may_be_saved_again_and_read_twice(node, attach):
    storage = attach(source := scrambled(mha()))
    assert all(put(storage)) and all(put(storage))
    eventually(lambda: storage.batch_exists(KEYS) == 6)
    assert all(get(attach(target := mha()), [KEYS[1]] * 6))
    assert has(target, source, TARGETS, [SOURCES[1]] * 6)
    assert node.status()["pages"] == 6


def test_a_node_that_is_absent_new_or_stalled_costs_only_hits(nodes, attach):
    def is_served():
        return all(put(storage)) and storage.batch_exists(KEYS) == 6 and all(get(storage))

    def is_refused():
        return not (storage.batch_exists(KEYS) or any(get(storage)) or any(put(storage)))

    storage = attach(mha(), settings={"lookup_timeout": "500ms", "transfer_timeout": "500ms"})
    assert is_refused()
    nodes.serve()
    eventually(is_served)
    eventually(lambda: nodes.count("saves_dropped.node_down"))
    nodes.restart()
    assert not any(get(storage))
    eventually(is_served)
    with nodes.stalled():
        assert is_refused()
    eventually(is_served)
    eventually(lambda: not nodes.status()["leased_bytes"])


def test_pages_come_back_from_the_disk_unless_they_are_damaged(nodes, attach, tmp_path):
    nodes.serve(disk=tmp_path / "disk", disk_size="256MiB")
    nodes.settled()
    source = scrambled(mha())
    assert all(put(attach(source)))
    eventually(lambda: nodes.status()["pages"] == 6)
    nodes.settled()
    nodes.kill()
    payload = bytes(buffers(source)[0][SOURCES[4]].numpy())
    for file in filter(lambda path: path.is_file(), (tmp_path / "disk").rglob("*")):
        if (at := file.read_bytes().find(payload)) >= 0:
            with file.open("r+b") as opened:
                opened.seek(at)
                opened.write(bytes([payload[0] ^ 1]))
    nodes.serve()
    nodes.settled()
    reader = attach(target := mha())
    eventually(lambda: reader.batch_exists(KEYS) == 6)
    assert get(reader) == [True] * 4 + [False] * 2
    assert has(target, source, TARGETS[:4], SOURCES[:4])
    eventually(lambda: reader.batch_exists(KEYS) == 4)


def test_pages_on_disk_are_no_hit_while_the_node_has_no_room_for_them(nodes, attach, tmp_path):
    nodes.serve(disk=tmp_path / "disk", disk_size="256MiB")
    nodes.settled()
    assert all(put(attach(mha())))
    eventually(lambda: nodes.status()["pages"] == 6)
    nodes.settled()
    nodes.restart()
    nodes.settled()
    reader = attach(mha())
    eventually(lambda: reader.batch_exists(KEYS) == 6)
    with admin.client(nodes) as client:
        client.set_quota("default", max_bytes=1)
    assert reader.batch_exists(KEYS) == 0


def test_an_invalidation_hides_the_pages(node, attach):
    writer, reader = attach(mha()), attach(mha())
    assert all(put(writer)) and eventually(lambda: all(get(reader)))
    with admin.client(node) as client:
        client.invalidate(model="tiny")
    assert reader.batch_exists(KEYS) == 0 and not any(get(reader))


def test_clear_hides_the_namespace_from_every_server(node, attach):
    one, other = attach(mha()), attach(mha())
    assert all(put(one)) and eventually(lambda: other.batch_exists(KEYS) == 6)
    one.clear()
    assert (one.batch_exists(KEYS), other.batch_exists(KEYS)) == (0, 0)
    assert all(put(other)) and eventually(lambda: one.batch_exists(KEYS) == 6)


def test_stats_count_the_pages_that_moved(node, attach):
    storage = attach(mha())
    assert storage.get_stats() is None
    put(storage), get(storage, KEYS[:2] + keys(4, seed=1)), get(storage, keys(6, seed=1))
    stats = storage.get_stats()
    assert (stats.backup_pgs, stats.prefetch_pgs) == ([6], [2])
    assert min(stats.backup_bandwidth + stats.prefetch_bandwidth) > 0
    assert storage.get_stats() is None


def test_bad_input_is_named(node, attach):
    with pytest.raises(SettingsError, match="cache_prefix"):
        attach(mha(), settings={"cache_prefx": "a"})
    with pytest.raises(SettingsError, match="weights_id"):
        attach(mha(), settings={"weights_id": ""})
    with pytest.raises(UnsupportedError, match="context parallelism"):
        attach(mha(), cp=(0, 2))
    storage = attach(mha())
    with pytest.raises(UnsupportedError, match="16 slots are not 6 pages"):
        storage.batch_set_v1(KEYS, slots([0]))
    assert storage.batch_set_v1(KEYS[:1], slots([32])) == [False]
    with pytest.raises(UnsupportedError, match="zero-copy"):
        storage.batch_get(KEYS)
