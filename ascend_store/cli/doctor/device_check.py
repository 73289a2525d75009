"""The child process of `doctor --device`.

It saves and loads pages through the real scheduler, worker and node, checks the bytes, and compares
the speed with that of a plain copy.
"""

import hashlib
import importlib.util
import logging
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import torch

from ascend_store.cli.doctor.command import show
from ascend_store.core.errors import StoreError
from ascend_store.core.jobs import JobOutcome
from ascend_store.core.keys import KeyScope
from ascend_store.core.namespace import Namespace
from ascend_store.core.shard_map import ShardMap
from ascend_store.core.specs import CacheSpec, Group, Kind
from ascend_store.pool_client import node_control
from ascend_store.pool_client.lookup_client import NodeLookupClient
from ascend_store.pool_client.transfer_client import NodeTransferClient
from ascend_store.protocol.clients import HostRegistrar
from ascend_store.protocol.host_memory import REGISTER_BYTES
from ascend_store.scheduler.job_tracker import Release
from ascend_store.scheduler.request import RequestInfo
from ascend_store.scheduler.save_plan import SavePolicy
from ascend_store.scheduler.store_scheduler import StoreScheduler
from ascend_store.settings import Settings, format_size, load_settings
from ascend_store.worker.devices.streamed import StreamedDevice
from ascend_store.worker.kv_cache import KVCache
from ascend_store.worker.live_weights import LiveDigest, sample_weights
from ascend_store.worker.tensor_layout import LayerShard, ShardedAxis, has_private_format
from ascend_store.worker.worker import Worker

_LAYERS, _HEADS, _HEAD_BYTES = 32, 2, 256  # Llama-3.1-8B on one rank of four
_TOKEN_BYTES = _LAYERS * 2 * _HEADS * _HEAD_BYTES
_PAGE_TOKENS = 128
_ROUNDS = 4
"""How many prompts the speed test copies: enough to use all of the node's memory at least once."""
_REGISTER_WAIT_S = 5
_FRACTAL_NZ = 29


def find_device() -> torch.device:
    """Return the current NPU, or else the current GPU, or else the CPU."""
    if importlib.util.find_spec("torch_npu"):
        import torch_npu

        if not torch_npu.npu.is_available():
            raise StoreError("torch-npu is installed, but finds no NPU: see `npu-smi info`")
        return torch.device("npu", torch_npu.npu.current_device())
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


class _CountingRegistrar:
    """Wraps a device's `HostRegistrar`, and counts the host memory that it registers."""

    def __init__(self, device: HostRegistrar) -> None:
        self._device, self.index = device, device.index
        self.enter, self.unregister_host = device.enter, device.unregister_host
        self.registered_bytes, self.was_refused = 0, False

    def register_host(self, address: int, size_bytes: int) -> bool:
        is_registered = self._device.register_host(address, size_bytes)
        if is_registered:
            self.registered_bytes += size_bytes
        self.was_refused = not is_registered
        return is_registered

    def wait(self, folder: Path) -> None:
        """Wait until the memory in use by the node in `folder` is page-locked for the device.

        Host registration proceeds in chunks, so the last partial chunk is not waited for. The wait
        also ends at a timeout, or if the device refuses a registration.
        """
        wanted = node_control.status(folder)["resident_bytes"] - REGISTER_BYTES
        deadline = time.monotonic() + _REGISTER_WAIT_S
        while (
            self.registered_bytes <= wanted and not self.was_refused and time.monotonic() < deadline
        ):
            time.sleep(0.01)

    def __str__(self) -> str:
        text = f"{format_size(self.registered_bytes)} of the node's memory"
        if self.was_refused:
            text += "; the driver refused more, so copies work but are slower"
        return text


class _Engine:
    """A minimal engine that saves and loads test prompts. All of its ranks run in this process, one
    after another, on the same device.

    A prompt occupies every second block of the cache, in reverse order, so that the test copies
    blocks that are not adjacent.
    """

    num_blocks = 1 << 62

    def __init__(
        self, memory: torch.Tensor, num_ranks: int, pool: NodeTransferClient, settings: Settings
    ) -> None:
        block_size = memory.shape[3]
        self.spec = CacheSpec((Group(Kind.FULL, block_size),), block_size)
        self.ids = list(range(memory.shape[1] - 1, -1, -2))
        heads_per_rank = _HEADS // num_ranks
        self.memory = memory.view(num_ranks, *memory.shape[:4], heads_per_rank, _HEAD_BYTES)
        axes = [ShardedAxis(2, ((heads_per_rank, _HEADS),))] * 2
        self.caches = [
            KVCache(
                [
                    {
                        str(i): LayerShard(kv.unbind(1), rank, num_ranks, axes)
                        for i, kv in enumerate(own)
                    }
                ],
                [memory.shape[1]],
                settings.copy_threads,
            )
            for rank, own in enumerate(self.memory)
        ]
        self._workers = [Worker(pool, rank) for rank in range(num_ranks)]
        self._index = NodeLookupClient(settings)
        shards = ShardMap(self.spec, [cache.layout for cache in self.caches])
        self._store = StoreScheduler(self.spec, shards, self._index, self)
        self._scope = KeyScope(Namespace.of(self.spec, "", engine="doctor"), shards.id)

    def ref(self, block_ids: Sequence[int]) -> Release:
        return lambda: None

    def copy(self, prompt_number: int, is_load: bool) -> float:
        """Save or load the prompt numbered `prompt_number`, and return the seconds it took."""
        store, num_tokens = self._store, len(self.ids) * self.spec.alignment
        hashes = [hashlib.sha256(f"{prompt_number} {i}".encode()).digest() for i in self.ids]
        prompt = RequestInfo("", self._scope, hashes, num_tokens + 1, num_tokens + 1, is_load)
        while (match := store.get_num_new_matched_tokens(prompt, 0)) is None:
            time.sleep(0.001)  # until the lookup's own deadline at most
        if is_load and match.num_tokens != num_tokens:
            raise StoreError(f"the node has {match.num_tokens} of {num_tokens} saved tokens")
        saving = SavePolicy(not is_load, False)
        store.update_state_after_alloc(
            prompt.id, match.num_tokens, self._table, self._table, saving
        )
        store.on_tokens_scheduled(prompt.id, num_tokens + 1)
        store.request_finished(prompt.id, num_tokens + 1)
        jobs, started = store.take_jobs(), time.perf_counter()
        for worker, cache in zip(self._workers, self.caches, strict=True):
            worker.submit(jobs, cache)
            worker.wait_for_all()
            for job, failure in worker.take_ended():
                if failure:
                    raise StoreError(f"a {'load' if is_load else 'save'} failed: {failure}")
                store.update_from_outcomes([JobOutcome(job.id, None)])
        return time.perf_counter() - started

    def check_load(self, prompt_number: int, expected: torch.Tensor) -> None:
        """Zero the cache, load a prompt, and raise unless exactly its blocks were restored.

        The zeroing is still queued on the device when the load starts, as it is in an engine.
        """
        self.memory.zero_()
        self.copy(prompt_number, is_load=True)
        for rank, own in enumerate(self.memory):
            found, heads = own.cpu(), expected.chunk(len(self.memory), 4)[rank]
            if not torch.equal(found[:, 1::2], heads[:, 1::2]):
                raise StoreError(
                    "the loaded blocks differ from the saved ones: do not use the pool"
                )
            if found[:, ::2].any():
                raise StoreError("a load wrote outside its blocks: do not use the pool")

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._index.close()

    def _table(self, group: int, start: int, stop: int) -> list[int]:
        return self.ids[start:stop]


def check(device: torch.device, folder: Path, size_bytes: int) -> None:
    """Run every check on a node in `folder`, and print a line for each. Raise on a failure."""
    runtime, is_cpu = torch.get_device_module(device), device.type == "cpu"
    show("Device", str(device) if is_cpu else f"{device}, {runtime.get_device_name(device.index)}")
    block_size = 128 if device.type == "npu" else 16
    num_tokens = size_bytes // _TOKEN_BYTES // _PAGE_TOKENS * _PAGE_TOKENS
    size_bytes = num_tokens * _TOKEN_BYTES
    shape = (_LAYERS, 2 * num_tokens // block_size, 2, block_size, _HEADS, _HEAD_BYTES)
    expected = torch.randint(1 << 62, (size_bytes // 4,)).view(torch.int8).view(shape)
    computed, memory = expected.to(device), torch.zeros(shape, dtype=torch.int8, device=device)
    given = {"dir": folder, "memory": 2 * size_bytes + (32 << 20), "idle_exit": 60}
    given["admin_dir"] = f"{folder}-admin"
    given["state_dir"] = f"{folder}-state"
    settings = load_settings(given | {"lookup_timeout": 10, "transfer_timeout": 20}, env={})

    with (
        closing(NodeTransferClient(settings)) as pool,
        closing(_Engine(memory, 1, pool, settings)) as engine,
        closing(_Engine(memory, 2, pool, settings)) as tp2_engine,
    ):
        pool.start()
        memory.copy_(computed)
        engine.copy(0, is_load=False)
        engine.check_load(0, expected)
        copier = engine.caches[0].device
        show("Copy", copier.method)

        registrar = _CountingRegistrar(copier)
        pool.register_for(registrar)
        saves, loads, other_loads = [], [], []
        for prompt_number in range(1, _ROUNDS + 1):
            registrar.wait(folder)
            memory.copy_(computed)
            saves.append(engine.copy(prompt_number, is_load=False))
            loads.append(engine.copy(prompt_number, is_load=True))
            other_loads.append(tp2_engine.copy(prompt_number, is_load=True))
        show("Pinned", str(registrar) if isinstance(copier, StreamedDevice) else "nothing")
        for reader in (engine, tp2_engine):
            reader.check_load(_ROUNDS, expected)
        show("Round trip", f"exact: {format_size(size_bytes)} in blocks of {block_size} tokens")

    _check_weights(device)

    on_device = memory.view(-1)[:size_bytes]
    on_host = torch.zeros(size_bytes, dtype=torch.int8, pin_memory=not is_cpu)
    down, up = (
        min(_plain_copy_s(*ends, runtime.synchronize) for _ in range(_ROUNDS))
        for ends in ((on_host, on_device), (on_device, on_host))
    )
    for label, times, limit_s in (
        ("Save", saves, down),
        ("Load", loads, up),
        ("Load, other TP", other_loads, up),
    ):
        speed, limit = (size_bytes / seconds / 1e9 for seconds in (min(times), limit_s))
        show(label, f"{speed:5.1f} GB/s, {speed / limit:.2f} of a plain copy's {limit:.1f} GB/s")


def _check_weights(device: torch.device) -> None:
    """Check the digests of weights on the device.

    Equal weights must give equal digests. The full digest must change with one byte, and the
    sampled digest with one row.
    """
    values = torch.randint(100, (2, 256, 1024), dtype=torch.int8)

    def read(values: torch.Tensor) -> tuple[str, str]:
        model = _as_model(values, device)
        return LiveDigest([model]).future.result(), sample_weights(model)

    digest, sample = read(values)
    if read(values) != (digest, sample):
        raise StoreError("equal weights gave different digests: engines would stop sharing pages")
    for row in ((0, 0), (0, 137), (1, 255)):
        changed = values.clone()
        changed[row][-1] += 1
        if read(changed)[0] == digest:
            raise StoreError("the digest of the weights missed a changed byte: do not use the pool")
        changed[row] += 1
        if read(changed)[1] == sample:
            raise StoreError("a sample of the weights missed a changed row: do not use the pool")
    weight = _as_model(values, device).get_parameter("weight")
    in_format = " in the NZ format" if has_private_format(weight) else ""
    show("Weights", f"the digest of weights{in_format} detects a changed byte")


def _as_model(values: torch.Tensor, device: torch.device) -> torch.nn.Module:
    """Return a model that has `values` as its weights on `device`, to test hashing them.

    On an NPU, int8 values are stored as vllm-ascend stores W4A8 experts: in the tiled NZ format,
    viewed as int32.
    """
    weight = values.to(device, copy=True)
    if device.type == "npu":
        import torch_npu

        torch_npu.npu.config.allow_internal_format = True
        weight = torch_npu.npu_format_cast(weight, _FRACTAL_NZ)
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(weight.view(torch.int32), requires_grad=False)
    return model


def _plain_copy_s(target: torch.Tensor, source: torch.Tensor, wait: Callable[[], None]) -> float:
    """Return the seconds that one contiguous copy takes."""
    wait()
    started = time.perf_counter()
    target.copy_(source, non_blocking=True)
    wait()
    return time.perf_counter() - started


def main() -> None:
    logging.basicConfig(format="%(message)s")
    try:
        check(find_device(), Path(sys.argv[1]), int(sys.argv[2]))
    except StoreError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
