import hashlib
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

from ascend_store import Group, Kind, SettingsError, Store, StoreError, UnsupportedError, api
from ascend_store.client import Client
from ascend_store.core.block_hashing import StoreHasher
from tests.support.nodes import eventually

MODEL = {"name": "test"}
FULL = [Group(Kind.FULL, 16)]
TOKENS = list(range(300))


def caches(num_groups=1):
    return [[torch.randn(20, 2, 16, 8) for _ in range(3)] for _ in range(num_groups)]


def test_what_one_store_saves_another_loads(nodes):
    source, target, table = caches(), caches(), list(range(19, -1, -1))
    with Store(MODEL, FULL, dir=nodes.dir, memory="8MiB") as store:
        assert store.load(TOKENS, target) == 0
        assert store.save(TOKENS, source)
    with Store(MODEL, FULL, dir=nodes.dir) as store:
        assert store.load(torch.tensor(TOKENS), target, [table]) == 288
        assert store.load([*TOKENS[:200], 7, 7], caches()) == 128
        assert store.load([], caches()) == 0
        assert store.load(TOKENS, [[tensor.half() for tensor in target[0]]]) == 0
    for mine, theirs in zip(target[0], source[0], strict=True):
        assert torch.equal(mine[table[:18]], theirs[:18])
    with Store(MODEL | {"revision": 2}, FULL, dir=nodes.dir) as store:
        assert store.load(TOKENS, target) == 0


def test_tensors_are_described_once_until_they_change(node, monkeypatch):
    described = mock.Mock(wraps=api.KVCache)
    monkeypatch.setattr(api, "KVCache", described)
    source, target = caches(), caches()
    with Store(MODEL, FULL, dir=node.dir) as store:
        for _ in range(3):
            assert store.save(TOKENS, source)
            assert store.load(TOKENS, target) == 288
        assert described.call_count == 2
        target[0][1].data = torch.zeros(20, 2, 16, 8)  # the same object, with other memory
        assert store.load(TOKENS, target) == 288
    assert torch.equal(target[0][1][:18], source[0][1][:18])


def test_tensors_at_an_address_that_others_have_left_get_their_own_load(node):
    memory = np.arange(20 * 16, dtype=np.float32).reshape(20, 16)
    source, target = torch.from_numpy(memory), torch.from_numpy(memory)
    with Store(MODEL, FULL, dir=node.dir) as store:
        assert store.save(TOKENS, [[source]])
        source.share_memory_()  # This moves the tensor, so an allocator could reuse its memory.
        target.zero_()
        assert store.load(TOKENS, [[target]]) == 288
    assert torch.equal(target[:18], source[:18])


def test_a_store_does_not_keep_its_callers_tensors_alive(node):
    source = caches()
    memory = weakref.ref(source[0][0].untyped_storage())
    with Store(MODEL, FULL, dir=node.dir) as store:
        assert store.save(TOKENS, source)
        assert memory() is not None
        del source
        eventually(lambda: memory() is None)


def test_a_prompts_hashes_do_not_depend_on_the_prompts_before_it():
    hasher, tokens = StoreHasher(16), np.arange(100)
    for prompt in (tokens[:40], tokens[:47], tokens, tokens[:33], tokens[1:], tokens[:5], tokens):
        ends = range(16, len(prompt) + 1, 16)
        expected = [hashlib.sha256(prompt[:end].tobytes()).digest() for end in ends]
        assert hasher.hashes(prompt.tobytes()) == expected


def test_a_hybrid_cache_resumes_where_it_was_saved(node):
    groups = [*FULL, Group(Kind.WINDOW, 16, span=32), Group(Kind.STATE, 16)]
    source, target, blocks = caches(3), caches(3), list(range(18))
    with Store(MODEL, groups, dir=node.dir) as store:
        assert store.save(TOKENS[:288], source, [blocks, [-1] * 16 + [16, 17], [-1] * 17 + [5]])
        assert store.load(TOKENS[:288], target) == 0
        assert store.load(TOKENS, target, [blocks, blocks, [0] * 18]) == 288
    assert torch.equal(target[1][0][16:18], source[1][0][16:18])
    assert torch.equal(target[2][0][0], source[2][0][5])


def test_a_save_does_not_restore_pages_that_were_invalidated_after_their_load(node):
    other_prompt = [*TOKENS[:200], *range(100)]
    with Store(MODEL, FULL, dir=node.dir) as store, Client(dir=node.dir) as admin:
        assert store.save(TOKENS[:256], caches())
        assert store.load(TOKENS[:280], loaded := caches()) == 256
        epoch = store.epoch
        eventually(lambda: list(admin.list_namespaces()))
        admin.invalidate(model="test")
        with ThreadPoolExecutor(1) as other_thread:
            assert other_thread.submit(store.load, other_prompt, caches()).result() == 0
        assert store.epoch == epoch

        assert not store.save(TOKENS, loaded)
        assert store.load(TOKENS, caches()) == 0
        assert store.save(other_prompt, caches()) and store.save(TOKENS, caches())
        assert store.load(TOKENS, caches()) == 288


def test_a_save_with_no_resume_point_reports_that(node):
    with Store(MODEL, [Group(Kind.STATE, 16)], dir=node.dir) as store:
        assert not store.save(TOKENS, caches(), [[-1] * 18])


def test_a_store_used_after_a_process_fork_reports_that(nodes, monkeypatch):
    with Store(MODEL, FULL, dir=nodes.dir, autostart=False) as store:
        monkeypatch.setattr("os.getpid", lambda: -1)
        with pytest.raises(StoreError, match="before a fork"):
            store.load(TOKENS, caches())


def test_a_dead_pool_raises_nothing(nodes):
    with Store(MODEL, FULL, dir=nodes.dir, autostart=False) as store:
        assert (store.save(TOKENS, caches()), store.load(TOKENS, caches())) == (False, 0)
    with pytest.raises(StoreError, match="closed"):
        store.load(TOKENS, caches())


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((list(range(400)), caches()), "has 20 blocks, and these tokens take 24"),
        (([TOKENS], caches()), "one sequence of integers"),
        (("some text", caches()), "one sequence of integers"),
        ((TOKENS, [[torch.tensor(1.0)]]), "blocks in dimension 0"),
        ((TOKENS, caches(2)), "for each of 1 groups"),
        ((TOKENS, caches()[0][:1]), "for each of 1 groups"),
        ((TOKENS, caches(), [[20] * 18]), "outside 0 to 19"),
        ((TOKENS, caches(), [[-1] * 18]), "outside 0 to 19"),
    ],
)
def test_bad_arguments_are_named(nodes, arguments, error):
    with Store(MODEL, FULL, dir=nodes.dir, autostart=False) as store:  # noqa: SIM117
        with pytest.raises(UnsupportedError, match=error):
            store.load(*arguments)


def test_a_bad_model_or_setting_is_refused():
    with pytest.raises(UnsupportedError, match="JSON"):
        Store({"dtype": torch.float16}, FULL)
    with pytest.raises(SettingsError, match="did you mean 'memory'"):
        Store(MODEL, FULL, memroy="1GiB")
