"""Write the samples in tests/samples/d5c8a24 by running that release. They never change.

    mkdir /tmp/old && git archive d5c8a24 | tar -x -C /tmp/old
    PYTHONPATH=/tmp/old:/tmp/old/backends python tests/samples/write_d5c8a24.py FOLDER

It uses only what that release documents, and needs `valkey-server`.
"""

import base64
import gzip
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import redis
import torch

from ascend_store import Group, Kind, Store
from ascend_store.client import AdminError, Client, Prompt, pb

COMMAND = [sys.executable, "-m", "ascend_store.cli"]
NUM_TOKENS, NUM_HIT = 300, 288
"""Two whole pages and a short one."""
FULL, WINDOW = Group(Kind.FULL, 16), Group(Kind.WINDOW, 16, 64)
MODELS = {"plain": [FULL], "hybrid": [FULL, WINDOW], "invalidated": [FULL]}
SERVED = [("plain", 1), ("hybrid", 2), ("invalidated", 4)]
"""A model and a prompt's seed, for each prompt that must hit."""
RULED_OUT = ("invalidated", 3)
SIMULATE = ["--memory", "1MiB", "--json"]


def tokens(seed):
    return [1000 * seed + place for place in range(NUM_TOKENS)]


def caches(model, seed):
    """Return a tensor for each group, whose values follow from the seed."""
    values = torch.arange(19 * 16 * 4, dtype=torch.int16).view(19, 16, 4)
    return [[values * seed + group] for group in range(len(MODELS[model]))]


def open_store(model, folder):
    patient = {"lookup_timeout": 20, "transfer_timeout": 20, "autostart": False}
    return Store({"name": model}, MODELS[model], dir=folder, engine_name="sample", **patient)


def load(store, model, seed):
    """Return the length of the hit, and the tensors that were filled."""
    filled = caches(model, 0)
    return store.load(tokens(seed), filled), filled


def wait_for(check):
    deadline = time.monotonic() + 60
    while True:
        try:
            if result := check():
                return result
        except (AdminError, redis.ConnectionError):
            pass
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def empty_redis():
    """Yield the URL and a client of a new server on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--bind", "127.0.0.1", "--port", port, "--save", ""]
    with (
        running("valkey-server", *options, stdout=subprocess.DEVNULL),
        redis.Redis("127.0.0.1", port) as client,
    ):
        wait_for(client.ping)
        yield f"redis://127.0.0.1:{port}", client


def store_pages(admin, pool, recording):
    def is_idle():
        (node,) = admin.status().nodes
        return all(t.state == "up" and not t.backlog_bytes for t in (node.disk, node.backend))

    with ExitStack() as stack:
        record = [*COMMAND, "record", recording, "--dir", pool, "--count", 8]
        recorder = stack.enter_context(running(*record, stderr=subprocess.PIPE))
        recorder.stderr.readline()
        wait_for(is_idle)
        stores = {model: stack.enter_context(open_store(model, pool)) for model in MODELS}
        for model, seed in [RULED_OUT, *SERVED]:
            assert load(stores[model], model, seed)[0] == 0
            assert stores[model].save(tokens(seed), caches(model, seed))
            assert load(stores[model], model, seed)[0] == NUM_HIT
            time.sleep(1)
            wait_for(is_idle)
            if (model, seed) == RULED_OUT:
                admin.invalidate(model=model)
        assert recorder.wait(60) == 0


def make_rules(admin):
    (hybrid,) = admin.list_namespaces("hybrid")
    admin.pin(Prompt(model="plain", token_ids=tokens(1)), ttl_s=365 * 86400)
    admin.pin(lifted := Prompt(model="hybrid", token_ids=tokens(2)), ttl_s=365 * 86400)
    admin.unpin(lifted)
    admin.set_quota("team", max_bytes=8 << 20, reserved_bytes=2 << 20, max_pinned_bytes=1 << 20)
    admin.set_max_age(3600, hybrid.id)
    admin.set_max_age(86400)
    admin.set_mode(pb.MODE_SAVE_ONLY, "plain")
    admin.set_mode(pb.MODE_OFF)


def main(out):
    out.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as name, empty_redis() as (url, client):
        os.chdir(name)  # `python -m` would find the package of the working directory first
        pool, disk, admin_dir = (Path(name, each) for each in ("pool", "disk", "admin"))
        serve = [*COMMAND, "serve", "--dir", pool, "--memory", "16MiB", "--node-name", "sample"]
        serve += ["--admin-dir", admin_dir, "--backend", url]
        with running(*serve, "--disk", disk, "--disk-size", "16MiB"):
            store_pages(wait_for(lambda: Client(dir=pool)), pool, out / "recording.jsonl")
        shutil.copytree(disk, out / "disk")
        assert all(client.ttl(key) == -1 for key in client.scan_iter())
        values = {k.decode(): base64.b64encode(client.get(k)).decode() for k in client.scan_iter()}
        (out / "redis.json.gz").write_bytes(gzip.compress(json.dumps(values).encode(), mtime=0))

        # These come later, since some would keep the pages from being served.
        with running(*serve):
            make_rules(admin := wait_for(lambda: Client(dir=pool)))
            listed = pb.ListRulesResponse(rules=admin.list_rules())
        shutil.copy(admin_dir / "rules.v1", out)
        (out / "rules.txt").write_text(str(listed))
        simulate = [*COMMAND, "simulate", out / "recording.jsonl", *SIMULATE]
        (out / "simulated.json").write_bytes(subprocess.check_output(simulate))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
