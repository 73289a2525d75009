"""An index of cached blocks, as a router would rebuild it from vLLM's KV events."""

import msgspec
import zmq
from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch


class Router:
    """A router that knows tokens and no hashes, so it finds a block only under the right parent."""

    def __init__(self, endpoint, medium="CPU"):
        self.medium, self.num_batches = medium, 0
        self.stored, self.sizes = {}, {}  # by group: the blocks' hashes, and their size
        self.events = []
        self._content = {}  # by (hash, block size): its parent and its tokens
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.SUB)
        self._socket.subscribe(b"")
        self._socket.connect(endpoint)

    def listen(self):
        while self._socket.poll(0):
            self.num_batches += 1
            batch = msgspec.msgpack.decode(self._socket.recv_multipart()[-1], type=KVEventBatch)
            for event in batch.events:
                if isinstance(event, BlockStored):
                    self._store(event)
                elif isinstance(event, BlockRemoved) and event.medium == self.medium:
                    for name in event.block_hashes:
                        self.stored[event.group_idx].remove(name)  # which was stored, and once
        return self

    def blocks(self, tokens, group=0):
        """Return the indices of this prompt's blocks that the pool has."""
        self.listen()
        size, parent, numbers = self.sizes.get(group, 1), None, []
        names = {content: name for (name, n), content in self._content.items() if n == size}
        for number in range(len(tokens) // size):
            parent = names.get((parent, tuple(tokens[number * size : (number + 1) * size])))
            if parent is None:
                break
            if parent in self.stored[group]:
                numbers.append(number)
        return numbers

    def hit(self, tokens):
        numbers = self.blocks(tokens[:-1])
        return sum(number == i for i, number in enumerate(numbers)) * self.sizes.get(0, 0)

    def close(self):
        self._context.destroy(linger=0)

    def _store(self, event):
        size, parent = event.block_size, event.parent_block_hash
        is_pools = event.medium == self.medium
        if not is_pools and event.group_idx:
            return  # the engine's own events skip a window's old blocks
        assert len(event.token_ids) == size * len(event.block_hashes)
        for i, name in enumerate(event.block_hashes):
            content = (parent, tuple(event.token_ids[i * size : (i + 1) * size]))
            assert self._content.setdefault((name, size), content) == content
            parent = name
            if is_pools:
                assert name not in self.stored.setdefault(event.group_idx, set())
                self.stored[event.group_idx].add(name)
        if is_pools:
            self.sizes[event.group_idx] = size
            self.events.append(event)
