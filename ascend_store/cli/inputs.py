"""Reads prompt options whose value is inline, in a file or on standard input."""

import json
import os
import re
import sys
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from ascend_store.admin.rpcs.prompts import MAX_TOKENS
from ascend_store.cli.options import Json
from ascend_store.core.errors import SettingsError
from ascend_store.protocol.wire import MAX_KEYS

_MAX_BYTES = 64 << 20


def _read(name: str, path: str) -> str:
    """Read the file of the option `name`. Newlines become LF, and trailing ones are dropped."""
    try:
        with Path(path).expanduser().open("rb") if path != "-" else sys.stdin.buffer as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise SettingsError(f"{name}: {path} is larger than the limit of 64 MiB")
        content = data.decode(json.detect_encoding(data))
        return content.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")
    except (OSError, RuntimeError) as error:  # pathlib raises the latter for an unknown ~user
        why = error.strerror if isinstance(error, OSError) else error
        raise SettingsError(f"{name}: cannot read {path}: {why}") from None
    except UnicodeDecodeError as error:
        raise SettingsError(f"{name}: {path} is not UTF-8, at byte {error.start}") from None


def text(name: str, value: str) -> str:
    """Return the text of the option `name`, whose value is inline, `@FILE`, or `-` for stdin."""
    if value == "-" or value.startswith("@"):
        value = _read(name, value.removeprefix("@"))
    elif os.path.isfile(value):  # noqa: PTH113 (pathlib raises for a long text)
        if name == "--text":
            raise SettingsError(f"--text names a file: to use its content, write --text @{value}")
        value = _read(name, value)
    if not value.strip():
        raise SettingsError(f"{name} is empty")
    return value


def tokens(value: str) -> list[int]:
    """Return the token ids that the value of `--tokens` lists."""
    keys = "tokens", "token_ids", "prompt_token_ids", "prompt"
    listed = _list_text("--tokens", value, *keys)
    # A table of floats writes a whole number as 7.0.
    words = [word.removesuffix(".0") for word in _words("--tokens", listed, MAX_TOKENS)]
    _check_separators(listed)
    for number, word in enumerate(words, 1):
        if not re.fullmatch("[0-9]{1,10}", word) or int(word) >> 32:
            raise SettingsError(f"--tokens: entry {number}, {word[:40]!r}, is not a token id")
    return list(map(int, words))


def hashes(value: str) -> list[bytes]:
    """Return the block hashes that the value of `--hashes` lists."""
    words = _words("--hashes", _list_text("--hashes", value, "block_hashes"), MAX_KEYS)
    words = [word.lower().removeprefix("0x") for word in words]
    for number, word in enumerate(words, 1):
        if len(word) % 2 or not re.fullmatch("[0-9a-f]{32,}", word):
            raise SettingsError(
                f"--hashes: entry {number}, {word[:80]!r}, is not 16 or more bytes in hex"
            )
    return list(map(bytes.fromhex, words))


def chat(value: str) -> Json:
    """Return a chat request body, given a whole body, a list of messages or one message."""
    body = _json("--messages", text("--messages", value))
    if not isinstance(body, dict) or "messages" not in body:
        body = {"messages": [body] if isinstance(body, dict) else body}
    messages = body["messages"]
    if not isinstance(messages, list) or not messages:
        raise SettingsError("--messages: expected a list of messages, or a request that has one")
    if len(messages) > MAX_TOKENS:
        raise SettingsError(f"--messages has too many messages: the limit is {MAX_TOKENS:,} tokens")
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


def _check_separators(listed: str) -> None:
    """Raise `SettingsError` if a list of token ids has thousands separators or an empty entry.

    Splitting such a list would silently give other tokens than the user meant.
    """
    grouped = re.search(r'"\d{1,3}(?:[,\s]\d{3})+"', listed)
    if not grouped and re.search("[,;\t]", listed):
        grouped = re.search(r"\b\d{1,3}[^\S\t\n]\d{3}\b", listed)
    if grouped:
        raise SettingsError(f"--tokens has {grouped[0][:40]!r}: remove the thousands separators")
    if gap := re.search(r"(?:^|[,;]) *[,;] *\d+", listed):
        raise SettingsError(f"--tokens has an empty entry, at {gap[0][:40]!r}")


def _list_text(name: str, value: str, *keys: str) -> str:
    """Return the text of the list that is given as the value of the option `name`, without any
    brackets around it. If the value is a JSON object, the list is taken from one of its `keys`.
    """
    content = text(name, value).strip()
    if content.startswith("{"):
        content = _list_in_object(name, content, keys)
    return content.removeprefix("[").removesuffix("]")


def _words(name: str, listed: str, limit: int) -> list[str]:
    """Split an option's value at commas and white space.

    Splitting stops at `limit` entries, so that a list of millions is refused quickly.
    """
    matches = re.finditer(r"[^\s,;]+", listed)
    words = [match[0] for match in islice(matches, limit + 1)]
    if not words:
        raise SettingsError(f"{name} is empty")
    if len(words) > limit:
        raise SettingsError(f"{name} has too many entries: the limit is {limit:,}")
    return [word.strip("\"'") for word in words]


def _list_in_object(name: str, content: str, keys: tuple[str, ...]) -> str:
    """Return the text of the first list that a JSON object has under one of these keys."""
    try:
        fields = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{name} is neither JSON nor a JSON file: {error}") from None
    for key in keys:
        if (listed := bytes(fields.get(key, b""))).startswith(b"["):
            return listed.decode()
    raise SettingsError(f'{name}: the JSON object has no list "{keys[0]}"')


def _json(name: str, content: str) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{name} is neither JSON nor a JSON file: {error}") from None
