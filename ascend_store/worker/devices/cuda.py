"""A cache on an NVIDIA GPU: a kernel gathers blocks into staging, and that crosses the bus."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ascend_store.hostcopy import Addresses
from ascend_store.worker.devices import cuda_kernel
from ascend_store.worker.devices.cuda_driver import Driver
from ascend_store.worker.devices.strands import ROW_BYTES, Strand, find_batches, find_strands
from ascend_store.worker.devices.streamed import DriverError, StreamedDevice
from ascend_store.worker.routes import Route, Source

_BUFFER_BYTES = 16 << 20
"""A third of a millisecond on PCIe 5, which is several times what it takes to queue a batch."""


class CudaDevice(StreamedDevice):
    """Loads have two streams, and so have saves. Each stream has a staging buffer of its own.

    Batches take turns between the two, so one's kernel runs while the other's bytes are on the bus,
    and the order within a stream is all that guards its buffer.
    """

    method = "a Triton kernel and staging buffers"

    def __init__(
        self,
        device: torch.device,
        runtime: Any = torch.cuda,
        driver: Driver | None = None,
        launch: Callable[..., None] = cuda_kernel.launch,
    ) -> None:
        self._driver, self._launch = driver or Driver(device.index), launch
        self._strands: dict[bool, WeakKeyDictionary[Route, list[tuple[Strand, torch.Tensor]]]]
        self._strands = {is_load: WeakKeyDictionary() for is_load in (True, False)}
        self._blocks: dict[bool, torch.Tensor] = {}
        # On the engine's thread, the buffers could come from memory that it gives up in a sleep.
        with ThreadPoolExecutor(1, "ascend-store-device") as thread:
            thread.submit(self._open, runtime, device).result()

    def enter(self) -> None:
        super().enter()
        self._driver.enter()

    def _open(self, runtime: Any, device: torch.device) -> None:
        runtime.set_device(device)
        self._driver.enter()
        super().__init__(runtime, device, num_streams=2)
        with runtime.stream(self._streams[True][0]):
            self._staging = torch.empty(2, 2, _BUFFER_BYTES, dtype=torch.uint8, device=device)
            for size_bytes in (1024, 1023):
                self._check_round_trip(size_bytes)

    def _check_round_trip(self, size_bytes: int) -> None:
        """This compiles a variant of the kernel too, which no step of the engine must wait for."""
        blocks = torch.empty(2, size_bytes, dtype=torch.uint8, device=self._device)
        given = np.frombuffer(np.random.default_rng().bytes(size_bytes), np.uint8)
        back = np.zeros_like(given)
        piece = np.array([[0], [blocks.data_ptr()], [size_bytes], [0], [0], [size_bytes]])
        route = Route(0, (Source(0, (), size_bytes),), *piece)
        self.load(route, np.array([1]), np.array([[given.ctypes.data]]))
        self.save(route, np.array([1]), np.array([[back.ctypes.data]]))
        if not (np.array_equal(blocks[1].cpu().numpy(), given) and np.array_equal(back, given)):
            raise DriverError("a trial copy gave wrong bytes")

    def _new_stream(self, is_load: bool) -> Any:
        # torch's own come from a pool of 32, so one may also be the engine's, and be captured.
        stream = self._driver.new_stream(is_urgent=is_load)
        return self._runtime.ExternalStream(stream, self._device)

    def _queue(
        self,
        route: Route,
        block_ids: Addresses,
        stored: Addresses,
        is_load: bool,
        streams: Sequence[Any],
    ) -> None:
        if (strands := self._strands[is_load].get(route)) is None:
            strands = [(each, self._upload(each.rows)) for each in find_strands(route, is_load)]
            self._strands[is_load][route] = strands
        hosts = [stored[:, strand.source_id] + strand.offset for strand, _ in strands]
        blocks, in_place = np.empty((len(strands), len(block_ids), 2), np.int64), []
        blocks[..., 0] = block_ids
        for i, (strand, _) in enumerate(strands):
            in_place.append(strand.is_sparse and self._kernels_reach(hosts[i], strand.size_bytes))
            end_to_end = np.arange(len(block_ids)) * strand.size_bytes
            blocks[i, :, 1] = hosts[i] if in_place[i] else end_to_end
        self._blocks[is_load] = table = self._upload(blocks)  # it must outlive this call

        buffers = [buffer.data_ptr() for buffer in self._staging[int(is_load)]]
        lanes = itertools.cycle(zip(streams, buffers, strict=True))
        for i, (strand, rows) in enumerate(strands):
            move = partial(self._launch, rows.data_ptr(), len(rows), table[i].data_ptr())
            if in_place[i]:
                _read_in_place(move, strand, hosts[i])
            else:
                self._stage(move, strand, hosts[i], is_load, lanes)

    def _stage(
        self,
        move: Callable[..., None],
        strand: Strand,
        hosts: Addresses,
        is_load: bool,
        lanes: Iterator[tuple[Any, int]],
    ) -> None:
        cross = self._driver.to_device if is_load else self._driver.to_host
        for batch in find_batches(strand, hosts, _BUFFER_BYTES):
            stream, buffer = next(lanes)
            with self._runtime.stream(stream):
                if not is_load:
                    move(batch.rows, buffer - batch.start, is_load, strand.is_aligned)
                for host, offset, size_bytes in batch.transfers:
                    cross(host, buffer + offset, size_bytes, stream.cuda_stream)
                if is_load:
                    move(batch.rows, buffer - batch.start, is_load, strand.is_aligned)

    def _upload(self, table: Addresses) -> torch.Tensor:
        """It waits for the current stream alone. Afterwards every stream may read the table."""
        return torch.from_numpy(table).to(self._device)

    def _kernels_reach(self, hosts: Addresses, size_bytes: int) -> bool:
        return self._driver.kernels_reach_pins and self._is_pinned(hosts, size_bytes)

    def _pin(self, address: int, size_bytes: int) -> None:
        self._driver.pin(address, size_bytes)

    def _unpin(self, address: int) -> None:
        self._driver.unpin(address)


def _read_in_place(move: Callable[..., None], strand: Strand, hosts: Addresses) -> None:
    """The kernel reads the host's memory itself, so other ranks' heads never cross the bus."""
    is_aligned = strand.is_aligned and not (hosts & 15).any()
    rows, step = range(len(hosts) * len(strand.rows)), _BUFFER_BYTES // ROW_BYTES
    for first in rows[::step]:  # in short launches, between which the engine gets the SMs
        move(rows[first : first + step], 0, True, is_aligned)
