"""Finds the SGLang requests whose use of the pool is restricted: those whose KV depends on input
that their page keys do not cover, and those whose hints forbid saving their KV.
"""

from typing import Any

from ascend_store.engines.sglang import hooks
from ascend_store.protocol.no_store import forbids_storing


def has_unverified_input(req: Any, received: Any) -> bool:
    """Return whether the request's KV depends on something that its keys do not cover.

    `received` is the message from which SGLang built `req`. It still holds the request's new media.
    SGLang hashes the content of media that it processes itself, and ignores or verifies a client's
    hashes. But media that a client has preprocessed include offsets and rotary positions, which
    SGLang does not verify. No key covers embeddings that replace tokens.
    """
    if not hasattr(received, "mm_inputs") or req.input_embeds is not None:
        return True
    if req.positional_embed_overrides is not None:
        return True
    media = (received.mm_inputs, req.multimodal_inputs)  # the second is a session's earlier media
    if not hooks.MEDIA_DIGESTS.fits:
        return any(inputs is not None for inputs in media)
    items = [item for inputs in media for item in getattr(inputs, "mm_items", None) or ()]
    return any(item.format.name != "NORMAL" for item in items)


def forbids_saving(req: Any) -> bool:
    """Return whether the request's `kv_hints` say that its KV must not be stored."""
    envelope = getattr(req, "kv_hints", None)
    if envelope is None:
        return False
    return forbids_storing(
        [{action.action_type: action.payload or True} for action in envelope.actions]
    )
