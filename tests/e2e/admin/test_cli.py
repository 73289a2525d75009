"""Test the real `ascend-store` command against real nodes."""

import fcntl
import json
import os
import pty
import select
import signal
import socket
import struct
import subprocess
import sys
import termios
from contextlib import ExitStack

import pytest

from tests.support.admin import admin_status, client
from tests.support.cli import Cli
from tests.support.nodes import Nodes, eventually
from tests.support.ranks import Engine, ModelLayer, prompt

MODEL = [ModelLayer()]
ODD = "[red]x\x1b[2J"


@pytest.fixture
def cli(nodes, tmp_path):
    """Provide the command, with a private default folder, since `doctor` also looks there."""
    return Cli(nodes.dir, TMPDIR=str(tmp_path))


def heard(nodes, num_requests):
    with client(nodes) as api:
        eventually(lambda: len(list(api.list_requests())) == num_requests)


def test_a_prompt_is_found_explained_pinned_evicted_and_fetched(nodes, cli, tmp_path):
    nodes.serve(disk=tmp_path / "disk", disk_size="64MiB", node_name="a")
    local = cli.json("status")
    assert local["admin_address"].startswith("unix:")
    nodes.settled()
    tokens = prompt(257, 1)
    (file := tmp_path / "tokens").write_text(json.dumps(tokens))
    with Engine(MODEL, [nodes]) as engine:
        assert [engine.ask(tokens, request_id=name) for name in (ODD, "second")] == [0, 256]
        heard(nodes, 2)
        nodes.settled()

        remote = cli.json("status", "--node", "a")
        assert remote["pages"] == 2 and remote["counts"]["tokens_hit"] == 256
        assert local.keys() - remote.keys() <= {"dir", "uid", "admin_state", "admin_pid"}
        assert "[red]x" in (listed := cli.text("requests")) and "\x1b" not in listed
        assert "256: not_stored" in cli.text("explain", "--request", ODD)
        assert "256 tokens hit (50%), 256 missed" in cli.text("explain", "--since", "10m")
        (found,) = cli.json("locate", "--tokens", "-", stdin=file.read_text())["locations"]
        assert found["stretches"] == [{"start_token": 0, "end_token": 256, "tier": "memory"}]

        pin = cli.json("pin", "--tokens", f"@{file}", "--ttl", "1h")["id"]
        listing = cli.json("pages", "--limit", 1)
        assert [page["pinned"] for page in listing["pages"]] == [True] and listing["more"]
        assert f"pin {pin} was removed" in cli.text("unpin", pin)
        hashes = ",".join(each.hex() for each in engine.hashes(tokens))
        assert cli.json("evict", "--hashes", hashes)["evictions"][0]["pages"] == 2
        assert "memory 256" in cli.text("prefetch", "--request", "second")
        events = cli.text("events", "--after", 0, "--count", 2, "--json").splitlines()
        assert [json.loads(line)["sequence"] for line in events] == [1, 2]

        assert engine.namespace.id in cli.text("namespaces")
        cli.run("invalidate", "--model", "m")
        noted = cli.run("quota", "team", "--max", "8MiB", "--max-pinned", "0").stderr
        assert "no engine uses the tenant 'team' yet; tenants in use: default" in noted
        cli.run("max-age", "2h")
        rules = cli.text("rules")
        assert "quota for tenant team: at most 8 MiB, pins up to 0 B" in rules
        assert (
            "max-age for all namespaces: 2 h" in rules
            and f"invalidation of {engine.namespace.id}" in rules
        )
        assert cli.json("drain")["drained"] and nodes.status()["draining"]
        assert "accepts pages again" in cli.text("drain", "--resume")

        assert "nobody" in cli.error("explain", "--request", "nobody", status=4)
        assert "not --text and --tokens" in cli.error("pin", "--tokens=1", "--text=a", status=2)
    assert cli.json("stop") == {"stopped": True, "pid": nodes.process.pid}
    assert "no node is running" in cli.error("rules", status=1)


def test_a_remote_node_takes_its_token_from_a_file_or_a_variable(nodes, tmp_path):
    for role in ("admin", "read"):
        (tmp_path / role).write_text(f"{role}-0123456789abcdef\n")
    nodes.serve(
        admin="0", admin_token_file=tmp_path / "admin", admin_read_token_file=tmp_path / "read"
    )
    address = admin_status(nodes)["admin_tcp_address"]
    reader = Cli(ASCEND_STORE_ADDRESS=address, ASCEND_STORE_TOKEN="read-0123456789abcdef")
    assert reader.json("status")["pid"] == nodes.process.pid
    reader.error("switch", "off", status=5)
    Cli().error("doctor", "--address", address.rpartition(":")[2], status=5)
    assert "switch for all engines: off" in reader.text(
        "switch", "off", "--token-file", tmp_path / "admin"
    )


def test_status_needs_no_admin_process(node, cli):
    os.kill(pid := admin_status(node)["admin_pid"], signal.SIGSTOP)
    try:
        assert "0 B of 64 MiB used" in cli.text("status")
    finally:
        os.kill(pid, signal.SIGCONT)


def faults(cli):
    found = cli.json("doctor", status=1)["findings"]
    return {f["check"]: f"{f['text']} {f['remedy']}" for f in found if f["level"] == "fault"}


def test_doctor_names_a_hash_seed_private_weights_and_a_switch(nodes, cli, tmp_path):
    nodes.serve(disk=tmp_path / "disk", disk_size="64MiB")
    nodes.settled()
    with ExitStack() as stack, client(nodes) as api:

        def attach(called, **options):
            engine = stack.enter_context(Engine(MODEL, [nodes], engine_name=called, **options))
            engine.ask(129)
            eventually(lambda: engine.namespace.id in [each.id for each in api.list_namespaces()])

        attach("first", fields={"hash_probe": "1"})
        said = cli.text("doctor")
        assert "passed a write and read test" in said and "No fault found" in said

        attach("second", fields={"hash_probe": "2"})
        attach("third", name="other", fields={"weights": "private 1"})
        cli.run("switch", "off", "--engine", "first")
        said = cli.text("doctor", status=1)
        assert "differ in hash_probe" in said and "same PYTHONHASHSEED" in said
        assert "pages of third are private" in said and "off for first, so" in said
        assert "3 faults found" in said


def test_doctor_names_a_wrong_folder_backend_and_fleet(nodes, cli, tmp_path):
    with (
        socket.socket() as closed,
        Nodes(tmp_path / f"ascend-store-{os.getuid()}") as default,
    ):
        closed.bind(("127.0.0.1", 0))
        url = f"redis://127.0.0.1:{closed.getsockname()[1]}"
        assert "no node is running" in faults(cli)["Node"]
        nodes.serve(backend=url, fleet=url)
        default.serve()
        with Engine(MODEL, [default], engine_name="stray") as engine:
            engine.ask(129)
            found = faults(cli)
        assert found.keys() == {"Folder", "Backend", "Fleet"}
        assert "serves stray" in found["Folder"] and "--backend address" in found["Backend"]

        result = cli.run("switch", "save-only", "--json", status=3)
        assert json.loads(result.stdout)["outcome"]["unreached"] and "not reached" in result.stderr


def test_doctor_names_each_server_of_its_pool_whose_connector_vllm_replaces(node, cli, tmp_path):
    ours = ["--kv-transfer-config", '{"kv_connector": "AscendPoolConnector"}']
    size = ["--kv-offloading-size", "4"]
    (tmp_path / "vllm.yaml").write_text("model: from-file\nkv_offloading_size: 4")
    (tmp_path / "link").symlink_to(node.dir)
    servers = [
        (["plain", *ours, *size], node.dir),
        (["--config", "vllm.yaml", *ours], tmp_path / "link"),
        (["sound", *ours], node.dir),
        (["not-ours", *size], node.dir),
        (["other-pool", *ours, *size], tmp_path),
    ]
    with ExitStack() as stack:
        pids = []
        for options, folder in servers:
            # Each process has a server's command line, and runs until its input is closed.
            command = [sys.executable, "-c", "import sys; sys.stdin.read()", "vllm", "serve"]
            env = {"ASCEND_STORE_DIR": str(folder)}
            server = subprocess.Popen(
                [*command, *options], stdin=subprocess.PIPE, cwd=tmp_path, env=env
            )
            pids.append(stack.enter_context(server).pid)
        found = [f for f in cli.json("doctor", status=1)["findings"] if f["level"] == "fault"]
    assert sorted(each["text"].partition(" does not use the pool")[0] for each in found) == [
        f"the server of from-file (pid {pids[1]})",
        f"the server of plain (pid {pids[0]})",
    ]
    assert all("Remove --kv-offloading-size" in each["remedy"] for each in found)
    assert "No fault found" in cli.text("doctor")


def test_top_counts_traffic_and_outlives_a_restart(node, cli):
    admin_status(node)  # top gives an API that is still starting only 10 s
    with cli.start("top", "--json", "--interval", "100ms") as top:

        def until(check, has="nodes"):
            def passes():
                sample = json.loads(top.stdout.readline())
                return sample.get(has) and check(sample) and sample

            return eventually(passes, 60)

        try:
            until(bool)
            with Engine(MODEL, [node]) as engine:
                assert [engine.ask(257), engine.ask(257)] == [0, 256]
                until(lambda sample: sample["tiers"]["memory"]["read_bytes_per_s"])
                recent = until(lambda sample: sample["recent"]["tokens_asked"] == 512)["recent"]
            assert recent["tokens_hit_by_tier"] == {"memory": 256} and recent["hit_rate"] == 0.5
            node.kill()
            until(bool, has="error")
            node.serve()
            assert until(bool)["total"]["tokens_asked"] == 0
            top.terminate()
            top.stdout.read()
            assert top.wait() == 0
        finally:
            top.kill()


def test_top_ends_on_q_and_leaves_the_terminal_as_it_was(node):
    admin_status(node)
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    before, shown = termios.tcgetattr(theirs), bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 1 << 16))
        return text in shown

    terminal = {"TERM": "xterm", "TTY_COMPATIBLE": "1"}
    with Cli(node.dir, **terminal).start("top", stdin=theirs, stdout=theirs) as top:
        try:
            eventually(lambda: shows(b"TOKENS MISSED"), 60)
            os.write(ours, b"q")
            eventually(lambda: shows(b"\x1b[?1049l"), 60)  # back from the alternate screen
            assert top.wait(60) == 0 and termios.tcgetattr(theirs) == before
        finally:
            top.kill()
            os.close(ours)
            os.close(theirs)
