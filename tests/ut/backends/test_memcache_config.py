import sys

import pytest

from ascend_store.core.errors import SettingsError
from ascend_store_memcache import MemcacheDriver

LOCAL = "ock.mmc.local_service."
DOCUMENTED = {
    "ock.mmc.meta_service_url": "tcp://10.0.0.7:5000",
    "ock.mmc.log_level": "error",
    LOCAL + "config_store_url": "tcp://10.0.0.7:6001",
    LOCAL + "world_size": "256",
    LOCAL + "protocol": "host_tcp",
    LOCAL + "dram.size": "2.5GB",
    LOCAL + "max.dram.size": "1024GB",
    LOCAL + "hbm.size": "0",
    LOCAL + "storage.enabled": "true",
    "ubsio.disk.path": "/dev/nvme1n1:/dev/nvme2n1",
    "ubsio.mem.size_in_gb": "10",
    "ubsio.standalone.device_count": "8",
    "ubsio.standalone.force_new_disk": "false",
}
TEXT = "## 配置\n\n" + "".join(f"{key} = {value}\n" for key, value in DOCUMENTED.items())


@pytest.fixture
def file(tmp_path):
    def write(text: str, encoding: str = "utf-8") -> dict[str, str]:
        (tmp_path / "mmc.conf").write_bytes(text.encode(encoding))
        return {"MMC_LOCAL_CONFIG_PATH": str(tmp_path / "mmc.conf")}

    return write


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", " \r\n"), ("utf-8", "  # why\n")]
)
def test_each_key_of_vllm_ascends_file_reaches_the_segment_owner_or_has_a_note(
    file, encoding, newline
):
    driver = MemcacheDriver("Memcache", file(TEXT.replace("\n", newline), encoding))
    assert (driver.label, driver.memory_bytes) == ("memcache://10.0.0.7:5000", 5 << 29)
    lender = driver.config.for_lender(20 << 30)
    changed = {key: lender[key] for key in DOCUMENTED if lender[key] != DOCUMENTED[key]}
    assert changed == {LOCAL + "dram.size": str(20 << 30), "ubsio.standalone.device_count": "1"}
    assert [note.split()[0] for note in driver.notes] == ["ubsio.standalone.device_count"]
    assert "memcache_hybrid" not in sys.modules


def test_the_client_has_no_memory_no_disks_and_the_shorter_timeout(file):
    config = MemcacheDriver("memcache", file(TEXT + "ock.mmc.client.timeout.seconds=5")).config
    client = config.for_client(2)
    assert (client[LOCAL + "dram.size"], client[LOCAL + "storage.enabled"]) == ("0", "false")
    assert not any(key.startswith("ubsio") for key in client)
    timeouts = [config.for_client(limit)["ock.mmc.client.timeout.seconds"] for limit in (2, 9)]
    assert timeouts == ["2", "5"]


def test_a_url_takes_the_same_keys_with_or_without_their_prefix():
    driver = MemcacheDriver(f"memcache://[fd00::7]:5000/?log_level=warn&{LOCAL}world_size=8", {})
    expected = {
        "ock.mmc.meta_service_url": "tcp://[fd00::7]:5000",
        LOCAL + "config_store_url": "tcp://[fd00::7]:6000",
        "ock.mmc.log_level": "warn",
        LOCAL + "world_size": "8",
    }
    assert driver.config.values.items() >= expected.items()
    assert (driver.memory_bytes, driver.notes) == (0, ())


@pytest.mark.parametrize(
    ("size", "size_bytes"),
    [("134217728", 1 << 27), ("2048K", 2 << 20), ("200mb", 200 << 20), ("1TB", 1 << 40)],
)
def test_sizes_are_in_powers_of_1024_as_in_memcache(size, size_bytes):
    assert MemcacheDriver(f"memcache://h:1?dram.size={size}", {}).memory_bytes == size_bytes


def test_a_key_of_a_later_release_reaches_the_library_and_a_typo_gets_a_hint(file):
    later, typo = LOCAL + "placement.policy", LOCAL + "world_sise"
    driver = MemcacheDriver("memcache", file(f"; a comment\n{later} = near\n{typo} = 8\n"))
    for values in (driver.config.for_client(2), driver.config.for_lender(1 << 30)):
        assert values[later] == "near"
    assert driver.config.unknown_keys == [later, f"{typo} (did you mean {LOCAL}world_size?)"]


@pytest.mark.parametrize(
    ("protocol", "uses_host_nic"),
    [("host_rdma", True), ("host_tcp", False), ("device_rdma", False)],
)
def test_only_the_hosts_rdma_needs_ordinary_memory(protocol, uses_host_nic):
    assert MemcacheDriver(f"memcache://h:1?protocol={protocol}", {}).uses_host_nic is uses_host_nic


def test_disks_on_a_host_that_contributes_no_memory_have_a_note():
    (note,) = MemcacheDriver("memcache://h:1?storage.enabled=true", {}).notes
    assert "storage.enabled has no effect" in note


def test_a_variable_that_has_no_effect_is_named(file):
    env = file(TEXT) | {"MF_DEVICE_UB_QOS": "3", "MMC_META_CONFIG_PATH": "meta.conf"}
    assert {note.split()[0] for note in MemcacheDriver("memcache://h:1", env).notes} == env.keys()


@pytest.mark.parametrize("protocol", ["device_rdma", "device_sdma", "device_urma", "device_uboe"])
def test_with_a_devices_protocol_each_rank_contributes_the_configured_memory(file, protocol):
    text = TEXT.replace("host_tcp", protocol).replace("hbm.size = 0", "hbm.size = 2GB")
    driver = MemcacheDriver("memcache", file(text) | {"MF_DEVICE_UB_QOS": "3"})
    assert (driver.needs_device, protocol in driver.device_protocol, driver.notes) == (
        True,
        True,
        (),
    )
    keys = (LOCAL + "dram.size", LOCAL + "hbm.size", "ubsio.standalone.device_count")
    assert [driver.config.for_rank(2, 1024).get(key) for key in keys] == ["1024", "2GB", "8"]
    assert [driver.config.for_client(2).get(key) for key in keys] == ["0", "0", None]


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("memcache", "needs MMC_LOCAL_CONFIG_PATH"),
        ("memcache+tls://h:1", "expected memcache"),
        ("memcache://h", "HOST:PORT"),
        ("memcache://h:70000", "HOST:PORT"),
        ("memcache://user:secret@h:1", "HOST:PORT"),
        ("memcache://h:1?hbm.size=1GB", "HBM, which needs a device_ protocol.* to 0"),
        ("memcache://h:1?max.hbm.size=1GB", "HBM, which needs a device_ protocol"),
        ("memcache://h:1?protocol=tcp", "no protocol 'tcp'"),
        ("memcache://h:1?dram_size=secret", "did you mean dram.size"),
        ("memcache://h:1?dram.size=lots", "expected a size"),
        ("memcache://h:1?client.timeout.seconds=0", "at least 1"),
        ("memcache://h:1?tag=a%0Ab", "one line"),
        ("memcache://h:1?meta_service_url=tcp://g:2", "twice"),
    ],
)
def test_a_bad_address_is_refused_with_its_cause_and_no_secret(address, cause):
    with pytest.raises(SettingsError, match=cause) as refusal:
        MemcacheDriver(address, {})
    assert "secret" not in str(refusal.value)


def test_a_bad_file_is_refused_with_its_cause(file, tmp_path):
    with pytest.raises(SettingsError, match=r"line 2 of .* is not `key = value`"):
        MemcacheDriver("memcache", file("# comment\nprotocol: host_tcp"))
    with pytest.raises(SettingsError, match="not text in UTF-8"):
        MemcacheDriver("memcache", file(TEXT, "utf-16"))
    with pytest.raises(SettingsError, match="has no keys"):
        MemcacheDriver("memcache", file("# comment\n"))
    with pytest.raises(SettingsError, match=r"cannot read .*absent"):
        MemcacheDriver("memcache", {"MMC_LOCAL_CONFIG_PATH": str(tmp_path / "absent")})
