"""Test what a lower tier that cannot serve every load costs the users of the public `Store`."""

import pytest

from tests.support.backends.unruly_backend import install
from tests.support.nodes import eventually
from tests.support.slow_tiers import (
    HIT_TOKENS,
    load,
    load_together,
    open_store,
    put_behind_a_reserve,
    put_behind_a_slow_link,
)

PAGE_S = 0.2
TIMEOUT_S = 1.7
"""With these two, the link is as slow as one of 0.36 s a page is under the default timeout."""


@pytest.fixture
def store_folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", install(tmp_path)["PYTHONPATH"])
    (folder := tmp_path / "store").mkdir()
    return folder


def test_a_hit_for_which_a_reserve_leaves_no_memory_is_declined_at_the_lookup(nodes, tmp_path):
    put_behind_a_reserve(nodes, tmp_path / "disk")
    with open_store(nodes, transfer_timeout=600) as store:
        assert load(store, 0).num_tokens == 0
        eventually(lambda: nodes.count("tokens_missed.pool_full") == HIT_TOKENS)
    assert nodes.count("pages_fetched.disk") == 0


def test_of_a_burst_on_a_slow_link_some_loads_finish_and_none_times_out(nodes, store_folder):
    put_behind_a_slow_link(nodes, store_folder, num_prompts=12, page_s=PAGE_S)
    outcomes = load_together(nodes, range(12), transfer_timeout=TIMEOUT_S)
    num_refused = [outcome.num_tokens for outcome in outcomes].count(0)
    assert 0 < num_refused <= 9
    eventually(lambda: nodes.count("tokens_missed.tier_busy") == num_refused * HIT_TOKENS)
    assert nodes.count("outages.backend") == 0


def test_direct_loads_that_share_a_slow_link_all_finish(nodes, store_folder):
    put_behind_a_slow_link(nodes, store_folder, num_prompts=4, page_s=PAGE_S)
    direct = {"transfer": "direct", "backend": f"unruly://{store_folder}"}
    outcomes = load_together(
        nodes, range(4), transfer_timeout=TIMEOUT_S, staging_memory="32MiB", **direct
    )
    assert [outcome.num_tokens for outcome in outcomes] == [HIT_TOKENS] * 4
