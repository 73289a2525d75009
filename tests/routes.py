"""Short ways to drive a cache's device without a pool."""

from ascend_store.core.layouts import Band, Section, layer_id
from ascend_store.worker.routes import find_route


def own_route(cache, group=0):
    """To a host on which a block is its layers' bytes end to end."""
    layers = cache.layout.layers[group]
    section = Section(0, tuple((layer_id(name), each.block_bytes) for name, each in layers.items()))
    return find_route(group, cache._layers[group], [Band(1, (section,))], [0], is_load=True)


def named(tensors):
    return {f"layers.{i}": tensor for i, tensor in enumerate(tensors)}
