"""Pin the wire format, since engines, nodes and fleets of different releases exchange messages.

The sample lists the encoded tag and fields of each message. Add new messages and new optional
fields to it. Nothing in it may change while `wire.PROTOCOL` stays the same.
"""

import json

from msgspec import inspect

from ascend_store.engines.sglang.disagg import room_messages
from ascend_store.features.fleet import fleet
from ascend_store.protocol import wire
from tests.support.paths import SAMPLES

SAMPLE = SAMPLES / "protocol-3.json"


def encoded_form(form):
    """Describe how a type is encoded, leaving out its Python names."""
    match form:
        case inspect.UnionType(types=choices):
            return {"any of": sorted(map(encoded_form, choices), key=json.dumps)}
        case inspect.StructType(array_like=True) | inspect.NamedTupleType():
            return [encoded_form(field.type) for field in form.fields]
        case inspect.StructType() | inspect.DataclassType():
            return {field.encode_name: encoded_form(field.type) for field in form.fields}
        case inspect.TupleType(item_types=items):
            return [encoded_form(item) for item in items]
        case inspect.CollectionType(item_type=item):
            return {"list of": encoded_form(item)}
        case inspect.DictType(key_type=key, value_type=value):
            return {"map of": [encoded_form(key), encoded_form(value)]}
        case inspect.EnumType(cls=cls):
            return type(next(iter(cls)).value).__name__
    return type(form).__name__.removesuffix("Type").lower()


def messages_by_tag(*unions):
    forms = [form for union in unions for form in inspect.type_info(union).types]
    return {form.tag: encoded_form(form) for form in forms}


def protocols():
    return {
        "engine and node": messages_by_tag(wire.Request, wire.Reply),
        "fleet": messages_by_tag(fleet._Request | fleet._Reply | fleet._Notice),
        "SGLang's rooms": messages_by_tag(room_messages.Request, room_messages.Reply),
    }


def test_messages_are_encoded_as_earlier_releases_expect():
    assert protocols() == json.loads(SAMPLE.read_text())
