"""Test an engine and a node of different releases, each way round, in separate processes."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from ascend_store.core.reasons import Reason
from ascend_store.ipc import socket_dir
from ascend_store.protocol import wire
from tests.support.admin import client
from tests.support.cli import Cli
from tests.support.nodes import eventually
from tests.support.ranks import Engine, ModelLayer

ROOT = Path(__file__).parents[2]
OTHER = [sys.executable, "-m", "tests.release.other"]
MODEL = [ModelLayer()]
OURS, NEXT = wire.PROTOCOL, wire.PROTOCOL + 1
WITHOUT = "serving without the pool"
NEW_MESSAGE = "a later release's: Invalid value 'Teleport'"


def later_node(nodes, kind):
    command = [*OTHER, kind, "ascend_store.cli", "serve", "--dir", nodes.dir, "--memory", "64MiB"]
    nodes.process = subprocess.Popen(command, cwd=ROOT)

    def listens():
        with suppress(OSError):
            socket_dir.connect(nodes.dir).close()
            return True

    eventually(listens, 120)


def later_engine(node, kind):
    command = [*OTHER, kind, "tests.release.engine", node.dir]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split(), result.stderr


def test_a_newer_engine_hits_and_its_new_reasons_are_counted(node):
    printed, log = later_engine(node, "additions")
    assert printed == ["0", "256", "not_stored"] and WITHOUT not in log
    eventually(lambda: node.count("tokens_hit") == 256)
    assert node.count("tokens_missed.unknown") == 256 and not node.count("clients_refused")
    (miss,) = Cli(node.dir).json("explain", "--since", "10m")["misses"]
    assert (miss["reason"], miss["num_tokens"]) == ("unknown", 256)


def test_a_newer_node_gives_hits_and_its_new_reason_costs_one_save(nodes, caplog):
    later_node(nodes, "additions")
    with Engine(MODEL, [nodes]) as engine, client(nodes) as api:
        assert [engine.ask(257), engine.ask(257)] == [0, 256]
        api.drain()
        assert engine.ask(257, text=2) == 0 and engine.save_failure is Reason.UNKNOWN
        assert engine.ask(257) == 256
    assert WITHOUT not in caplog.text
    assert "64 MiB" in Cli(nodes.dir).text("status")


@pytest.mark.parametrize(
    ("kind", "why"),
    [("protocol", f"protocol {NEXT}, and speaks {OURS}: upgrade"), ("message", NEW_MESSAGE)],
    ids=["protocol", "message"],
)
def test_an_engine_that_the_node_cannot_understand_keeps_serving_and_logs_why(node, kind, why):
    printed, log = later_engine(node, kind)
    assert printed == ["0", "0", "node_down"]
    assert WITHOUT in log and why in log
    with Engine(MODEL, [node]) as engine:
        assert [engine.ask(257, text=2), engine.ask(257, text=2)] == [0, 256]


@pytest.mark.parametrize(
    ("kind", "why"),
    [("protocol", f"protocol {OURS}, and speaks {NEXT}: upgrade"), ("message", NEW_MESSAGE)],
    ids=["protocol", "message"],
)
def test_an_engine_that_cannot_understand_the_node_keeps_serving_and_logs_why(
    nodes, caplog, kind, why
):
    later_node(nodes, kind)
    with Engine(MODEL, [nodes]) as engine:
        assert [engine.ask(257), engine.ask(257)] == [0, 0]
        assert engine.misses() == {"node_down": 512}
    assert WITHOUT in caplog.text and why in caplog.text
    assert Cli(nodes.dir).json("stop") == {"stopped": True, "pid": nodes.process.pid}
