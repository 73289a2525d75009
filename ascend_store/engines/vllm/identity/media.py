"""Decides which of a request's images, videos and audio clips the pool can trust.

vLLM puts each media item's identifier into the block hashes. That identifier is either *computed*,
as a hash of the content, or *asserted*, as a `uuid` from the client. The scheduler cannot
distinguish the two by their form. So the front end (the process that hashes the media) lists the
identifiers that it computed, and the pool trusts only those. A front end that lists nothing, such
as one in Rust, costs hits but cannot cause a wrong hit.

A client can also assert the identifier of a different item. vLLM's processor, encoder and prefix
caches then serve that client's item to later requests with the genuine item. So both processes
remember every identifier that was ever asserted, and never trust it again.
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
"""The name of the trace header in which the front end lists the media identifiers that it computed
from content.

Clients cannot forge it, since vLLM accepts only the two W3C trace headers from them.
"""
_FILTER_BITS = 1 << 26
_MAX_COMPUTED_HASHES = 1 << 16


class _BloomFilter:
    """A set of strings in 8 MiB. At a million entries, its false positive rate is 1 in 100,000."""

    def __init__(self) -> None:
        self._bits, self._seed = bytearray(), secrets.randbits(64)

    def add(self, text: str) -> None:
        self._bits = self._bits or bytearray(_FILTER_BITS // 8)
        for byte, bit in self._bit_positions(text):
            self._bits[byte] |= 1 << bit

    def __contains__(self, text: str) -> bool:
        return bool(self._bits) and all(
            self._bits[at] >> bit & 1 for at, bit in self._bit_positions(text)
        )

    def _bit_positions(self, text: str) -> Iterator[tuple[int, int]]:
        """Return the (byte, bit) position of each of the string's four bits."""
        number = xxhash.xxh3_128_intdigest(text.encode(errors="replace"), self._seed)
        return (divmod((number >> shift) % _FILTER_BITS, 8) for shift in (0, 32, 64, 96))


class MediaTrust:
    """Decides, in the scheduler's process, which of a request's media items the pool can trust.

    It remembers every identifier that a client has *asserted*, which means supplied as a `uuid`
    instead of letting vLLM hash the content. Such an identifier is never trusted.
    """

    def __init__(self) -> None:
        self._asserted = _BloomFilter()
        self._has_warned = False

    def record(self, request: "Request") -> bool:
        """Remember the media identifiers in this request that a client supplied, as opposed to
        those hashed from content. Return whether any of them is new.
        """
        if not request.mm_features or not has(Ability.MEDIA):
            return False
        listed = (request.trace_headers or {}).get(_HEADER)
        if listed is None and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "requests use the pool only up to their first media item, since this engine's "
                "front end does not report which items it hashed. vLLM's Python front end does"
            )
        computed, is_new = set((listed or "").split()), False
        for feature in request.mm_features:
            if feature.mm_hash not in computed:
                for name in _cache_keys(feature):
                    is_new |= name not in self._asserted
                    self._asserted.add(name)
        return is_new

    def first_untrusted_token(self, request: "Request") -> int | None:
        """Return the token offset of the request's first media item whose identifier cannot be
        trusted, or None if there is none. Call `record` first.
        """
        offsets = (
            feature.mm_position.offset
            for feature in request.mm_features or ()
            if not has(Ability.MEDIA)
            or any(name in self._asserted for name in _cache_keys(feature))
        )
        return min(offsets, default=None)

    def has_item_asserted_by_a_client(self, request: "Request") -> bool:
        """Return whether the request has a media item whose content hash some client has also
        supplied as a `uuid`.

        vLLM's caches may then serve that client's item in place of this one.
        """
        if not request.mm_features:
            return False
        computed = (request.trace_headers or {}).get(_HEADER, "").split()
        hashed = (feature for feature in request.mm_features if feature.mm_hash in computed)
        return any(name in self._asserted for feature in hashed for name in _cache_keys(feature))


def _cache_keys(feature: Any) -> set[str]:
    """Return the keys under which vLLM's caches store a media item: its hash and its identifier.
    The two differ if the encoder has a LoRA adapter.
    """
    return {feature.identifier, feature.mm_hash or feature.identifier}


class _FrontEndRecorder:
    """Records which media identifiers vLLM computed from the content, and which a client supplied.

    It lives in the front end, which is the process that hashes the media. Its methods take a lock,
    because they run both on the renderer's threads and on the event loop's thread.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._asserted = _BloomFilter()
        self._computed: OrderedDict[int, str] = OrderedDict()
        """The media identifiers that vLLM recently computed from content, by the `id` of the string
        object.

        The key is the `id` because a client can send an equal string, but never the same object.
        """

    def record_hashes(self, inputs: Any, hashes: dict[str, list[str]]) -> None:
        """Record, for each media identifier that `ProcessorInputs.get_mm_hashes` has returned,
        whether vLLM computed it from the content or a client supplied it.
        """
        with self._lock:
            for modality, names in hashes.items():
                uuids = (inputs.mm_uuid_items or {}).get(modality) or ()
                for index, name in enumerate(names):
                    if index < len(uuids) and uuids[index] is not None:
                        self._asserted.add(name)
                    else:
                        self._computed[id(name)] = name
            while len(self._computed) > _MAX_COMPUTED_HASHES:
                self._computed.popitem(last=False)

    def add_header(self, _: object, request: Any) -> None:
        """Add a trace header that lists the request's trusted media identifiers, before the request
        is sent to the engine core.
        """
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
    """Patch this process so that each request that it sends to the engine core lists the media
    hashes that vLLM computed from content. No hash or cache key changes.

    The patches apply to two classes instead of their instances, because vLLM's front end builds no
    connector that could reach the instances.
    """
    if not has(Ability.MEDIA):
        return
    from vllm.multimodal.processing.inputs import ProcessorInputs
    from vllm.v1.engine.input_processor import InputProcessor

    front_end = _FrontEndRecorder()
    patcher = new_patcher()
    patcher.wrap_class(
        ProcessorInputs, "ProcessorInputs.get_mm_hashes", _with_observer(front_end.record_hashes)
    )
    patcher.wrap_class(
        InputProcessor, "InputProcessor.process_inputs", _with_observer(front_end.add_header)
    )


def _with_observer(observe: Call) -> Call:
    """Return a wrapper for `Patcher.wrap_class` that runs the original method, calls
    `observe(instance, result)`, and returns the method's result unchanged.
    """

    def around(method: Call, instance: object, *args: object, **kwargs: object) -> object:
        result = method(instance, *args, **kwargs)
        observe(instance, result)
        return result

    return around
