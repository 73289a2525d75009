"""A node's call about pages, as its child carries it out."""

from ascend_store.backend import shards
from ascend_store.core.backend import Backend
from ascend_store.node.lower.messages import Call, Done, Op


def run(backend: Backend, base_address: int, call: Call) -> Done:
    if call.op is Op.EXISTS:
        return Done(id=call.id, results=shards.exists(backend, call.keys, call.shape))
    move = shards.put if call.op is Op.PUT else shards.get
    results = move(backend, call.keys, call.shape, [base_address + at for at in call.offsets])
    tainted = call.op is Op.GET and shards.is_tainted(backend, max(results))
    return Done(id=call.id, results=results, tainted=tainted, refusal=backend.refusal)
