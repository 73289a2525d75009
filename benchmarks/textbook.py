"""ARC and S3-FIFO as their papers describe them, with a block as the cached object."""

from collections import OrderedDict


def hit_ratio(cache, requests, block_tokens=512):
    """Return the hit ratio. Each chain is touched from its tail, which suits both policies best."""
    hits = total = 0
    for request in requests:
        ids = [int(block) for block in request.hash_ids[: request.input_length // block_tokens]]
        hits += next((i for i, block in enumerate(ids) if block not in cache), len(ids))
        total += len(request.hash_ids)
        for block in reversed(ids):
            cache.touch(block)
    return hits / max(total, 1)


class Arc:
    """Megiddo and Modha, FAST 2003."""

    def __init__(self, capacity):
        self.capacity, self.target = capacity, 0
        self.once, self.often, self.once_gone, self.often_gone = (OrderedDict() for _ in range(4))

    def __contains__(self, block):
        return block in self.once or block in self.often

    def touch(self, block):
        once, often, once_gone, often_gone = self.once, self.often, self.once_gone, self.often_gone
        if block in once_gone:
            self.target = min(self.capacity, self.target + max(1, len(often_gone) / len(once_gone)))
            self._replace()
        elif block in often_gone:
            self.target = max(0, self.target - max(1, len(once_gone) / len(often_gone)))
            self._replace(on_tie=True)
        elif block not in self:
            total = len(once) + len(often) + len(once_gone) + len(often_gone)
            if len(once) == self.capacity:
                once.popitem(last=False)
            elif len(once) + len(once_gone) == self.capacity:
                once_gone.popitem(last=False)
                self._replace()
            elif total >= self.capacity:
                if total == 2 * self.capacity:
                    often_gone.popitem(last=False)
                self._replace()
            once[block] = None
            return
        for queue in (once, often, once_gone, often_gone):
            queue.pop(block, None)
        often[block] = None

    def _replace(self, on_tie=False):
        size = len(self.once)
        if size and (size > self.target or (on_tie and size == self.target) or not self.often):
            self.once_gone[self.once.popitem(last=False)[0]] = None
        else:
            self.often_gone[self.often.popitem(last=False)[0]] = None


class S3Fifo:
    """Yang and others, SOSP 2023. Each queue maps a block to its uses, of which 3 are counted."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.small, self.main, self.gone = OrderedDict(), OrderedDict(), OrderedDict()

    def __contains__(self, block):
        return block in self.small or block in self.main

    def touch(self, block):
        if block in self:
            queue = self.small if block in self.small else self.main
            queue[block] = min(3, queue[block] + 1)
            return
        queue = self.main if self.gone.pop(block, False) else self.small
        while len(self.small) + len(self.main) >= self.capacity:
            self._step()
        queue[block] = 0

    def _step(self):
        if len(self.small) >= self.capacity / 10 or not self.main:
            block, uses = self.small.popitem(last=False)
            if uses > 1:
                self.main[block] = 0
            else:
                self.gone[block] = True
                if len(self.gone) > 0.9 * self.capacity:
                    self.gone.popitem(last=False)
        else:
            block, uses = self.main.popitem(last=False)
            if uses:
                self.main[block] = uses - 1
