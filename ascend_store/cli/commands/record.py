"""Implements `ascend-store record`: polls a node for its requests, and writes them as a trace."""

import gzip
import json
import signal
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import typer

from ascend_store.cli.options import Exit, TargetOptions
from ascend_store.cli.remote import Remote
from ascend_store.cli.render.output import print_line, warn
from ascend_store.client import AdminError
from ascend_store.core.errors import SettingsError, StoreError
from ascend_store.features.capacity.recording import MAX_DISTINCT_BLOCKS, Recording
from ascend_store.v1 import admin_pb2 as pb

_RETRY_FOR_S = 30.0
_PAUSE_S = 0.1
"""The pause between calls, so that each call to a busy node returns a large batch."""


def run(
    target: TargetOptions, name: str, *, node: str, duration_s: float, count: int, force: bool
) -> None:
    """Record to the file `name` until `duration_s`, `count` requests or a signal ends it."""
    remote, path, signals = Remote(target, timeout_s=10), Path(name), list[int]()
    if name == "-":
        raise SettingsError("give a file name, not -: standard output is used for the summary")
    batch = remote.trace(node, "", 0)
    recording, lost, error = Recording(), 0, ""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # nohup
            signal.signal(number, lambda got, _: signals.append(got))
    deadline = time.monotonic() + duration_s
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "wb" if force else "xb") as file:

            def write(everything: bool) -> None:
                for line in recording.take(everything):
                    file.write(msgspec.json.encode(line) + b"\n")

            warn(f"recording to {path}. Press Ctrl-C to stop")
            try:
                for batch in _batches(remote, node, batch, deadline, signals):  # noqa: B020
                    lost += batch.lost_steps
                    for step in batch.steps:
                        is_done = 0 < count <= recording.num_requests
                        if not (is_done and step.HasField("arrive_time")):
                            recording.add(step)
                    write(everything=False)
                    if recording.is_full:
                        error = f"the limit is {MAX_DISTINCT_BLOCKS:,} distinct blocks"
                    if error or 0 < count <= recording.num_requests:
                        break
            except AdminError as failure:
                error = str(failure)
            write(everything=True)
    except FileExistsError:
        raise SettingsError(f"{path} exists: give another name, or --force") from None
    except OSError as failure:
        raise StoreError(f"cannot write {path}: {failure.strerror}") from None

    summary = {"file": name, "requests": recording.num_requests, "lost_steps": lost, "error": error}
    if target.as_json:
        print(json.dumps(summary))
    else:
        print_line(f"wrote {recording.num_requests:,} requests to {path}")
    if lost:
        warn(f"the recording fell behind, and up to {lost:,} requests are missing")
    if error:
        warn(f"the recording ended early: {error}")
    if lost or error:
        raise typer.Exit(Exit.FAILED)


def _batches(
    remote: Remote, node: str, batch: pb.TraceRequestsResponse, deadline: float, signals: list[int]
) -> Iterator[pb.TraceRequestsResponse]:
    """Poll a node for its trace of requests, and yield each response, which is a batch of the
    trace's entries. Polling continues from the response `batch`.

    Recording ends at the monotonic time `deadline`, or once a signal has been added to `signals`.
    Polling then goes on until it has caught up with the entry that was the node's latest at that
    moment, so that no earlier entry is lost.
    """
    last_reply_at, final_sequence = time.monotonic(), None
    while final_sequence is None or batch.sequence < final_sequence:
        try:
            if final_sequence is None and (signals or time.monotonic() > deadline):
                final_sequence = remote.trace(node, "", 0).sequence
                continue
            batch = remote.trace(node, batch.stream_id, batch.sequence)
        except AdminError as error:
            is_transient = error.code in ("UNAVAILABLE", "DEADLINE_EXCEEDED")
            if signals or not is_transient or time.monotonic() > last_reply_at + _RETRY_FOR_S:
                raise
            time.sleep(_PAUSE_S)
            continue
        last_reply_at = time.monotonic()
        yield batch
        if not batch.has_more:
            time.sleep(_PAUSE_S)
