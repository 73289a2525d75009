"""Copies one rank's KV blocks to and from the pool. It imports no engine.

    Worker          runs each job on a thread               (worker.py)
      PageCopier    takes a lease, copies, and commits      (page_copier.py)
        KVCache     turns block ids into addresses          (kv_cache.py)
          Device    moves the bytes on a CPU, GPU or NPU    (devices/)

`tensor_layout` reads where a block's bytes lie in the engine's tensors, and `copy_plan` maps them
to the shards of a page. `live_weights` hashes a model's weights in device memory. `tensor_memo`
spares the Python API from describing the same tensors at every call.
"""
