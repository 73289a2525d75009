"""Implements `ascend-store top`: samples the nodes' status in a loop, and shows each sample."""

import json
import os
import select
import signal
import sys
import termios
import time
import tty
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timezone
from itertools import islice

from rich.console import Console
from rich.live import Live

from ascend_store.cli.options import Json, TargetOptions
from ascend_store.cli.remote import Remote
from ascend_store.cli.render.rates import Rates
from ascend_store.cli.render.top_screen import draw
from ascend_store.core.errors import StoreError

_TIMEOUT_S = 10


def run(target: TargetOptions, node: str, interval_s: float, count: int) -> None:
    """Show samples until the user exits, or until `count` have been shown if that is not 0."""
    console = Console()
    is_live = console.is_terminal and not target.as_json
    history: deque[float | None] = deque(maxlen=100)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # to restore the terminal on exit
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        wait = (
            stack.enter_context(_watch_keyboard()) if is_live and sys.stdin.isatty() else time.sleep
        )
        samples = _samples(target, node, lambda: wait(interval_s))
        first = next(samples)  # The first sample has no rates yet.
        live = Live(console=console, screen=True, auto_refresh=False)
        if is_live:
            stack.enter_context(live).update(draw(first, history, *console.size), refresh=True)
        for sample in islice(samples, count or None):
            history.append(sample.get("now", {}).get("hit_rate"))
            if target.as_json:
                print(json.dumps(sample), flush=True)
            elif is_live:
                live.update(draw(sample, history, *console.size), refresh=True)
            else:
                print(draw(sample, history, 80, sys.maxsize).plain, end="\n\n", flush=True)


def _samples(target: TargetOptions, node: str, wait: Callable[[], None]) -> Iterator[Json]:
    """Poll the nodes' status forever, and yield a sample for `top` from each response.

    If the first poll fails, this raises. A later failure yields a sample with the field `error`
    instead, so that `top` keeps running while a node is down.
    """
    rates = Rates()
    remote: Remote | None = None
    is_first = True
    while True:
        try:
            remote = remote or Remote(target, _TIMEOUT_S)
            sample = rates.sample(remote.collect("GetStatus", "nodes", node=node), time.monotonic())
        except StoreError as error:
            if is_first:
                raise
            if remote:
                remote.close()  # gRPC's own reconnecting backs off for up to two minutes
            remote = None
            sample = {"time": datetime.now(timezone.utc).isoformat(timespec="milliseconds")}
            sample["error"] = str(error)
        yield sample
        is_first = False
        wait()


@contextmanager
def _watch_keyboard() -> Iterator[Callable[[float], None]]:
    """Yield a sleep function that raises KeyboardInterrupt when the user presses q."""

    def wait(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while select.select([sys.stdin], [], [], max(0, deadline - time.monotonic()))[0]:
            keys = os.read(sys.stdin.fileno(), 1024)
            if not keys or b"q" in keys.lower():
                raise KeyboardInterrupt

    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        yield wait
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)
