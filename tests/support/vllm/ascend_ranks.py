"""The real connector's workers, over the CPU tensors that vllm-ascend's own allocator makes."""

import copy
import hashlib
from types import SimpleNamespace

import pytest
import torch
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.kv_offload.factory import OffloadingSpecFactory

from ascend_store.core.keys import KeyScope
from ascend_store.core.namespace import Namespace, digest
from ascend_store.core.shard_map import ShardMap
from ascend_store.engines import vllm as plugin
from ascend_store.engines.vllm import AscendPoolConnector
from ascend_store.engines.vllm.metadata import ConnectorMetadata
from ascend_store.pool_client.lookup_client import NodeLookupClient
from ascend_store.scheduler.request import RequestInfo
from ascend_store.scheduler.save_plan import SavePolicy
from ascend_store.scheduler.store_scheduler import StoreScheduler
from tests.support.devices.fake_npu import FakeNpu
from tests.support.devices.wheels import Lifted
from tests.support.nodes import eventually
from tests.support.vllm.engine import connector

NUM_BLOCKS = 9
HEADS = 4
PATIENT = {"lookup_timeout": 10, "transfer_timeout": 20}


def engine_config(model, node):
    return EngineArgs(
        model=model,
        skip_tokenizer_init=True,
        enforce_eager=True,
        hf_overrides={"num_key_value_heads": HEADS},
        kv_transfer_config=KVTransferConfig(**connector(node.dir, **PATIENT)),
    ).create_engine_config()


def attention(backend, **fields):
    return SimpleNamespace(get_attn_backend=lambda: backend, **fields)


def parts(cache):
    return [
        part for part in (cache if isinstance(cache, tuple | list) else [cache]) if part.numel()
    ]


def as_bytes(part, memory):
    """Return a byte view [blocks, kernel blocks, ...] of a tensor, in a copy of its memory."""
    size = part.itemsize
    strides = [stride * size for stride in part.stride()]
    view = memory[part.untyped_storage().data_ptr()].as_strided(
        (*part.shape, size), (*strides, 1), part.storage_offset() * size
    )
    return view.unflatten(0, (NUM_BLOCKS, -1))


class Ranks:
    """The ranks of one engine. `allocate` returns a rank's cache config and its caches.

    `allocate` must also fill in the layers of the vLLM config.
    """

    num_blocks = 1 << 30

    def __init__(self, config, allocate, tp, name):
        self.connectors, self.caches, self.memory, self.fakes = [], [], [], []
        for rank in range(tp):
            own = copy.copy(config)
            own.parallel_config = parallel = copy.copy(config.parallel_config)
            parallel.rank, parallel.world_size, parallel.tensor_parallel_size = rank, tp, tp
            own.compilation_config = SimpleNamespace(static_forward_context={})
            own.cache_config = copy.copy(config.cache_config)
            self.cache_config, caches = allocate(own, tp)
            self.connectors.append(
                AscendPoolConnector(own, KVConnectorRole.WORKER, self.cache_config)
            )
            self.connectors[-1].register_kv_caches(caches)
            self._adopt(caches)
        shakes = [each._worker._handshake for each in self.connectors]
        self.spec = self.connectors[0]._stored.spec
        self.layouts = [shake.layout for shake in shakes]
        shards = ShardMap(self.spec, self.layouts)
        self.index = NodeLookupClient(self.connectors[0]._settings)
        self.store = StoreScheduler(self.spec, shards, self.index, self)
        self.scope = KeyScope(
            Namespace.of(self.spec, name, layers=digest(shakes[0].layers)), shards.id
        )

    def _adopt(self, caches):
        storages = [part.untyped_storage() for cache in caches.values() for part in parts(cache)]
        memory = {s.data_ptr(): torch.empty(0, dtype=torch.uint8).set_(s) for s in storages}
        for raw in memory.values():
            raw[: len(raw) // 8 * 8].view(torch.int64).random_()
        self.fakes.append(FakeNpu(*memory.values()))
        self.connectors[-1]._worker._cache.device = self.fakes[-1].open()
        self.caches.append(caches)
        self.memory.append(memory)

    def ref(self, block_ids):
        return lambda: None

    def ask(self, tables):
        """Load what the pool has of a prompt that fills these blocks, and save the rest."""
        num_tokens = len(tables[0]) * self.spec.groups[0].block_size
        steps = range(num_tokens // self.spec.hash_block_size)
        hashes = [hashlib.sha256(bytes([i])).digest() for i in steps]
        prompt = RequestInfo("", self.scope, hashes, num_tokens + 1, num_tokens + 1)
        hit, _ = eventually(lambda: self.store.get_num_new_matched_tokens(prompt, 0))

        def table(group, start, stop):
            return tables[group][start:stop]

        self.store.update_state_after_alloc(
            prompt.id, hit, table, table, SavePolicy(not hit, False)
        )
        self._work()
        self.store.on_tokens_scheduled(prompt.id, num_tokens + 1)
        self.store.request_finished(prompt.id, num_tokens + 1)
        self._work()
        return hit

    def _work(self):
        step = ConnectorMetadata(self.store.take_jobs())
        for each, fake in zip(self.connectors, self.fakes, strict=True):
            each.bind_connector_metadata(step)
            each.wait_for_save()
            each.drain_queued_saves()
            each.take_ended_loads()
            outcomes = each._worker.take_outcomes()
            assert not fake.errors and [o.failure for o in outcomes] == [None] * len(step.jobs)
            self.store.update_from_outcomes(outcomes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self.connectors:
            each.shutdown()
        self.index.close()


def round_trip(writer, reader, segments=None):
    """Save on `writer`, load on `reader`, check all of the reader's memory, and return the hit.

    The writer has one rank, or as many as the reader. `segments` describes a convolution state.
    """
    longest = max(group.block_size for group in writer.spec.groups)
    counts = [2 * longest // group.block_size for group in writer.spec.groups]
    saved, loaded = (
        [[next(ids) for _ in range(count)] for count in counts]
        for ids in (iter([7, 2, 5, 1, 8, 3, 6, 4]), iter([1, 8, 4, 6, 2, 7, 3, 5]))
    )
    expected = [{at: raw.clone() for at, raw in memory.items()} for memory in reader.memory]
    assert writer.ask(saved) == 0
    hit, tp = reader.ask(loaded), len(reader.caches)
    for rank, memory in enumerate(expected):
        for g, group in enumerate(reader.cache_config.kv_cache_groups if hit else ()):
            wanted = list(reader.spec.groups[g].blocks_to_resume(hit))
            sources, targets = ([ids[g][i] for i in wanted] for ids in (saved, loaded))
            for name in group.layer_names:
                is_replica = reader.layouts[rank].layers[g][name].num_parts == 1
                source = 0 if is_replica else rank % len(writer.caches)
                pairs = (
                    parts(each) for each in (writer.caches[source][name], reader.caches[rank][name])
                )
                for theirs, ours in zip(*pairs, strict=True):
                    whole, own = as_bytes(theirs, writer.memory[source]), as_bytes(ours, memory)
                    own[targets] = _share(whole, own.shape, rank, tp, segments)[sources]
        assert all(torch.equal(raw, reader.memory[rank][at]) for at, raw in memory.items())
    return hit


def _share(whole, shape, rank, tp, segments):
    for dim, (size, own) in enumerate(zip(whole.shape, shape, strict=True)):
        if size != own:
            pieces = whole.split(segments if segments and size == sum(segments) else size, dim)
            return torch.cat([piece.chunk(tp, dim)[rank] for piece in pieces], dim)
    return whole


def check_plugins(wheel, ours_first, monkeypatch):
    """Run vllm-ascend's own registration of its connectors, and ours."""
    registry = {k: v for k, v in KVConnectorFactory._registry.items() if k != plugin.NAME}
    monkeypatch.setattr(KVConnectorFactory, "_registry", registry)
    monkeypatch.setattr(OffloadingSpecFactory, "_registry", dict(OffloadingSpecFactory._registry))
    theirs = Lifted(wheel)("distributed.kv_transfer", "register_connector")
    for register in (plugin.register, theirs)[:: 1 if ours_first else -1]:
        register()
    assert KVConnectorFactory.get_connector_class_by_name(plugin.NAME) is AscendPoolConnector
    for name in plugin.OLD_NAMES:
        transfer = KVTransferConfig(kv_connector=name, kv_role="kv_both")
        with pytest.raises(ModuleNotFoundError, match="vllm_ascend"):  # the name is still theirs
            KVConnectorFactory.get_connector_class(transfer)
        transfer.kv_connector_module_path = plugin.__name__
        assert KVConnectorFactory.get_connector_class(transfer) is AscendPoolConnector
