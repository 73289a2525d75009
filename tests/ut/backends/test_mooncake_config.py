"""Test the parsing of Mooncake's URL, config file and variables, without its library."""

import json
import os
import socket
import sys
from dataclasses import fields

import pytest

from ascend_store.core.errors import SettingsError, StoreError
from ascend_store_mooncake import MooncakeDriver, library
from ascend_store_mooncake.config import MooncakeConfig
from tests.support.paths import ROOT

GiB = 1 << 30
URL = "mooncake://master:50051"
VLLM_ASCEND = {
    "metadata_server": "P2PHANDSHAKE",
    "master_server_address": "10.0.0.1:50088",
    "protocol": "rdma",
    "device_name": "",
    "global_segment_size": "1.5GB",
    "local_buffer_size": 1073741824,
    "preferred_segment": True,
    "prefer_alloc_in_same_node": True,
    "enable_ssd_offload": True,
    "ssd_offload_path": "/nvme/offload",
    "tenant_id": None,
    "enable_ssd_prefetch": True,
    "ssd_prefetch_cooldown_sec": 5,
    "ssd_prefetch_dedup_ttl_sec": 30,
}
LEAST = {"master_server_address": "master:50051", "protocol": "tcp"}


@pytest.fixture
def from_file(tmp_path):
    def from_file(content: dict | bytes, **env: str) -> MooncakeDriver:
        path = tmp_path / "mooncake.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return MooncakeDriver("mooncake", {"MOONCAKE_CONFIG_PATH": str(path), **env})

    return from_file


@pytest.fixture
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})


def noted(driver: MooncakeDriver) -> set[str]:
    return {note.split()[0] for note in driver.notes}


def test_a_plain_url_is_tcp_and_contributes_no_memory():
    driver = MooncakeDriver(URL, {})
    assert driver.config == MooncakeConfig(master_server_address="master:50051", protocol="tcp")
    assert (driver.label, driver.memory_bytes, driver.notes) == (URL, 0, ())


def test_a_url_takes_the_keys_of_the_file(from_file):
    keys = {"protocol": "RDMA", "device_name": "mlx5_0,mlx5_1", "global_segment_size": "2gb"}
    keys |= {"replica_num": 2, "local_hostname": "10.0.0.7", "preferred_segment": "owner:50052"}
    query = "&".join(f"{key}={value}" for key, value in keys.items())
    config = MooncakeDriver(f"{URL}?{query}", {}).config
    assert config == from_file(LEAST | keys).config
    assert (config.protocol, config.devices, config.replica_num) == ("rdma", "mlx5_0,mlx5_1", 2)


def test_etcd_is_spelled_as_the_library_wants_it(from_file):
    config = MooncakeDriver("mooncake+etcd://a:2379,[fd00::2]:2380", {}).config
    assert config.master_server_address == "etcd://a:2379;[fd00::2]:2380"
    assert config.endpoints == [("a", 2379), ("fd00::2", 2380)]
    driver = from_file(LEAST, MOONCAKE_MASTER=config.master_server_address)
    assert driver.label == "mooncake+etcd://a:2379;[fd00::2]:2380"


def test_each_key_of_vllm_ascend_is_honoured_or_noted(from_file):
    driver = from_file(VLLM_ASCEND, ASCEND_GLOBAL_RESOURCE_CONFIG="{}")
    assert vars(driver.config) == vars(
        MooncakeConfig(
            master_server_address="10.0.0.1:50088",
            protocol="rdma",
            global_segment_size=3 * GiB // 2,
            enable_ssd_offload=True,
            ssd_offload_path="/nvme/offload",
            notes=driver.notes,
        )
    )
    assert noted(driver) == {
        "local_buffer_size",
        "preferred_segment",
        "prefer_alloc_in_same_node",
        "enable_ssd_prefetch",
        "ssd_prefetch_cooldown_sec",
        "ssd_prefetch_dedup_ttl_sec",
        "ASCEND_GLOBAL_RESOURCE_CONFIG",
    }


def test_the_config_file_of_vllms_own_connector_is_accepted(from_file):
    keys = {"protocol": "rdma", "mode": "standalone-store", "enable_offload": True}
    driver = from_file(LEAST | keys | {"device_name_per_gpu": ["mlx5_0", "mlx5_0", "mlx5_1"]})
    assert (driver.memory_bytes, driver.config.devices) == (0, "mlx5_0,mlx5_1")
    assert noted(driver) == {"enable_offload"}


def test_a_key_that_another_makes_needless_is_noted():
    query = "device_name=mlx5_0&ssd_offload_path=/ssd&client_http_port=9400"
    driver = MooncakeDriver(f"{URL}?{query}", {})
    assert noted(driver) == {"device_name", "ssd_offload_path", "client_http_port"}


@pytest.mark.parametrize(
    ("size", "size_bytes"),
    [
        (None, GiB),
        (0, 0),
        (GiB, GiB),
        (2e9, 2 * 10**9),
        ("1073741824B", GiB),
        (" 512 mb ", GiB // 2),
        ("2048KB", 2 << 20),
        ("0.5GiB", GiB // 2),
    ],
)
def test_sizes_are_in_powers_of_1024(from_file, size, size_bytes):
    assert from_file(LEAST | {"global_segment_size": size}).memory_bytes == size_bytes


def test_a_url_overrides_the_variables_which_override_the_file(from_file):
    env = {"MOONCAKE_MASTER": "other:1", "MOONCAKE_GLOBAL_SEGMENT_SIZE": "4GB"}
    driver = from_file(VLLM_ASCEND, **env)
    assert (driver.label, driver.memory_bytes) == ("mooncake://other:1", 4 * GiB)
    driver = MooncakeDriver(URL, env | {"MOONCAKE_CONFIG_PATH": "/unread"})
    assert (driver.label, driver.memory_bytes) == (URL, 4 * GiB)
    assert noted(driver) == {"MOONCAKE_MASTER", "MOONCAKE_CONFIG_PATH"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(from_file, encoding):
    saved = json.dumps(VLLM_ASCEND, indent=2).replace("\n", "\r\n").encode(encoding)
    assert from_file(saved).config == from_file(VLLM_ASCEND).config


@pytest.mark.parametrize(
    ("keys", "env", "name"),
    [
        ({"protocol": "nvlink"}, {}, "nvlink"),
        ({}, {"ASCEND_ENABLE_USE_FABRIC_MEM": "1"}, "ASCEND_ENABLE_USE_FABRIC_MEM"),
    ],
)
def test_a_protocol_that_cannot_reach_host_memory_is_refused_by_name(from_file, keys, env, name):
    with pytest.raises(SettingsError, match=f"{name}.* memory that the device allocates"):
        from_file(LEAST | keys, **env)


@pytest.mark.parametrize("protocol", ["ascend", None])
def test_the_protocol_ascend_needs_a_device_and_keeps_its_variables(from_file, protocol):
    driver = from_file(LEAST | {"protocol": protocol}, ASCEND_BUFFER_POOL="4:8")
    assert (driver.config.protocol, driver.needs_device, driver.notes) == ("ascend", True, ())
    assert not from_file(LEAST).device_protocol


def test_with_the_protocol_ascend_a_rank_may_prefer_its_own_segment(from_file):
    driver = from_file(VLLM_ASCEND | {"protocol": "ascend"})
    assert driver.config.preferred_segment is True
    assert "preferred_segment" not in noted(driver)


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("mooncake", "MOONCAKE_CONFIG_PATH"),
        ("mooncake://master", "expected HOST:PORT"),
        ("mooncake://master:70000", "1 to 65535"),
        ("mooncake://a:1,b:2", "etcd://"),
        ("mooncake://user:secret@master:1", "expected mooncake://"),
        ("mooncake+redis://master:1", "expected mooncake://"),
        (f"{URL}?secret", "KEY=VALUE"),
        (f"{URL}?protocl=secret", "nearest is 'protocol'"),
        (f"{URL}?protocol=tcp&protocol=rdma", "protocol twice"),
        (f"{URL}?protocol=rpc_only", "use tcp or rdma"),
        (f"{URL}?global_segment_size=64", "without a unit is bytes"),
        (f"{URL}?global_segment_size=-1GB", "expected a size"),
        (f"{URL}?replica_num=0", "replica_num in the URL"),
        (f"{URL}?local_hostname=0.0.0.0", "address of this host"),
        (f"{URL}?local_hostname=[::]", "address of this host"),
        (f"{URL}?local_hostname=[::1]:80", "without a port"),
        (f"{URL}?local_hostname=host:80", "without a port"),
        (f"{URL}?enable_ssd_offload=1", "needs ssd_offload_path"),
        (f"{URL}?ssd_offload_path=ssd", "absolute"),
        (f"{URL}?mode=standalone-store&global_segment_size=1GB", "contributes no memory"),
        (f"{URL}?device_name=a&device_name_per_gpu=b", "keep one"),
    ],
)
def test_a_bad_address_names_its_cause_and_no_secret(address, cause):
    with pytest.raises(SettingsError, match=cause) as error:
        MooncakeDriver(address, {})
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not JSON"),
        (b'{"protocol": "tcp",}', "line 1"),
        (b"[]", "one JSON object"),
        pytest.param(b"[" * (1 << 20), "not JSON", id="nested too deeply"),
        pytest.param(b" " * (1 << 20) + b"{}", "limit of 1 MiB", id="too long"),
        ({"protocol": "tcp"}, "no master_server_address"),
        (LEAST | {"tenant_id": 7}, "tenant_id in .*mooncake.json: expected text"),
        (LEAST | {"device_name": {"0": "mlx5_0"}}, "device_name in .*: expected text"),
    ],
)
def test_a_bad_file_names_its_cause(from_file, content, cause):
    with pytest.raises(SettingsError, match=cause):
        from_file(content)


def test_the_users_variables_override_our_tuning(own_environment):
    library.set_environment(MooncakeConfig(), {"MC_TCP_SLICE_SIZE": "65536"}, timeout_s=1.5)
    assert (os.environ["MC_TCP_SLICE_SIZE"], os.environ["MC_RPC_TIMEOUT_MS"]) == ("65536", "1500")


def test_the_advertised_address_is_the_one_that_routes_to_the_master():
    with socket.create_server(("127.0.0.1", 0)) as master:
        config = MooncakeConfig(master_server_address=f"127.0.0.1:{master.getsockname()[1]}")
        assert library.own_address(config, 10) == "127.0.0.1"
    with pytest.raises(StoreError, match=r"cannot reach Mooncake at 127\.0\.0\.1"):
        library.own_address(config, 10)


@pytest.mark.parametrize("given", ["fd00::7", "[fd00::7]"])
def test_this_hosts_ipv6_address_may_be_given_with_or_without_brackets(given):
    driver = MooncakeDriver(URL, {"MOONCAKE_REQUESTER_LOCAL_HOSTNAME": given})
    assert driver.config.local_hostname == "fd00::7"


def test_a_master_whose_name_has_both_kinds_of_address_is_reached_over_ipv4(monkeypatch):
    monkeypatch.setattr(library, "_resolve", lambda _: ["::1", "127.0.0.1"])
    with socket.create_server(("::1", 0), family=socket.AF_INET6) as on_ipv6:
        port = on_ipv6.getsockname()[1]
        config = MooncakeConfig(master_server_address=f"master:{port}")
        with socket.create_server(("127.0.0.1", port)):
            assert library.own_address(config, 10) == "127.0.0.1"
        assert library.own_address(config, 10) == "::1"


@pytest.mark.parametrize(
    ("missing", "cure"),
    [("libcuda.so.1", "non-cuda"), ("libascendcl.so", "CANN"), ("libibverbs.so.1", "libibverbs1")],
)
def test_a_build_that_cannot_load_names_the_remedy(
    tmp_path, monkeypatch, own_environment, missing, cure
):
    (tmp_path / "mooncake.py").write_text(f"raise ImportError('{missing}: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mooncake", raising=False)
    with pytest.raises(SettingsError, match=f"{missing}.*{cure}"):
        MooncakeDriver(URL, {}).connect(1)


def test_the_servers_are_made_executable(tmp_path, monkeypatch):
    (tmp_path / "mooncake").mkdir()
    for name in ("__init__.py", "mooncake_master", "mooncake_client"):
        (tmp_path / "mooncake" / name).touch(0o644)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mooncake", raising=False)
    members = MooncakeDriver.servers(tmp_path, "127.0.0.1", GiB).members
    assert [os.access(member.command[0], os.X_OK) for member in members] == [True, True]


def test_the_manual_has_every_key():
    manual = (ROOT / "docs/guides/storage/mooncake.md").read_text()
    keys = {key.name for key in fields(MooncakeConfig) if key.metadata} | VLLM_ASCEND.keys()
    assert not [key for key in keys if f"`{key}`" not in manual]
