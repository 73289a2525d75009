"""Which of a request's media are named by their content, and not by what a client says.

vLLM puts each item's identifier into the block hashes, and takes a client's `uuid` for it if there
is one. The scheduler cannot tell the two kinds apart by their spelling. So the front end, which
hashes the media, lists the identifiers that it computed, and the pool trusts only those. A front
end that lists nothing, such as one in Rust, costs hits and cannot cause a wrong one.

A client can also spell another item's identifier. vLLM's processor, encoder and prefix caches then
serve that client's item to later, honest requests. So both processes remember every identifier
that was ever asserted, and trust it no more.
"""

import functools
import logging
import secrets
import threading
from collections import OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import xxhash

from ascend_store.engines.patching import Call
from ascend_store.engines.vllm.patches import new_patcher
from ascend_store.engines.vllm.versions import Ability, has

if TYPE_CHECKING:
    from vllm.v1.request import Request

logger = logging.getLogger(__name__)

_HEADER = "ascend-store-hashed-media"
"""The list travels among a request's trace headers, of which a client can set only W3C's two."""
_FILTER_BITS = 1 << 26
_MAX_COMPUTED = 1 << 16


class _BloomFilter:
    """A set of strings in 8 MiB. After a million, it wrongly contains one string in 100,000."""

    def __init__(self) -> None:
        self._bits, self._seed = bytearray(), secrets.randbits(64)

    def add(self, text: str) -> None:
        self._bits = self._bits or bytearray(_FILTER_BITS // 8)
        for byte, bit in self._places(text):
            self._bits[byte] |= 1 << bit

    def __contains__(self, text: str) -> bool:
        return bool(self._bits) and all(self._bits[at] >> bit & 1 for at, bit in self._places(text))

    def _places(self, text: str) -> Iterator[tuple[int, int]]:
        number = xxhash.xxh3_128_intdigest(text.encode(errors="replace"), self._seed)
        return (divmod((number >> shift) % _FILTER_BITS, 8) for shift in (0, 32, 64, 96))


class MediaTrust:
    """The scheduler's side."""

    def __init__(self) -> None:
        self._asserted = _BloomFilter()
        self._has_warned = False

    def note(self, request: "Request") -> bool:
        """Remember the identifiers that this request asserts. Return whether any is new."""
        if not request.mm_features or not has(Ability.MEDIA):
            return False
        listed = (request.trace_headers or {}).get(_HEADER)
        if listed is None and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "requests use the pool only up to their first media item, since this engine's "
                "front end does not say which items it hashed. vLLM's Python front end does"
            )
        computed, is_new = set((listed or "").split()), False
        for feature in request.mm_features:
            if feature.mm_hash not in computed:
                for name in _names(feature):
                    is_new |= name not in self._asserted
                    self._asserted.add(name)
        return is_new

    def first_untrusted_token(self, request: "Request") -> int | None:
        """Return where the first untrusted item starts, or None. Call `note` first."""
        offsets = (
            feature.mm_position.offset
            for feature in request.mm_features or ()
            if not has(Ability.MEDIA) or any(name in self._asserted for name in _names(feature))
        )
        return min(offsets, default=None)

    def shares_an_asserted_item(self, request: "Request") -> bool:
        """Return whether some client has asserted an identifier that this request has honestly."""
        if not request.mm_features:
            return False
        computed = (request.trace_headers or {}).get(_HEADER, "").split()
        honest = (feature for feature in request.mm_features if feature.mm_hash in computed)
        return any(name in self._asserted for feature in honest for name in _names(feature))


def _names(feature: Any) -> set[str]:
    """Return the item's keys in vLLM's caches. The two differ under an adapter for the encoder."""
    return {feature.identifier, feature.mm_hash or feature.identifier}


class _FrontEnd:
    """The front end's side. Its methods run on the renderer's threads and on the event loop's."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._asserted = _BloomFilter()
        self._computed: OrderedDict[int, str] = OrderedDict()
        """By the string's `id`, since a client can send an equal string, but not the same one."""

    def note_hashes(self, inputs: Any, hashes: dict[str, list[str]]) -> None:
        with self._lock:
            for modality, names in hashes.items():
                uuids = (inputs.mm_uuid_items or {}).get(modality) or ()
                for index, name in enumerate(names):
                    if index < len(uuids) and uuids[index] is not None:
                        self._asserted.add(name)
                    else:
                        self._computed[id(name)] = name
            while len(self._computed) > _MAX_COMPUTED:
                self._computed.popitem(last=False)

    def list_hashes(self, _: object, request: Any) -> None:
        if not request.mm_features:
            return
        names = [feature.mm_hash or feature.identifier for feature in request.mm_features]
        with self._lock:
            for name in names:
                if id(name) not in self._computed:
                    self._asserted.add(name)
            listed = " ".join(name for name in names if name not in self._asserted)
        request.trace_headers = {**(request.trace_headers or {}), _HEADER: listed}


@functools.cache
def watch_front_end() -> None:
    """Make this process list the media hashes that it computes. No hash or cache key changes.

    A front end builds no connector that could reach its objects, so this changes two classes.
    """
    if not has(Ability.MEDIA):
        return
    from vllm.multimodal.processing.inputs import ProcessorInputs
    from vllm.v1.engine.input_processor import InputProcessor

    front_end = _FrontEnd()
    patcher = new_patcher()
    patcher.wrap_class(
        ProcessorInputs, "ProcessorInputs.get_mm_hashes", _then(front_end.note_hashes)
    )
    patcher.wrap_class(
        InputProcessor, "InputProcessor.process_inputs", _then(front_end.list_hashes)
    )


def _then(observe: Call) -> Call:
    """Return a wrapper that calls the method, and then `observe(instance, result)`."""

    def around(method: Call, instance: object, *args: object, **kwargs: object) -> object:
        result = method(instance, *args, **kwargs)
        observe(instance, result)
        return result

    return around
