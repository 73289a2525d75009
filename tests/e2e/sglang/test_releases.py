"""Test what happens on a release of SGLang that the pool has not been tested on."""

import json
from types import SimpleNamespace

import pytest
import sglang
from sglang.srt.disaggregation.base import conn
from sglang.srt.disaggregation.prefill import SchedulerDisaggregationPrefillMixin
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage
from sglang.srt.server_args import ServerArgs

from ascend_store.core.errors import UnsupportedError
from ascend_store.engines.sglang import hooks, launch
from ascend_store.engines.sglang.disagg import plugin
from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.sglang import other_releases
from tests.support.sglang.host_pools import LOADER
from tests.support.sglang.storage import fill, hit, pooled, settled, up

STORAGE = {
    "hicache_storage_backend": "dynamic",
    "hicache_storage_backend_extra_config": json.dumps(LOADER),
}
TRANSFER = {"disaggregation_transfer_backend": "ascend_store"}


def check(**given):
    """Run the launcher's check on a server with these arguments."""
    defaults = {"hicache_storage_backend": None, "disaggregation_transfer_backend": "mooncake"}
    plugin.backend_classes.cache_clear()
    arguments = SimpleNamespace(resolved_dict=lambda: defaults | given)
    launch._check_server_args(lambda _: None, arguments)


def test_the_installed_release_has_every_ability():
    check(**STORAGE, **TRANSFER)
    abilities = [each for each in vars(hooks).values() if isinstance(each, hooks.OptionalAbility)]
    assert [name for each in abilities for name in each.lacks] == []


def test_an_untested_release_gets_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(sglang, "__version__", "9.0.0")
    check(**STORAGE, **TRANSFER)
    assert caplog.text.count("SGLang 9.0.0 is untested") == 1


@pytest.mark.parametrize(
    ("chosen", "owner", "name", "replacement", "expected"),
    [
        (STORAGE, ServerArgs, "uno_lora_path", None, "ServerArgs.uno_lora_path"),
        (
            STORAGE,
            HiCacheStorage,
            "batch_get_v1",
            lambda self, host_indices, keys, extra_info=None: None,
            "HiCacheStorage.batch_get_v1(keys, host_indices, extra_info)",
        ),
        (
            STORAGE,
            HiCacheStorage,
            "batch_set_v2",
            lambda self, transfers, extra_info=None, priority=0: None,
            "HiCacheStorage.batch_set_v2(transfers, extra_info, priority)",
        ),
        (TRANSFER, conn.KVArgs, "__annotations__", {}, "KVArgs.kv_data_ptrs"),
        (
            TRANSFER,
            conn.BaseKVSender,
            "send",
            lambda self, kv_indices, state_indices=None, num_kv_tokens=None, *, layer=0: None,
            "BaseKVSender.send(kv_indices, state_indices, num_kv_tokens, layer)",
        ),
        (
            TRANSFER,
            conn.BaseKVReceiver,
            "__init__",
            lambda self, mgr, bootstrap_addr, bootstrap_room=None, priority=0: None,
            "BaseKVReceiver(mgr, bootstrap_addr, bootstrap_room)",
        ),
    ],
)
def test_a_required_part_is_refused_by_name(
    monkeypatch, chosen, owner, name, replacement, expected
):
    if replacement is None:
        monkeypatch.delattr(owner, name)
    else:
        monkeypatch.setattr(owner, name, replacement)
    check()  # A server that does not use the pool is left alone.
    with pytest.raises(UnsupportedError) as refusal:
        check(**chosen)
    assert expected in str(refusal.value)


def test_a_release_that_sets_no_event_for_an_early_send_is_refused(monkeypatch):
    for name, member in list(vars(SchedulerDisaggregationPrefillMixin).items()):
        if callable(member):
            monkeypatch.delattr(SchedulerDisaggregationPrefillMixin, name)
    with pytest.raises(UnsupportedError, match="_next_send_wait_event"):
        check(**TRANSFER)


def test_the_storage_backend_is_recognised_in_a_file(monkeypatch, tmp_path):
    monkeypatch.delattr(HiCacheStorage, "on_host_pools_registered")
    in_file = STORAGE | {"hicache_storage_backend_extra_config": f"@{tmp_path}/config.toml"}
    (tmp_path / "config.toml").write_text('module_path = "another.backend"')
    check(**in_file)
    (tmp_path / "config.toml").write_text(f'module_path = "{LOADER["module_path"]}"')
    with pytest.raises(UnsupportedError, match="on_host_pools_registered"):
        check(**in_file)


def test_a_server_is_refused_before_its_weights_load(nodes, start):
    server = start("llama", *pooled(nodes), prepare=other_releases.without_a_required_method)
    eventually(lambda: not server.process.is_alive(), timeout_s=400)
    assert "the pool cannot work with SGLang 9.0.0, which lacks" in server.log()
    assert "HiCacheStorage.on_host_pools_registered" in server.log()
    assert "Load weight" not in server.log()


def test_a_server_hits_without_the_optional_abilities(node, start):
    (server,) = up(
        start("llama", *pooled(node), prepare=other_releases.without_any_optional_ability)
    )
    before_weights, _ = server.log().split("Load weight begin")
    for ability in hooks.OPTIONAL_FOR_STORAGE:
        line = f"{ability.consequence}: SGLang 9.0.0 lacks"
        assert before_weights.count(line) == server.log().count(line) == 1

    prompt = tokens(100)
    expected = fill(server, prompt)
    settled(node)
    hit(server, prompt, expected, 96)
