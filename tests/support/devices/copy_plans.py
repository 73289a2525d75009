"""Helpers that run copies on a cache's device without a pool."""

from ascend_store.core.layouts import LayerRange, ShardSection, layer_id
from ascend_store.worker.copy_plan import build_copy_plan


def own_route(cache, group=0):
    """Return a copy plan for a host layout in which a block is its layers' bytes end to end."""
    layers = cache.layout.layers[group]
    section = ShardSection(
        0, tuple((layer_id(name), each.block_bytes) for name, each in layers.items())
    )
    return build_copy_plan(
        group, cache._layers[group], [LayerRange(1, (section,))], [0], is_load=True
    )


def named(tensors):
    return {f"layers.{i}": tensor for i, tensor in enumerate(tensors)}
