"""Test how the Python `Store` and `PromptCache` respond to an operator's commands."""

import torch

from ascend_store import Group, Kind, Store
from ascend_store.client import Prompt, pb
from ascend_store.engines.transformers import PromptCache
from tests.support.admin import client
from tests.support.models import build, tokens
from tests.support.nodes import eventually

PATIENT = {"autostart": False, "lookup_timeout": 10, "transfer_timeout": 20}


def test_a_python_store_obeys_locate_the_switch_and_tenant_isolation(node):
    prompt, caches = tokens(300), [[torch.rand(20, 16, 4)]]

    def open_store(**settings):
        return Store({"name": "mine"}, [Group(Kind.FULL, 16)], dir=node.dir, **PATIENT, **settings)

    def located():
        found = admin.locate(Prompt(model="mine", tenant="blue", token_ids=prompt)).locations
        return [location.hit_tokens for location in found]

    with open_store(tenant="blue", engine_name="a") as a, open_store() as b, client(node) as admin:
        admin.set_mode(pb.MODE_OFF, "a")
        assert not a.save(prompt, caches)
        assert node.status()["pages"] == 0
        admin.set_mode(pb.MODE_SAVE_ONLY, "a")
        assert a.save(prompt, caches)
        assert a.load(prompt, caches) == 0
        admin.set_mode(pb.MODE_ON, "a")
        eventually(lambda: located() == [288])
        assert (a.load(prompt, caches), b.load(prompt, caches)) == (288, 0)
        eventually(lambda: node.count("tokens_missed.switched_off") == 288)
        eventually(lambda: sorted(r.hit_tokens for r in admin.list_requests()) == [0, 0, 288])


def test_a_cache_restored_before_an_invalidation_is_not_saved_after_it(node):
    model, prompt = build("llama"), tokens(100)

    def compute():
        cache = pool.restore(prompt)
        num_hit = cache.get_seq_length()
        with torch.no_grad():
            model(torch.tensor([prompt[num_hit:]]), cache=cache, use_cache=True)
        return num_hit, cache

    with PromptCache(model, dir=node.dir, **PATIENT) as pool, client(node) as admin:
        _, own = compute()
        assert pool.save(prompt, own)
        eventually(lambda: node.status()["pages"])
        num_hit, restored = compute()
        assert num_hit == 96
        admin.invalidate(node.status()["engines"][0]["namespace"])
        assert not pool.save(prompt, restored)
        assert compute()[0] == 0
        assert pool.save(prompt, own)
        eventually(lambda: compute()[0] == 96)
