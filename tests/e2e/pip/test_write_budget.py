"""Test the disk's write budget through a real node."""

from ascend_store.pool_client import node_control
from tests.support.cli import Cli
from tests.support.clients import Client
from tests.support.disks import MiB, du
from tests.support.fakes.memory_tier import chain
from tests.support.nodes import eventually


def test_a_spent_budget_withholds_pages_across_restarts_but_not_from_a_shutdown(nodes, tmp_path):
    disk, state = tmp_path / "disk", tmp_path / "state"
    keys = chain("a", 100)
    settings = {"disk": disk, "disk_size": "64MiB", "state_dir": state, "tier_timeout": 10}
    nodes.serve("32MiB", disk_write_budget="4MiB", **settings)
    nodes.settled()
    with Client(nodes) as client:
        assert client.save(keys) is None
    nodes.settled()
    assert MiB < du(disk) < 4 * MiB
    assert nodes.count("pages_written.disk") + nodes.count("pages_withheld.disk") == 100
    assert "left of a daily budget of 4 MiB" in " ".join(Cli(nodes.dir).text("status").split())
    eventually((state / "disk-writes.json").exists)  # in case the node is killed

    node_control.stop(nodes.dir)
    nodes.serve("32MiB")
    nodes.settled()
    wear = nodes.status()["disk_wear"]
    assert wear["written_bytes"] > 6 * MiB and wear["budget_left_bytes"] < -2 * MiB
    with Client(nodes) as client:
        eventually(lambda: client.tiers(keys) == "2" * 100)
        assert client.save(chain("b", 10)) is None
    nodes.settled()
    assert (nodes.count("pages_written.disk"), nodes.count("pages_withheld.disk")) == (0, 10)
