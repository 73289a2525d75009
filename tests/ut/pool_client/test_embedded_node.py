import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from ascend_store import SettingsError
from ascend_store.pool_client import node_control
from ascend_store.pool_client.transfer_client import NodeTransferClient
from ascend_store.settings import default_dir, load_settings
from ascend_store.utils import host_memory
from ascend_store.utils.host_memory import free_memory
from tests.support.nodes import COMMAND, Nodes, eventually
from tests.support.single_page import failure, get, put


def attach(nodes, **settings):
    client = NodeTransferClient(
        nodes.settings(**{"memory": "8MiB", "transfer_timeout": 10} | settings)
    )
    client.start()
    return closing(client)


def is_running(nodes):
    try:
        return bool(nodes.status())
    except node_control.NoNodeError:
        return False


def cli(*arguments, **env):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env, timeout=60)


def test_engines_that_start_at_once_share_one_detached_node(nodes, caplog):
    caplog.set_level("INFO")
    with ThreadPoolExecutor(4) as threads:
        clients = [c.thing for c in threads.map(lambda _: attach(nodes), range(4))]
    put(clients[0])
    for client in clients:
        assert get(client) == b"hello"
        client.close()
    status = nodes.status()
    assert status["embedded"]
    assert "embedded node in" in caplog.text and "which has 8 MiB" in caplog.text
    parent, _, session = (
        Path(f"/proc/{status['pid']}/stat").read_text().rpartition(")")[2].split()[1:4]
    )
    assert int(parent) != os.getpid() and int(session) != os.getsid(0)


def test_an_embedded_node_takes_a_quarter_of_the_free_memory_by_default(nodes):
    with attach(nodes, memory=None):
        assert nodes.status()["capacity_bytes"] == pytest.approx(free_memory() / 4, rel=0.2)


def test_an_embedded_node_stays_for_an_idle_engine_and_exits_after_the_last_engine(nodes):
    with attach(nodes, idle_exit="1s"):
        eventually(lambda: nodes.status()["uptime_s"] > 2)
    eventually(lambda: not (nodes.dir / "node.sock").exists())


def test_a_save_restarts_a_stopped_embedded_node(nodes):
    with attach(nodes) as client:
        first = node_control.stop(nodes.dir)
        eventually(lambda: failure(put, client) is None)
        assert nodes.status()["pid"] != first


def test_a_served_node_takes_over_and_none_is_embedded_there_again(nodes):
    with attach(nodes) as client:
        nodes.serve()
        put(client)
        assert not nodes.status()["embedded"]
        nodes.kill()
        assert failure(put, client)
    with attach(nodes):
        assert not is_running(nodes)


def test_autostart_can_be_turned_off(nodes):
    with attach(nodes, autostart="false"):
        assert not is_running(nodes)


def test_more_memory_than_the_host_has_is_refused_by_the_engine(nodes):
    with pytest.raises(SettingsError, match="setting memory is 60 TiB, but only"):
        attach(nodes, memory="60TiB")


def test_a_default_folder_that_others_can_enter_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    default_dir().mkdir()
    default_dir().chmod(0o777)
    with pytest.raises(SettingsError, match="not private"):
        NodeTransferClient(load_settings({})).start()


def test_a_folder_may_have_any_name(tmp_path):
    with Nodes(tmp_path / ("a long [red]naïve name; " * 8)) as nodes, attach(nodes) as client:
        put(client)
        assert "[red]naïve" in cli("status", "--dir", nodes.dir, COLUMNS="400").stdout


@pytest.mark.parametrize(
    ("cgroup", "files", "free"),
    [
        ("0::/", {}, 8000 << 10),
        (
            "0::/pod/a",
            {
                "pod/a/memory.max": "max",
                "pod/memory.max": 900,
                "pod/memory.current": 500,
                "pod/memory.stat": "inactive_file 100",
            },
            500,
        ),
        (
            "4:memory:/elsewhere\n3:cpu:/",
            {
                "memory/memory.limit_in_bytes": 900,
                "memory/memory.usage_in_bytes": 200,
                "memory/memory.stat": "rss 1",
            },
            700,
        ),
    ],
)
def test_free_memory_respects_the_containers_limit(tmp_path, cgroup, files, free):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (
        files | {"proc/self/cgroup": cgroup, "proc/meminfo": "MemAvailable: 8000 kB"}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert free_memory(tmp_path) == free


def test_a_node_starts_while_shared_memory_takes_the_room_that_it_needs(tmp_path, monkeypatch):
    for name, text in {
        "proc/self/cgroup": "0::/",
        "proc/meminfo": "MemAvailable: 8192 kB\nShmem: 8192 kB",
        "sys/fs/cgroup/memory.max": 12 << 20,
        "sys/fs/cgroup/memory.current": 9 << 20,
        "sys/fs/cgroup/memory.stat": f"shmem {8 << 20}",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host_memory, "free_memory", partial(free_memory, tmp_path))
    assert host_memory.capacity(11 << 20) == 11 << 20
    with pytest.raises(SettingsError, match="is 12 MiB, but only 3 MiB is free here"):
        host_memory.capacity(12 << 20)


def test_a_node_can_be_served_queried_and_stopped_from_the_command_line(node):
    env = {"ASCEND_STORE_DIR": str(node.dir)}
    status = json.loads(cli("status", "--json", **env).stdout)
    assert [status[name] for name in ("pages", "capacity_bytes", "used_bytes", "leased_bytes")] == [
        0,
        64 << 20,
        0,
        0,
    ]
    assert "0 B of 64 MiB used" in cli("status", **env).stdout
    second = cli("serve", **env)
    assert (second.returncode, second.stderr) == (
        1,
        f"ascend-store: node {node.process.pid} is already running in {node.dir}\n",
    )

    with node.stalled():
        assert cli("stop", **env).stdout == f"stopped node {node.process.pid}\n"
    assert node.process.wait() == 0
    gone = cli("status", **env)
    assert (gone.returncode, gone.stderr) == (
        1,
        f"ascend-store: no node is running in {node.dir}\n",
    )
    assert cli("stop", **env).returncode == 0


def test_a_bad_flag_gives_a_one_line_error(nodes):
    result = cli("serve", "--dir", nodes.dir, "--memory", "64 gigs")
    assert result.returncode == 2
    assert result.stderr.startswith("ascend-store: setting 'memory' is '64 gigs': expected a size")
    assert result.stderr.count("\n") == 1


def test_the_node_and_the_command_line_need_no_torch():
    code = "import sys, ascend_store.cli.main, ascend_store.service.node_process\n"
    code += "print('torch' in sys.modules)"
    assert subprocess.check_output([COMMAND[0], "-c", code], text=True) == "False\n"
