"""An engine's blocks, and the device that copies them."""

from tests.simulation.kernel import Signal, Violation, kernel

_POISON = 0x0DEAD0DEAD0DEAD0


class Blocks:
    """A block pool that overwrites each freed block at once, as if another request took it."""

    def __init__(self, words, num_blocks):
        self.num_blocks, self._words = num_blocks, words
        self.free, self._holders = list(range(num_blocks)), [0] * num_blocks
        self._next = kernel.rng.choice([0, -1])
        words.fill(_POISON)

    def take(self, count):
        taken = [self.free.pop(self._next) for _ in range(count)]
        self.check_free(taken)
        for block in taken:
            self._holders[block] = 1
        return taken

    def ref(self, block_ids):
        for block in block_ids:
            if not self._holders[block]:
                raise Violation("wrong bytes", f"the free block {block} is held for a save")
            self._holders[block] += 1
        return lambda: self.release(block_ids)

    def release(self, block_ids):
        for block in block_ids:
            self._holders[block] -= 1
            if self._holders[block] < 0:
                raise Violation("wrong bytes", f"block {block} is released twice")
            if not self._holders[block]:
                self.free.append(block)
                self._words[block] = _POISON

    def check_free(self, block_ids):
        if block_ids and (self._words[block_ids] != _POISON).any():
            raise Violation("wrong bytes", f"one of the free blocks {block_ids} was written to")


class DeviceError(Exception):
    pass


class Stream:
    """The engine's device stream, on which work ends some time after it was queued."""

    def __init__(self):
        self.num_queued = self.num_done = 0
        self.moved = Signal()


class Device:
    """A device that makes the real copies after a delay. A slow or failing copy stops midway."""

    def __init__(self, real, stream):
        self._real, self._stream = real, stream

    def mark(self):
        stream, num_queued = self._stream, self._stream.num_queued
        return lambda: stream.moved.wait_for(lambda: stream.num_done >= num_queued)

    def load(self, *blocks):
        self._copy(self._real.load, *blocks)

    def save(self, *blocks):
        self._copy(self._real.save, *blocks)

    def _copy(self, copy, route, block_ids, stored):
        kernel.sleep(10 * kernel.moment())
        if (fails := kernel.strikes("failed copy")) or kernel.strikes("slow copy"):
            done = kernel.rng.randrange(len(block_ids))
            if done:
                copy(route, block_ids[:done], stored[:done])
            if fails:
                raise DeviceError
            kernel.sleep(kernel.a_while())
            block_ids, stored = block_ids[done:], stored[done:]
        copy(route, block_ids, stored)
