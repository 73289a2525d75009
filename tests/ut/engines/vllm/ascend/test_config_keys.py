import re

import pytest

from ascend_store import SettingsError, UnsupportedError
from ascend_store.backend import driver
from ascend_store.engines import vllm as plugin
from ascend_store.engines.vllm import options
from ascend_store.engines.vllm.ascend.config_keys import KEYS, VARIABLES, KeyTreatment
from ascend_store.engines.vllm.config_checks import check_cache_is_on_device
from ascend_store.engines.vllm.identity.namespace_fields import engine_fields
from ascend_store.ipc import socket_dir
from ascend_store.settings import load_settings
from tests.support.paths import ROOT
from tests.support.vllm import fake_configs as fake
from tests.support.vllm.fake_configs import vllm_release  # noqa: F401

OLD, NEW = "AscendStoreConnector", "AscendPoolConnector"
# These keys come from vllm-ascend's code and tutorials, as of August 2026 and 0.35.0rc1.
UPSTREAM = """
    backend background_pd_receive cache_prefix coalesce_prefix_reads consumer_is_to_load
    consumer_is_to_put decode_dcp_size decode_pcp_size decode_tp_size discard_partial_chunks
    enable_lookup h2d_stagger_us handoff_ttl_s layerwise_independent_layers
    layerwise_max_transfer_blocks layerwise_max_transfer_bytes layerwise_num_shared_buffers
    layerwise_prefetch_layers load_async lookup_rpc_port mooncake_rpc_port
    parallel_prefix_group_lookup prefill_dcp_size prefill_pcp_size prefill_pp_layer_partition
    prefill_pp_size prefill_tp_size qos_priority register_buffer save_decode_cache
    shared_pool_prefetch store_lease_ttl_ms store_tp_size use_layerwise use_scheduler_lookup
"""


def read(name=OLD, role="kv_both", env=None, **keys):
    return options.read_options(fake.KVTransferConfig(name, role, keys), env or {})


@pytest.mark.parametrize("key", UPSTREAM.split())
def test_a_key_changes_something_or_is_noted_or_is_refused(key):
    fate, why = KEYS[key]
    if fate is KeyTreatment.REFUSED:
        with pytest.raises(SettingsError, match=f"'{key}' is refused: {why}"):
            read(**{key: 1})
        return
    plain, given = read(role="kv_consumer"), read(role="kv_consumer", **{key: 1})
    if fate is KeyTreatment.HONOURED:
        assert given.settings != plain.settings and not given.notes
    else:
        assert given == plain._replace(notes=[f"{key} has no effect on the pool: {why}"])


def test_keys_that_vllm_ascend_reads_itself_are_left_alone():
    theirs = {"ascend_local_comm_res_path": "/etc/hixl", "dspark_aux_hidden_state_layer_ids": [1]}
    theirs |= {"prefill": {"tp_size": 2}, "decode": {"tp_size": 1}}
    assert read(**theirs) == read()


def test_the_manual_has_the_same_tables():
    manual = (ROOT / "docs/getting-started/from-vllm-ascend.md").read_text()
    rows = re.findall(
        rf"^\| (`.*`) \| ({'|'.join(KeyTreatment)}) \| (.*) \|$", manual, re.MULTILINE
    )
    listed = [
        (name.strip("`"), (fate, why.replace("`", "").lower()))
        for names, fate, why in rows
        for name in names.split(", ")
    ]
    rules = KEYS | VARIABLES
    assert sorted(listed) == sorted(
        (name, (r.treatment, r.why.lower())) for name, r in rules.items()
    )


@pytest.mark.parametrize(
    ("name", "role", "keys", "loads_prompts_output"),
    [
        (NEW, "kv_both", {}, "yyy"),
        (NEW, "kv_producer", {"enable_lookup": "false"}, "nyy"),
        (NEW, "kv_consumer", {}, "ynn"),
        (NEW, "kv_consumer", {"save_decode_cache": True}, "yny"),
        (OLD, "kv_both", {}, "yyn"),
        (OLD, "kv_producer", {"save_decode_cache": "TRUE", "enable_lookup": 0}, "nyy"),
        (OLD, "kv_consumer", {}, "nnn"),
        ("MooncakeConnectorStoreV1", "kv_consumer", {}, "nnn"),
        (OLD, "kv_consumer", {"enable_lookup": True}, "ynn"),
        (OLD, "kv_consumer", {"consumer_is_to_load": True, "enable_lookup": "yes"}, "ynn"),
        (OLD, "kv_consumer", {"consumer_is_to_put": True}, "nyy"),
        (OLD, "kv_consumer", {"consumer_is_to_put": "false", "consumer_is_to_load": None}, "nnn"),
        (OLD, "kv_both", {"consumer_is_to_load": False, "consumer_is_to_put": True}, "yyn"),
    ],
)
def test_the_connector_name_and_role_decide_what_is_loaded_and_saved(
    name, role, keys, loads_prompts_output
):
    read_as = read(name, role, **keys)
    found = [read_as.loads, read_as.saving.prompt, read_as.saving.output]
    assert found == [letter == "y" for letter in loads_prompts_output]


def test_a_consumers_key_on_a_producer_is_noted():
    assert "only a kv_consumer" in read(role="kv_producer", consumer_is_to_put=True).notes[0]


def test_the_old_connector_name_defaults_to_mooncake_unless_any_source_sets_a_backend(tmp_path):
    (config := tmp_path / "pool.toml").write_text('backend = "yuanrong"')
    assert read().settings.backend == "mooncake"
    assert read(NEW).settings.backend == ""
    assert read(backend="memcache").settings.backend == "memcache"
    assert read(env={"ASCEND_STORE_BACKEND": "none"}).settings.backend == ""
    assert read(config=str(config)).settings.backend == "yuanrong"


def test_the_old_connectors_variables_are_noted_under_its_name():
    env = dict.fromkeys(VARIABLES, "1")
    accepted = [name for name, rule in VARIABLES.items() if rule.treatment is KeyTreatment.ACCEPTED]
    assert [note.split()[0] for note in read(env=env).notes] == accepted
    assert not read(NEW, env=env).notes


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ({"use_layer_wise": True}, "unknown setting 'use_layer_wise': did you mean 'use_layerwise"),
        ({"memroy": "1GiB"}, "unknown setting 'memroy': did you mean 'memory'"),
        ({"consumer_is_to_put": "maybe"}, "'consumer_is_to_put' is 'maybe': expected true or"),
        ({"consumer_is_to_load": True, "enable_lookup": False}, "disagree"),
        ({"backend": "Mooncake_MemFabric"}, "mooncake_memfabric is refused: it is bound to the"),
    ],
)
def test_a_bad_key_is_named(keys, error):
    with pytest.raises(SettingsError, match=error):
        read(role="kv_consumer", **keys)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"attention_config": fake.AttentionConfig(hisparse_config=object())}, "HiSparse"),
        ({"additional_config": {"enable_kvpp": "true"}}, "enable_kvpp"),
        ({"additional_config": {"sparse_kv_offload_config": {"enabled": True}}}, "sparse_kv"),
        ({"additional_config": {"hamming_sparse": {"enabled": True}}}, "hamming_sparse"),
    ],
)
def test_a_cache_that_is_not_all_on_the_device_is_refused(fields, name):
    check_cache_is_on_device(fake.VllmConfig(additional_config={"enable_kvpp": "false"}))
    with pytest.raises(UnsupportedError, match=name):
        check_cache_is_on_device(fake.VllmConfig(**fields))


def test_only_options_that_are_known_to_be_harmless_stay_out_of_the_namespace():
    def fields(**options):
        return engine_fields(fake.VllmConfig(additional_config=options), {})

    assert fields() == fields(enable_cpu_binding=False, recompute_scheduler_enable=True)
    assert fields(enable_kv_nz=True) != fields() != fields(not_yet_invented=True)


def test_the_layerwise_pool_connector_is_refused_with_a_remedy():
    with pytest.raises(UnsupportedError, match='"handover": true'):
        plugin.LayerwisePoolConnector  # noqa: B018 - vLLM does just this


def test_only_an_engine_that_starts_the_node_needs_the_backend(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "find_spec", lambda library: None)
    settings = load_settings({"dir": tmp_path, "backend": "redis://:secret@127.0.0.1"}, {})
    with pytest.raises(SettingsError, match="needs its library"):
        options.check_backend(settings, {})
    (tmp_path / socket_dir.SERVED_MARK).touch()
    (note,) = options.check_backend(settings, {})
    assert "a node that it does not start" in note and "secret" not in note
