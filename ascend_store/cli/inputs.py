"""Reads what users give inline, in a file or on standard input."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from ascend_store.cli.options import Json
from ascend_store.core.errors import SettingsError

_MAX_BYTES = 64 << 20


def _read(name: str, path: str) -> str:
    """`name` is the option's. Line ends become LF, and those at the very end go."""
    try:
        with Path(path).expanduser().open("rb") if path != "-" else sys.stdin.buffer as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise SettingsError(f"{name}: {path} is larger than the limit of 64 MiB")
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data))).rstrip("\n")
    except (OSError, RuntimeError) as error:  # the second is pathlib's, for an unknown ~user
        why = error.strerror if isinstance(error, OSError) else error
        raise SettingsError(f"{name}: cannot read {path}: {why}") from None
    except UnicodeDecodeError as error:
        raise SettingsError(f"{name}: {path} is not UTF-8, at byte {error.start}") from None


def text(name: str, value: str) -> str:
    if value == "-" or value.startswith("@"):
        value = _read(name, value.removeprefix("@"))
    elif os.path.isfile(value):  # noqa: PTH113 (pathlib raises for a long text)
        if name == "--text":
            raise SettingsError(f"--text names a file: for its content write --text @{value}")
        value = _read(name, value)
    if not value.strip():
        raise SettingsError(f"{name} is empty")
    return value


def tokens(value: str) -> list[int]:
    words = _words("--tokens", value, "tokens", "token_ids", "prompt_token_ids", "prompt")
    for number, word in enumerate(words, 1):
        if not re.fullmatch("[0-9]{1,10}", word) or int(word) >> 32:
            raise SettingsError(f"--tokens: entry {number}, {word[:40]!r}, is not a token id")
    return list(map(int, words))


def hashes(value: str) -> list[bytes]:
    words = [w.lower().removeprefix("0x") for w in _words("--hashes", value, "block_hashes")]
    for number, word in enumerate(words, 1):
        if not re.fullmatch("(?:[0-9a-f]{2}){16,}", word):
            raise SettingsError(
                f"--hashes: entry {number}, {word[:80]!r}, is not 16 or more bytes in hex"
            )
    return list(map(bytes.fromhex, words))


def chat(value: str) -> Json:
    """A request's body, from that, from its messages or from one of them."""
    body = _json("--messages", text("--messages", value))
    if not isinstance(body, dict) or "messages" not in body:
        body = {"messages": [body] if isinstance(body, dict) else body}
    messages = body["messages"]
    if not isinstance(messages, list) or not messages:
        raise SettingsError("--messages: expected a list of messages, or a request that has one")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise SettingsError(f'--messages: message {number} has no "role"')
        parts = message["content"] if isinstance(message.get("content"), list) else ()
        if any(isinstance(part, dict) and _is_media(part) for part in parts):
            raise SettingsError(
                f"--messages: message {number} has media, which its tokens do not identify: "
                "use --request"
            )
    for name in ("model", "cache_salt"):
        if not isinstance(body.get(name) or "", str):
            raise SettingsError(f'--messages: "{name}" is not text')
    return dict(body)


def _is_media(part: Json) -> bool:
    return bool(re.search("image|audio|video|file|embeds", " ".join(part)))


def _words(name: str, value: str, *keys: str) -> list[str]:
    """Of a JSON list, which may be under one of `keys`, or between commas or white space."""
    content = text(name, value).strip()
    if content.startswith("{"):
        found = _json(name, content)
        listed = next((found[key] for key in keys if isinstance(found.get(key), list)), None)
        if listed is None:
            raise SettingsError(f'{name}: the object has no list "{keys[0]}"')
        words = list(map(str, listed))
    else:
        inner = content.removeprefix("[").removesuffix("]")
        words = [word.strip("\"'") for word in re.findall(r"[^\s,;]+", inner)]
    if not words:
        raise SettingsError(f"{name} is empty")
    return words


def _json(name: str, content: str) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{name} is neither JSON nor a file of it: {error}") from None
