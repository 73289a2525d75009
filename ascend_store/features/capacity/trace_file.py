"""Reads traces: files of recorded requests, for `ascend-store simulate` to replay. They are in
Mooncake's format, with one JSON object a line, and may be gzipped.
"""

import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, NamedTuple, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from ascend_store.core.errors import SettingsError
from ascend_store.core.math import cdiv
from ascend_store.protocol.answers import Answer, FinishReason
from ascend_store.protocol.wire import MAX_KEYS

BLOCK_TOKENS = 512
MAX_LINE_CHARS = 8 << 20
MAX_REQUESTS = 5_000_000
MAX_BLOCKS = 500_000_000
_GZIP_MAGIC = b"\x1f\x8b"

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=1e19)]

_FINISH_REASONS = {reason.value: reason for reason in FinishReason} | {
    "function_call": FinishReason.TOOL_CALLS,
    "tool_use": FinishReason.TOOL_CALLS,
    "end_turn": FinishReason.STOP,
    "stop_sequence": FinishReason.STOP,
    "max_tokens": FinishReason.LENGTH,
}
"""The finish reasons by their names in OpenAI's API and in Anthropic's."""


class TraceLine(msgspec.Struct, omit_defaults=True):
    """One line of a trace file, which describes one request. The first four fields are Mooncake's
    trace format, and `ascend-store record` adds the others.
    """

    timestamp: Milliseconds
    input_length: Count
    hash_ids: list[int]
    output_length: object = None
    finish_reason: object = None
    duration_ms: Milliseconds | None = None
    """The time from the request's arrival to the end of its answer."""
    output_ids: list[int] = []
    """The ids of the full blocks that the request generated and the engine saved."""
    local_length: Count = 0
    """How many of the prompt's tokens hit in the engine's own prefix cache."""
    block_tokens: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] | None = None
    block_bytes: Count = 0
    checkpoint_bytes: Count = 0


class TraceBlocks(NamedTuple):
    """The block size of one request in a trace: the tokens in a block, the bytes of a block's KV
    cache, and the bytes of a checkpoint. The last two are 0 if the trace does not give them.
    """

    num_tokens: int
    size_bytes: int
    checkpoint_bytes: int


class TraceEntry(NamedTuple):
    """One request of a trace, validated and with its ids in arrays."""

    timestamp: float
    input_length: int
    local_length: int
    hash_ids: NDArray[np.int64]
    output_ids: NDArray[np.int64]
    blocks: TraceBlocks
    answer: Answer | None = None
    duration_ms: float | None = None
    recording: int = 0
    """Which recording this request is from, counted from 0, if the file is several recordings
    concatenated. Each recording numbers its blocks from 0, so ids are comparable only within one.
    """


_decode = msgspec.json.Decoder(TraceLine, strict=False).decode
_NO_IDS: NDArray[np.int64] = np.empty(0, np.int64)


def read(path: str, block_tokens: int = BLOCK_TOKENS) -> list[TraceEntry]:
    """Return a trace's requests, sorted by timestamp. The path `-` means standard input.

    `block_tokens` applies to lines that have no such field. Raises `SettingsError`, with the line's
    number, if the file cannot be read or is invalid.
    """
    entries: list[TraceEntry] = []
    kinds: dict[TraceBlocks, TraceBlocks] = {}
    num_blocks = num_starts = 0
    for number, text in _lines(path):
        try:
            entry = _parse_entry(text, block_tokens)
            num_blocks += len(entry.hash_ids) + len(entry.output_ids)
            if len(entries) == MAX_REQUESTS or num_blocks > MAX_BLOCKS:
                raise ValueError(
                    f"the limit is {MAX_REQUESTS:,} requests and {MAX_BLOCKS:,} blocks: "
                    "simulate a part of the trace"
                )
        except (ValueError, RecursionError) as error:
            raise SettingsError(f"{path}, line {number}: {error}") from None
        num_starts += _starts_a_recording(entry, entries[-1] if entries else None)
        blocks = kinds.setdefault(entry.blocks, entry.blocks)
        entries.append(entry._replace(blocks=blocks, recording=max(num_starts - 1, 0)))
    if not num_blocks:
        raise SettingsError(f"{path} has no {'blocks' if entries else 'requests'}")
    return sorted(entries, key=lambda entry: entry.timestamp)


def _starts_a_recording(entry: TraceEntry, previous: TraceEntry | None) -> bool:
    """Return whether `entry` is the first request of a recording by `ascend-store record`, in a
    file that may be several recordings concatenated. Such a request has the timestamp 0, block
    sizes in bytes, and the block ids 0, 1, 2 and so on.

    `previous` is the line before it. If that line also has the timestamp 0 and the same sizes, the
    result is False, because both requests arrived in one recording's first millisecond.
    """
    if entry.timestamp or not (entry.blocks.size_bytes or entry.blocks.checkpoint_bytes):
        return False
    if previous and not previous.timestamp and previous.blocks == entry.blocks:
        return False  # a second request in the recording's first millisecond
    return np.array_equal(entry.hash_ids, np.arange(len(entry.hash_ids)))


def _lines(path: str) -> Iterator[tuple[int, str]]:
    """Yield the file's lines that are not blank, each with its line number."""
    number = 0
    try:
        with ExitStack() as stack:
            file = cast(io.BufferedReader, sys.stdin.buffer)
            if path != "-":
                file = stack.enter_context(Path(path).expanduser().open("rb"))
            if file.peek(2).startswith(_GZIP_MAGIC):
                file = io.BufferedReader(stack.enter_context(gzip.GzipFile(fileobj=file)))
            # Replace undecodable bytes. They matter only in a field that is parsed, and fail there.
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "replace")
            while line := text.readline(MAX_LINE_CHARS + 1):
                number += 1
                if len(line) > MAX_LINE_CHARS:
                    raise SettingsError(
                        f"{path}, line {number}: longer than the limit of {MAX_LINE_CHARS:,} "
                        "characters. Each request takes a line of its own"
                    )
                if line := line.lstrip("\ufeff").strip():  # Each joined file may have a BOM.
                    yield number, line
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise SettingsError(
            f"{path}, line {number + 1}: the gzip file is cut short or damaged: {error}"
        ) from None
    except (OSError, RuntimeError) as error:  # pathlib raises RuntimeError for an unknown ~user.
        why = error.strerror if isinstance(error, OSError) else error
        raise SettingsError(f"cannot read {path}: {why}") from None


def _parse_entry(text: str, block_tokens: int) -> TraceEntry:
    """Parse and validate one line, or raise `ValueError`."""
    try:
        line = _decode(text)
    except msgspec.DecodeError as error:
        raise ValueError(_describe_decode_error(text, error)) from None
    size, num_ids = line.block_tokens or block_tokens, len(line.hash_ids)
    if num_ids + len(line.output_ids) > MAX_KEYS:
        raise ValueError(f"{num_ids + len(line.output_ids):,} blocks; the limit is {MAX_KEYS:,}")
    if not line.input_length // size <= num_ids <= cdiv(line.input_length, size):
        message = (
            f"input_length {line.input_length} is {line.input_length / size:.1f} blocks of {size} "
            f"tokens, and hash_ids has {num_ids}"
        )
        if not line.block_tokens:
            message += ". For blocks of another size, give --block-tokens"
        raise ValueError(message)
    if line.local_length > line.input_length:
        raise ValueError("local_length is more than input_length")
    blocks = TraceBlocks(size, line.block_bytes, line.checkpoint_bytes)
    ids = _id_array(line.hash_ids), _id_array(line.output_ids)
    return TraceEntry(
        line.timestamp,
        line.input_length,
        line.local_length,
        *ids,
        blocks=blocks,
        answer=_answer_of(line),
        duration_ms=line.duration_ms,
    )


def _answer_of(line: TraceLine) -> Answer | None:
    """Return the answer that a line describes, or None if the line does not give its length.

    Traces mark an unknown length in many ways, such as null, "" or -1, so none is an error.
    """
    is_recorded = line.block_bytes or line.checkpoint_bytes
    if is_recorded and line.duration_ms is None:
        return None  # The engine reported no answer, and `output_length` counts only whole blocks.
    try:
        num_tokens = msgspec.convert(line.output_length, Count, strict=False)
    except msgspec.ValidationError:
        return None
    return Answer(num_tokens, _FINISH_REASONS.get(str(line.finish_reason).strip().lower(), ""))


def _id_array(ids: list[int]) -> NDArray[np.int64]:
    try:
        return np.array(ids, np.int64) if ids else _NO_IDS
    except OverflowError:  # The ids are raw hashes. Python's hash of an int is deterministic.
        return np.array([i if -1 << 63 <= i < 1 << 63 else hash(i) for i in ids], np.int64)


def _describe_decode_error(text: str, error: Exception) -> str:
    """Return a message for a line that did not decode, naming the likely mistake."""
    if text.startswith("version https://git-lfs"):
        return "this is a Git LFS pointer, and not the trace: run `git lfs pull`"
    if text.startswith("<"):
        return "this is a web page: download the raw file"
    if text.startswith("[") or text == "{":
        return "expected a whole JSON object on each line. For a list, `jq -c '.[]'` writes that"
    if not text.startswith("{"):
        return f"expected a JSON object, not {text[:40]!r}"
    return str(error).replace("`$.", "`")
