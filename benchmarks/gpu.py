"""usage: python -m benchmarks.gpu

Whole loads and saves of scattered blocks between a GPU and a real node, with Llama-3.1-8B's cache.
The exit status is 1 if a target is missed. docs/guides/engines/nvidia-gpus.md has the methods.
"""

import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from ascend_store.pool_client.transfer_client import NodeTransferClient
from benchmarks.measure import Row, medians, seconds
from tests.support.devices.gpu_rig import BLOCK_SIZE, BLOCKS_PER_PAGE, NO_GPU, Gpu, Model, pin_all
from tests.support.nodes import Nodes


def run(folder, device, num_pages=79, memory="4GiB", matrix=8192, rounds=11, **shape):
    """Run the measurements. The default of 79 pages is the fewest that hold 10,000 tokens."""
    count = num_pages * BLOCKS_PER_PAGE

    def scattered():
        return np.random.permutation(2 * count)[:count]

    def timed(work):
        def whole():
            work()
            if device.type != "cpu":  # the engine's stream alone: a save may be running
                torch.cuda.current_stream().synchronize()

        return lambda: seconds(whole)

    def load(reader, writer):
        return lambda: seconds(reader.run, reader.load_job(scattered(), writer))

    with (
        Nodes(folder) as nodes,
        closing(NodeTransferClient(nodes.settings(transfer_timeout=60))) as pool,
    ):
        nodes.serve(memory)
        pool.start()
        one, two = (Model(pool, device, 2 * count, tp, **shape) for tp in (1, 2))
        pin_all(pool, one.caches[0].device)

        size_bytes = one.tensors[0].nbytes // 2
        there = torch.ones(size_bytes, dtype=torch.uint8, device=device)
        here = torch.ones(size_bytes, dtype=torch.uint8, pin_memory=device.type != "cpu")
        times = medians(
            rounds,
            save_limit=timed(lambda: here.copy_(there, non_blocking=True)),
            save=lambda: seconds(one.run, one.save_job(scattered())),
            load_limit=timed(lambda: there.copy_(here, non_blocking=True)),
            load=load(one, one),
        )
        for name, way in (("load", "to"), ("save", "from")):
            limit = times[f"{name}_limit"]
            yield Row(f"one pinned copy {way} the device", size_bytes / limit / 1e9, "GB/s")
            yield Row(f"{name} bandwidth", limit / times[name], "x that copy", at_least=0.9)
        tokens = f"{count * BLOCK_SIZE:,} tokens"
        yield Row(f"one pinned copy of {tokens}", times["load_limit"] * 1e3, "ms")
        yield Row(f"load of {tokens}", times["load"] * 1e3, "ms", at_most=35)

        square = torch.randn(matrix, matrix, dtype=torch.bfloat16, device=device)
        product = torch.empty_like(square)
        once = medians(3, once=timed(lambda: torch.mm(square, square, out=product)))["once"]
        repeats = range(max(1, round(2 * times["save"] / once)))
        alone = timed(lambda: [torch.mm(square, square, out=product) for _ in repeats])

        def beside():
            one.start(*(one.save_job(scattered()) for _ in range(6)))  # to outlast the products
            elapsed = alone()
            one.wait()
            return elapsed

        times = medians(rounds, alone=alone, beside=beside)
        yield Row(
            f"product of {matrix} x {matrix}, alone", times["alone"] / len(repeats) * 1e3, "ms"
        )
        slowdown = (times["beside"] / times["alone"] - 1) * 100
        yield Row("the same beside a save", slowdown, "% slower", at_most=3)

        def beside_products(job):
            def copy():
                one.start(job)  # first, since a copy waits for what the engine has queued
                for _ in range(3 * len(repeats)):  # to outlast the copy
                    torch.mm(square, square, out=product)
                one.wait()

            elapsed = seconds(copy)
            timed(lambda: None)()
            return elapsed

        times = medians(
            rounds,
            save=lambda: beside_products(one.save_job(scattered())),
            load=lambda: beside_products(one.load_job(scattered())),
        )
        yield Row(f"load of {tokens} beside products", times["load"] * 1e3, "ms")
        yield Row("save beside products", size_bytes / times["save"] / 1e9, "GB/s")

        for model in (one, two):
            model.run(model.save_job(scattered()))
        times = medians(
            rounds, one=load(one, one), up=load(one, two), two=load(two, two), down=load(two, one)
        )
        yield Row("TP 1 reads TP 2", times["one"] / times["up"], "x its own", at_least=0.7)
        yield Row("TP 2 reads TP 1", times["two"] / times["down"], "x its own", at_least=0.7)


def main():
    if not torch.cuda.is_available():
        sys.exit(NO_GPU)
    device, missed = Gpu().torch_device, False
    print(torch.cuda.get_device_name(device), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for row in run(Path(folder), device):
            print(row, flush=True)
            missed |= not row.met
    sys.exit(missed)


if __name__ == "__main__":
    main()
