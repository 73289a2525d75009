"""Decodes a message of a later release, by leaving out what this release does not know.

The decoder skips a struct's new fields by itself, but not a named tuple's, nor a new `Reason`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from ascend_store.core.reasons import Reason

T = TypeVar("T")

_MAX_BYTES = 1 << 20
"""The size of the largest message that is decoded again, without its unknown parts, after it has
failed validation. That second attempt uses no schema, so a larger message could block the node for
seconds.
"""
_REASONS = frozenset(Reason)
_form_of: Callable[[Any], inspect.Type] = cache(inspect.type_info)


def decode(decoder: msgspec.msgpack.Decoder[T], body: bytearray) -> T:
    try:
        return decoder.decode(body)
    except msgspec.ValidationError:
        if len(body) > _MAX_BYTES:
            raise
    known = _known(msgspec.msgpack.decode(body), _form_of(decoder.type))
    return decoder.decode(msgspec.msgpack.encode(known))


def _known(value: Any, form: inspect.Type) -> Any:
    """Return a decoded MessagePack value without the tuple fields that the type `form` does not
    know, and with each unknown reason replaced by `Reason.UNKNOWN`.

    Malformed parts are left as they are, for the decoder to report.
    """
    match form, value:
        case inspect.UnionType(types=choices), _:
            for choice in choices:
                value = _known(value, choice)
        case inspect.StructType(tag=tag, tag_field=str(name)), dict() if value.get(name) != tag:
            pass
        case inspect.StructType(fields=fields) | inspect.DataclassType(fields=fields), dict():
            for field in fields:
                if field.encode_name in value:
                    value[field.encode_name] = _known(value[field.encode_name], field.type)
        case inspect.NamedTupleType(fields=fields), list():
            return [_known(each, field.type) for each, field in zip(value, fields, strict=False)]
        case inspect.TupleType(item_types=forms), list() if len(value) == len(forms):
            return list(map(_known, value, forms))
        case inspect.CollectionType(item_type=item), list():
            return [_known(each, item) for each in value]
        case inspect.EnumType(cls=cls), str() if cls is Reason and value not in _REASONS:
            return Reason.UNKNOWN
    return value
