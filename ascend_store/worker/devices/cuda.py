"""Copies a KV cache that is on an NVIDIA GPU."""

from collections.abc import Callable
from typing import Any

import torch

from ascend_store.hostcopy import Addresses
from ascend_store.worker.copy_plan import CopyPlan
from ascend_store.worker.devices import cuda_kernel
from ascend_store.worker.devices.coalescing import CoalescedCopy
from ascend_store.worker.devices.cuda_driver import CudaDriver
from ascend_store.worker.devices.staged import BUFFER_BYTES, KernelTables, StagedDevice


class CudaDevice(StagedDevice):
    """The `Device` for NVIDIA GPUs. Copies pass through a staging buffer on the GPU, except for
    loads that skip much of the host data, where the kernel reads host memory directly.
    """

    method = "a Triton kernel and staging buffers"

    def __init__(
        self,
        device: torch.device,
        runtime: Any = torch.cuda,
        driver: CudaDriver | None = None,
        launch: Callable[..., None] = cuda_kernel.launch,
    ) -> None:
        self._driver, self._launch = driver or CudaDriver(device.index), launch
        super().__init__(runtime, device, cuda_kernel.ROW_BYTES)

    def enter(self) -> None:
        super().enter()
        self._driver.enter()

    def _new_stream(self, is_load: bool) -> Any:
        # torch hands out streams from a pool of 32, so a stream from torch might also be the
        # engine's, and be captured into a CUDA graph.
        stream = self._driver.new_stream(is_urgent=is_load)
        return self._runtime.ExternalStream(stream, self._device)

    def _queue(
        self, plan: CopyPlan, block_ids: Addresses, host_addresses: Addresses, is_load: bool
    ) -> None:
        regions = self._regions_of(plan, is_load)
        all_hosts = [region.on_host(host_addresses) for region, _ in regions]
        in_place = [
            hosts if self._should_read_in_place(region, hosts) else None
            for (region, _), hosts in zip(regions, all_hosts, strict=True)
        ]
        parts = zip(regions, [block_ids] * len(regions), in_place, strict=True)
        all_tables, copy_streams = self._upload_tables(parts, is_load), self._copy_streams(is_load)
        for tables, hosts, positions in zip(all_tables, all_hosts, in_place, strict=True):
            if positions is None:
                self._stage(tables, hosts, is_load, copy_streams)
            else:
                self._read_in_place(tables, hosts)

    def _should_read_in_place(self, region: CoalescedCopy, hosts: Addresses) -> bool:
        """Return whether the kernel should read these blocks directly from host memory. That pays
        if the rank skips much of their bytes, and works only if the memory is registered.
        """
        if not region.is_sparse or not self._driver.kernels_reach_registered_memory:
            return False
        return bool(self._are_registered(hosts, region.size_bytes).all())

    def _read_in_place(self, tables: KernelTables, hosts: Addresses) -> None:
        """Queue a load in which the kernel reads this rank's bytes directly from host memory, with
        no staging buffer, so that other ranks' heads in the same page never cross the bus.
        """
        if (hosts & 15).any():
            tables = tables._replace(region=tables.region._replace(is_aligned=False))
        rows, step = range(len(hosts) * len(tables.rows)), BUFFER_BYTES // cuda_kernel.ROW_BYTES
        # Keep each launch short, so that the engine's kernels get the SMs in between.
        for first in rows[::step]:
            self._move_rows(tables, rows[first : first + step], shift=0, is_load=True)

    def _move_rows(self, tables: KernelTables, span: range, shift: int, is_load: bool) -> None:
        rows, blocks = tables.rows.data_ptr(), tables.blocks.data_ptr()
        self._launch(rows, len(tables.rows), blocks, span, shift, is_load, tables.region.is_aligned)

    def _transfer(
        self, host: int, device: int, size_bytes: int, is_load: bool, stream: Any
    ) -> None:
        copy = self._driver.to_device if is_load else self._driver.to_host
        copy(host, device, size_bytes, stream.cuda_stream)

    def _register_host(self, address: int, size_bytes: int) -> None:
        self._driver.register_host(address, size_bytes)

    def _unregister_host(self, address: int) -> None:
        self._driver.unregister_host(address)
