"""SGLang's real host pools and its loader of storage backends, with no server around them."""

import hashlib

import torch
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.mha import get_mha_host_pool_cls
from sglang.srt.mem_cache.storage import StorageBackendFactory

LOADER = {
    "backend_name": "ascend_store",
    "module_path": "ascend_store.engines.sglang",
    "class_name": "AscendPoolStorage",
}
PAGE = 16


def buffer_info(device):
    return device.get_device_pool_infos()[0].buffer_info


def host_pool(kind, info, layout, num_pages, num_layers, **more):
    return kind(
        info,
        2,
        0,
        info.page_size,
        layout,
        pin_memory=False,
        device_capacity_tokens=info.page_size,
        start_layer=0,
        end_layer=num_layers,
        host_token_capacity=num_pages * info.page_size,
        **more,
    )


def mha(layout="page_first", num_pages=32, page_size=PAGE, **changes):
    shape = {"dtype": torch.bfloat16, "head_num": 2, "head_dim": 8, "layer_num": 3} | changes
    device = memory_pool.MHATokenToKVPool(
        page_size,
        page_size,
        device="cpu",
        enable_memory_saver=False,
        enable_alt_stream=False,
        **shape,
    )
    info = buffer_info(device)
    return host_pool(get_mha_host_pool_cls(info), info, layout, num_pages, device.layer_num)


def config(extra, tp=(0, 1), pp=(0, 1), cp=(0, 1), is_mla=False, **more):
    """Return a storage config. Each of `tp`, `pp` and `cp` is a rank and a size."""
    return HiCacheStorageConfig(
        *tp, *pp, *cp, is_mla, True, False, "tiny", extra_config=extra, **more
    )


def attach(backend, config, kv, **extra_pools):
    """Create a storage backend and register the host pools, as SGLang's cache controller does."""
    storage = StorageBackendFactory.create_backend(backend, config, kv)
    storage.register_mem_pool_host(kv)
    for name, pool in {"kv": kv, **extra_pools}.items():
        storage.register_mem_host_pool_v2(pool, name)
    storage.on_host_pools_registered()
    return storage


def keys(count, seed=0):
    return [hashlib.sha256(f"{seed} {i}".encode()).hexdigest() for i in range(count)]


def slots(pages, page_size=PAGE):
    return (torch.tensor(list(pages))[:, None] * page_size + torch.arange(page_size)).ravel()
