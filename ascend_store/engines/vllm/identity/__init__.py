"""Decides which engines share pages, so that a hit never returns another model's KV.

`namespace_fields` lists what determines the bytes of the KV, and `namespace_manager` turns that
into each request's key scope. Workers hash their weights in `worker_digests`, and the scheduler
collects the results in `weight_checks`. `lora` and `media` cover what varies between requests.
`stale_caches` tracks what vLLM's own caches may still hold from earlier weights.
"""
