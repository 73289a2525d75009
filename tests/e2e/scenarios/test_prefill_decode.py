"""Test P/D transfer from a producer to a consumer through the pool."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.scenarios.conftest import CACHE_TOKENS, new_prompt, open_site
from tests.support.nodes import eventually
from tests.support.vllm.disagg import HANDOVER, hold_back, prefill
from tests.support.vllm.engine import EXECUTORS


@pytest.fixture(scope="module", params=list(EXECUTORS))
def site(request, tmp_path_factory, model):
    folder, roles = tmp_path_factory.mktemp("site"), ["kv_producer", "kv_consumer"]
    yield from open_site(folder, model("llama"), request.param, roles, **HANDOVER)


def test_the_consumer_waits_for_pages_that_are_still_being_saved(site, tmp_path):
    producer, consumer, prompt = site.first, site.second, new_prompt(520)
    hold_back(producer, 0, tmp_path)
    handed, _ = prefill(producer, prompt)
    with ThreadPoolExecutor() as thread:
        asked = thread.submit(consumer.ask, prompt, extra_args=handed)
        try:
            eventually((tmp_path / "held").exists)
            assert not asked.done()
        finally:
            (tmp_path / "open").touch()
        answer = asked.result()
    assert site.is_right(prompt, answer)
    eventually(lambda: site.node.count("tokens_hit") == 512 and not site.node.status()["promises"])


def test_a_producer_can_decode_in_a_full_cache(site):
    """vllm-ascend 0.23 would never preempt one of these requests, and so never finish any."""
    prompts = [new_prompt(CACHE_TOKENS // 4 - 8) for _ in range(4)]
    site.first.forget()
    assert all(map(site.is_right, prompts, site.first.ask_all(prompts, max_tokens=16)))
