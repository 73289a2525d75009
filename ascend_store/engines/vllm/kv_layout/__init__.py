"""Translates vLLM's KV cache into the pool's terms.

`groups` maps cache groups to a `CacheSpec`, `layer_shards` finds which heads of a layer a rank
has, and `parallel` locates the rank in vLLM's parallel layout.
"""
