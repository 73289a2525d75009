"""Finds namespaces that were probably meant to be the same, and the fields that separate them."""

from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from ascend_store.core.namespace import NamespaceInfo
from ascend_store.core.pages import DEFAULT_TENANT
from ascend_store.rules.model import Rules

MAX_DIFFERENCES = 8
_MAX_COMPARED = 16
"""A namespace is compared with at most this many others of the same model. There can be far more,
because RL training makes a new namespace at each weight update.
"""
_IN_USE_S = 3600
_UNSET = "unset"
_WEIGHT_FIELDS = ("weights", "model.weights")
_HASH_SCHEME_FIELDS = ("engine", "hash_probe")
# For each field, the other fields whose values change when it changes.
_DERIVED_FIELDS = {
    "context_parallelism": ("hash_block_size", "page_tokens", "groups", "layers.block_size"),
    "hash_block_size": ("page_tokens", "groups", "layers.block_size"),
    "page_size": ("hash_block_size", "page_tokens", "groups"),
    "dtype": ("config.dtype", "config.torch_dtype", "layers.dtype"),
    "kv_cache_dtype": ("layers.dtype", "layers.cache_dtype_str", "layers.kv_quant_mode"),
}
_REMEDIES = {
    "tenant": "None: tenants share no pages. To share, give both engines the same `tenant`.",
    "cache_prefix": "Give both the same `cache_prefix`. To keep them apart, use tenants.",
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
    "weights": "Load the same weight files, or give both the same weight version.",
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
_PRIVATE_WEIGHTS_REMEDY = "One engine's pages are private. Its log has the cause and the remedy."


class Difference(NamedTuple):
    """One field in which two namespaces differ."""

    field: str
    ours: str
    theirs: str
    remedy: str
    """Advice to the operator on how to give both engines the same value for this field."""


class NearMiss(NamedTuple):
    """Another namespace of the same model, and the fields in which it differs from ours."""

    namespace: str
    differences: tuple[Difference, ...]


def near_misses(ours: NamespaceInfo, known: Iterable[NamespaceInfo]) -> list[NearMiss]:
    """Return the namespaces that are probably separate from `ours` by mistake, nearest first."""
    return same_model_namespaces(ours, (each for each in known if each.tenant == ours.tenant))


def same_model_namespaces(ours: NamespaceInfo, known: Iterable[NamespaceInfo]) -> list[NearMiss]:
    """Return the other namespaces of the same model, in any tenant, nearest first.

    If there are more than `_MAX_COMPARED`, only the last ones in `known` are compared.
    """
    model_names = set(filter(None, ours.models))
    weights = _weights(ours)
    candidates = [
        each
        for each in known
        if each.id != ours.id
        and (not model_names.isdisjoint(each.models) or (weights and weights == _weights(each)))
    ]
    compared = (compare(ours, each) for each in reversed(candidates[-_MAX_COMPARED:]))
    return sorted(filter(_is_near, compared), key=lambda each: len(each.differences))


def compare(ours: NamespaceInfo, theirs: NamespaceInfo) -> NearMiss:
    """Return the fields in which two namespaces differ, each with a remedy. A field is left out if
    it differs only as a result of another, as the page size does when the block size differs.
    """
    our_fields, their_fields = _fields(ours), _fields(theirs)
    names = {
        name for name in our_fields | their_fields if our_fields.get(name) != their_fields.get(name)
    }
    differences = []
    for name in sorted(names.difference(_consequences(names))):
        values = our_fields.get(name, _UNSET), their_fields.get(name, _UNSET)
        differences.append(Difference(name, *values, remedy=_remedy(name, values)))
    return NearMiss(theirs.id, tuple(differences))


def hash_alike(ours: NamespaceInfo, theirs: NamespaceInfo) -> bool:
    """Return whether a prompt has the same hashes, at the same positions, in both namespaces."""

    def scheme(info: NamespaceInfo) -> object:
        spec, fields = info.spec, dict(info.fields)
        sizes = (spec.hash_block_size, spec.alignment, spec.lookahead)
        return info.hashing, sizes, [fields.get(name) for name in _HASH_SCHEME_FIELDS]

    return scheme(ours) == scheme(theirs)


def is_in_use(rules: Rules, namespace: str) -> bool:
    """Return whether an engine on any node has used a namespace within the last hour."""
    return rules.namespace_renewed_at(namespace) > rules.clock() - _IN_USE_S


def count_with_near_misses(rules: Rules, namespaces: Set[str]) -> int:
    """Return how many of these namespaces have a near miss that is in use."""
    in_use = [info for info in rules.namespaces.values() if is_in_use(rules, info.id)]
    known = (rules.namespaces[name] for name in rules.namespaces.keys() & namespaces)
    return len([info for info in known if near_misses(info, in_use)])


def _fields(info: NamespaceInfo) -> dict[str, str]:
    return {"tenant": f'"{DEFAULT_TENANT}"', **dict(info.fields)}


def _weights(info: NamespaceInfo) -> str:
    return next((value for name, value in info.fields if name in _WEIGHT_FIELDS), "")


def _consequences(names: set[str]) -> Iterator[str]:
    """Given the names of the fields in which two namespaces differ, yield the names that need not
    be reported, because their difference follows from that of another field. For example, the page
    size differs whenever the block size does.
    """
    for name in names:
        yield from _DERIVED_FIELDS.get(name, ())
    if names - {"layers", "tenant", "cache_prefix", "hash_probe", *_WEIGHT_FIELDS}:
        yield "layers"  # This field is a digest, so any other difference is more informative.
    if draft := sorted(name for name in names if name.startswith("draft.")):
        first = "draft.method" if "draft.method" in names else draft[0]
        yield from (name for name in [*draft, "hash_lookahead"] if name != first)


def _is_near(near_miss: NearMiss) -> bool:
    """Return whether another namespace is so similar to ours that the two were probably meant to be
    equal. It must differ in at most `MAX_DIFFERENCES` fields, and be of the same model and kind of
    engine.
    """
    names = [each.field.removeprefix("model.") for each in near_miss.differences]
    is_other_model = "weights" in names and any(name.startswith("config.") for name in names)
    return 0 < len(names) <= MAX_DIFFERENCES and "engine" not in names and not is_other_model


def _remedy(name: str, values: tuple[str, str]) -> str:
    """Return the advice that would make two engines agree on the field `name`."""
    if name in _WEIGHT_FIELDS and any(value.startswith('"private ') for value in values):
        return _PRIVATE_WEIGHTS_REMEDY
    name = name.removeprefix("model.") if name.endswith(("_version", "_code")) else name
    general = _REMEDIES.get(name.partition(".")[0], f"Give both the same {name}.")
    if name.endswith("_version"):
        general = f"Install the same release of {name.removesuffix('_version')} for both."
    return _REMEDIES.get(name, general)
