"""Run a module as a later release: `python -m tests.release.other KIND MODULE ARGUMENT...`.

The kind `additions` has one more field wherever one can be added, and new names for its reasons.
`protocol` has the next version of the protocol. `message` sends an unsolicited message of a new
type.
"""

import dataclasses
import runpy
import sys

import msgspec

from ascend_store.core.reasons import Reason
from ascend_store.ipc import channel
from ascend_store.protocol import wire

NEW = {"a": [1, b"new field"]}


def grown(value):
    if isinstance(value, Reason):
        return f"later_{value}"
    if isinstance(value, msgspec.Struct):
        config = value.__struct_config__
        tag = {config.tag_field: config.tag} if config.tag else {}
        fields = {
            each.encode_name: getattr(value, each.name) for each in msgspec.structs.fields(value)
        }
        return tag | grown(fields) | {"new": NEW}
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return grown(fields) | {"new": NEW}
    if isinstance(value, dict):
        return {_renamed(name): grown(each) for name, each in value.items()}
    if isinstance(value, tuple | list):
        return [*map(grown, value), *[NEW] * hasattr(value, "_fields")]
    return value


def _renamed(name):
    return name.replace("tokens_missed.", "tokens_missed.later_") if isinstance(name, str) else name


def next_protocol(message):
    is_hello = isinstance(message, wire.Hello)
    return msgspec.structs.replace(message, protocol=wire.PROTOCOL) if is_hello else message


def new_message(message):
    return (
        {"type": "Teleport"}
        if isinstance(message, wire.LookupRequest | wire.LookupResult)
        else message
    )


if __name__ == "__main__":
    _, kind, module, *arguments = sys.argv
    wire.PROTOCOL += kind == "protocol"
    change = {"additions": grown, "protocol": next_protocol, "message": new_message}[kind]
    queue = channel.Channel.queue

    def queue_changed(self, message):
        # A node's child processes are always of its own release.
        is_to_peer = isinstance(message, wire.Request | wire.Reply)
        queue(self, change(message) if is_to_peer else message)

    channel.Channel.queue, sys.argv[1:] = queue_changed, arguments
    runpy.run_module(module, run_name="__main__")
