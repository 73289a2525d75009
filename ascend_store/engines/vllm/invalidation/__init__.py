"""Keeps an engine from serving KV that an operator has invalidated in the pool.

`invalidator` learns of the invalidation before each scheduler pass. It then empties vLLM's
`prefix_cache`, and discards the hits of the other children of a `multi_connector`.
"""
