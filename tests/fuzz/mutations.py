"""Generate input that is nearly valid. Random bytes seldom get past a parser's first check."""

import json
import tempfile
from contextlib import contextmanager, suppress
from math import inf, nan

import msgspec
from hypothesis import settings
from hypothesis import strategies as st

from ascend_store.core.errors import SettingsError

_INTEGERS = [0, 1, -1, 2, 3, 63, 64, 255, 256, 4096, 4097, 1 << 20, 1 << 31, 1 << 32, 1 << 40]
_INTEGERS += [1 << 47, 1 << 62, (1 << 63) - 1, 1 << 63, (1 << 64) - 1, -1 << 63]
_FLOATS = [0.0, -1.0, 1e-320, 0.001, 1e8, 1e19, 1e308, inf, -inf, nan]
_TEXTS = ["", " ", "\0", "\n", "/", "../x", "~nobody-at-all", "%", "%00", "{}", "[", "é", "²", "٣"]
_TEXTS += ["0", "-1", "1e99", "nan", "9" * 5000, "x" * 1025, "x" * 70_000, "1" * 30_000 + "!"]
_OTHERS = [None, True, 0, 1.5, "x", [], {}, [[]], {"x": None}]
_SPLINTERS = [b"\0", b"\xff", b"\n", b"\r", b'"', b"\\", b"=", b":", b"%", b"&", b"@", b"?", b"#"]
_SPLINTERS += [b"\xef\xbb\xbf", b"\xff\xfe", b"\\ud800", b"9" * 5000, b"[" * 5000, b"\x91" * 5000]


def examples(count):
    """Return settings that try `count` examples by default, and proportionally more under FUZZ."""
    return settings(max_examples=count * settings().max_examples // 100)


@st.composite
def mutated(draw, sound, most=2):
    """Generate a tree of plain values with a few parts changed, also inside nested MessagePack."""
    tree = sound
    for _ in range(draw(st.integers(1, most))):
        tree = _change(draw, tree, draw(st.sampled_from(list(_paths(tree)))))
    return tree


@st.composite
def damaged(draw, sound):
    """Generate bytes with a few cuts, flipped bits, repeats and inserted fragments."""
    data = bytearray(sound)
    for _ in range(draw(st.integers(1, 3))):
        at, length = draw(st.integers(0, len(data))), draw(st.integers(0, 20))
        match draw(st.sampled_from(["flip", "splinter", "drop", "repeat", "end"])):
            case "flip":
                data[at : at + 1] = bytes(byte ^ 1 << length % 8 for byte in data[at : at + 1])
            case "splinter":
                data[at:at] = draw(st.sampled_from(_SPLINTERS))
            case "drop":
                del data[at : at + length]
            case "repeat":
                data[at:at] = data[at : at + length]
            case "end":
                del data[at:]
    return bytes(data)


def as_json(*sound):
    """Generate one of these trees as a JSON file, changed before or after it is encoded."""
    trees = st.sampled_from(sound)
    return trees.flatmap(mutated).map(_json) | trees.map(_json).flatmap(damaged)


@contextmanager
def written(content):
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        yield file.name


@contextmanager
def tidily():
    """Allow the block to raise only a refusal with a one-line message."""
    try:
        yield
    except SettingsError as error:
        assert "\n" not in str(error)


def _json(tree):
    return json.dumps(tree).encode()


def plain(message):
    """Return the message as the plain values that are sent on the wire."""
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message))


def _nested(value):
    if isinstance(value, bytes):
        with suppress(ValueError, RecursionError):
            if isinstance(inner := msgspec.msgpack.decode(value), list) and len(value) > 16:
                return inner
    return None


def _paths(tree):
    inner = _nested(tree) or tree
    if isinstance(inner, dict | list):
        for key in inner if isinstance(inner, dict) else range(min(len(inner), 20)):
            yield from ((key, *path) for path in _paths(inner[key]))
    yield ()


def _change(draw, tree, path):
    if not path:
        return draw(st.sampled_from(_in_place_of(tree) * 3 + _OTHERS))
    if isinstance(tree, bytes):
        return msgspec.msgpack.encode(_change(draw, _nested(tree), path))
    copy = tree.copy()
    copy[path[0]] = _change(draw, tree[path[0]], path[1:])
    return copy


def _in_place_of(value):
    """Return replacements for a value, mostly of the same type so that a decoder accepts them."""
    match value:
        case None:
            return _INTEGERS + _TEXTS
        case bool():
            return [not value] * 3
        case int():
            return [*_INTEGERS, *(n for n in (value - 1, value + 1) if abs(n) < 1 << 63)]
        case float():
            return _FLOATS
        case str():
            return [*_TEXTS, value.upper(), value * 2]
        case bytes():
            size = len(value)
            cuts = [b"", value[:-1], value[:16], value[16:], value[::-1], value * 2, value + b"\0"]
            return [*cuts, bytes(size), b"\xff" * size, b"\2" * size, b"\1" * 16]
        case list():
            return [[], value[:1], value[1:], value[::-1], value * 2, value[:1] * 300, [value]]
    less = [{k: v for k, v in value.items() if k != key} for key in value]
    return [*less, value | {"unknown": 1}, {}]
