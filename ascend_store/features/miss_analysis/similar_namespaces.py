"""Namespaces that look as if they should be one, and what keeps them apart."""

from collections.abc import Iterable, Iterator

from ascend_store.core.namespace_info import NamespaceInfo
from ascend_store.core.pages import DEFAULT_TENANT
from ascend_store.rules.store import RuleStore
from ascend_store.v1 import admin_pb2 as pb

MAX_DIFFERENCES = 8
MAX_RELATIVES = 16
"""Training leaves a namespace behind at each step, all under one name."""
_IN_USE_S = 3600
_UNSET = "unset"
_WEIGHTS = ("weights", "model.weights")
_HASHING = ("engine", "hash_probe")
_FOLLOW_FROM = {
    "context_parallelism": ("hash_block_size", "page_tokens", "groups", "layers.block_size"),
    "hash_block_size": ("page_tokens", "groups", "layers.block_size"),
    "page_size": ("hash_block_size", "page_tokens", "groups"),
    "dtype": ("config.dtype", "config.torch_dtype", "layers.dtype"),
    "kv_cache_dtype": ("layers.dtype", "layers.cache_dtype_str", "layers.kv_quant_mode"),
}
_REMEDIES = {
    "tenant": "None: tenants share no page. To share, give both engines the same setting tenant.",
    "cache_prefix": "Give both the same setting cache_prefix. To keep them apart, name tenants.",
    "engine_version": "Run the same releases of the engine and its device plugin on both.",
    "model_code": "Give both the same code for the model: its remote code, or its plugin.",
    "transformers_version": "Install the same release of Transformers for both.",
    "hash_probe": "Give both the same PYTHONHASHSEED, such as 0, and --prefix-caching-hash-algo.",
    "hash_block_size": "Give both the same --block-size.",
    "groups": "Give both the same --block-size and --disable-hybrid-kv-cache-manager.",
    "page_size": "Give both the same --page-size.",
    "host_layout": "Give both the same --hicache-mem-layout and --hicache-io-backend.",
    "adapters": "Give both the same --lora-paths, with the same files.",
    "hash_lookahead": "Give both the same --speculative-config.",
    "draft": "Give both the same --speculative-config.",
    "context_parallelism": "Give both the same context-parallel sizes.",
    "weights": "Load the same checkpoint, or give both the same weight version.",
    "dtype": "Give both the same --dtype.",
    "kv_cache_dtype": "Give both the same --kv-cache-dtype.",
    "kv_cache_layout": "Give both the same VLLM_KV_CACHE_LAYOUT.",
    "quantization": "Give both the same --quantization.",
    "max_model_len": "Give both the same --max-model-len, which picks this model's rotary factors.",
    "disable_sliding_window": "Give --disable-sliding-window to both or to neither.",
    "additional_config": "Give both the same --additional-config.",
    "config": "Give both the same config.json and --hf-overrides.",
    "media": "Give both the same multimodal options and processor files.",
    "layers.device": "Run both on the same kind of device.",
    "layers": "Give both the same attention backend and release of the engine.",
    "page_format": "Run the same release of ascend-store on both.",
}
_PRIVATE = "Private weights are shared with nobody. That engine's log says why, and the cure."


def near_misses(profile: NamespaceInfo, profiles: Iterable[NamespaceInfo]) -> list[pb.NearMiss]:
    """Those that are likely to be apart by mistake, the nearest first."""
    return relatives(profile, (each for each in profiles if each.tenant == profile.tenant))


def relatives(profile: NamespaceInfo, profiles: Iterable[NamespaceInfo]) -> list[pb.NearMiss]:
    """Those of the same model, other tenants' too. Of very many, the last given."""
    names, weights = set(filter(None, profile.models)), _weights(profile)
    kin = [
        each
        for each in profiles
        if each.id != profile.id
        and (not names.isdisjoint(each.models) or (weights and weights == _weights(each)))
    ]
    found = (compare(profile, each) for each in reversed(kin[-MAX_RELATIVES:]))
    return sorted(filter(_is_near, found), key=lambda each: len(each.differences))


def compare(ours: NamespaceInfo, theirs: NamespaceInfo) -> pb.NearMiss:
    """Leaves out the fields that only follow from another."""
    left, right = ({"tenant": f'"{DEFAULT_TENANT}"', **dict(p.fields)} for p in (ours, theirs))
    names = {name for name in left | right if left.get(name) != right.get(name)}
    near_miss = pb.NearMiss(namespace=theirs.id)
    for name in sorted(names.difference(_consequences(names))):
        values = left.get(name, _UNSET), right.get(name, _UNSET)
        near_miss.differences.add(
            field=name, ours=values[0], theirs=values[1], remedy=_remedy(name, values)
        )
    return near_miss


def hash_alike(ours: NamespaceInfo, theirs: NamespaceInfo) -> bool:
    """Whether a prompt has the same hashes, at the same positions, in both."""

    def scheme(profile: NamespaceInfo) -> object:
        spec, fields = profile.spec, dict(profile.fields)
        sizes = (spec.hash_block_size, spec.alignment, spec.lookahead)
        return profile.hashing, sizes, [fields.get(name) for name in _HASHING]

    return scheme(ours) == scheme(theirs)


def is_in_use(rules: RuleStore, namespace: str) -> bool:
    rule = rules.get(f"profile/{namespace}")
    return rule is not None and rule.update_time.seconds > rules.clock() - _IN_USE_S


def _weights(profile: NamespaceInfo) -> str:
    return next((value for name, value in profile.fields if name in _WEIGHTS), "")


def _consequences(names: set[str]) -> Iterator[str]:
    for name in names:
        yield from _FOLLOW_FROM.get(name, ())
    if names - {"layers", "tenant", "cache_prefix", "hash_probe", *_WEIGHTS}:
        yield "layers"  # a digest, which says less than any of them
    if draft := sorted(name for name in names if name.startswith("draft.")):
        first = "draft.method" if "draft.method" in names else draft[0]
        yield from (name for name in [*draft, "hash_lookahead"] if name != first)


def _is_near(near_miss: pb.NearMiss) -> bool:
    names = [each.field.removeprefix("model.") for each in near_miss.differences]
    is_other_model = "weights" in names and any(name.startswith("config.") for name in names)
    return 0 < len(names) <= MAX_DIFFERENCES and "engine" not in names and not is_other_model


def _remedy(name: str, values: tuple[str, str]) -> str:
    if name in _WEIGHTS and any(value.startswith('"private ') for value in values):
        return _PRIVATE
    name = name.removeprefix("model.") if name.endswith(("_version", "_code")) else name
    general = _REMEDIES.get(name.partition(".")[0], f"Give both the same {name}.")
    if name.endswith("_version"):
        general = f"Install the same release of {name.removesuffix('_version')} for both."
    return _REMEDIES.get(name, general)
