"""Checks of admin commands and KV events, shared by the suites of several vLLM releases."""

from contextlib import closing

from vllm import SamplingParams
from vllm.config import KVEventsConfig
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request

from ascend_store import Group, Kind
from ascend_store.client import Prompt, pb
from ascend_store.core.block_hashing import BlockHashScheme, block_hashes
from ascend_store.core.specs import CacheSpec
from ascend_store.engines.vllm.versions import release
from tests.support.admin import client
from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.vllm import hints
from tests.support.vllm.router import Router


def publishing(nodes):
    endpoint = f"ipc://@{nodes.dir}/events"[:100]
    config = KVEventsConfig(enable_kv_cache_events=True, publisher="zmq", endpoint=endpoint)
    return config, closing(Router(endpoint))


def located(admin, model, prompt, **fields):
    locations = admin.locate(Prompt(model=model, token_ids=prompt, **fields)).locations
    return max((location.hit_tokens for location in locations), default=0)


def check_block_hashes_match(algorithm, monkeypatch):
    """Check that the pool computes the same block hashes from token ids as the engine does."""
    function = get_hash_fn_by_name(algorithm)
    monkeypatch.setattr(kv_cache_utils, "NONE_HASH", function("seed"), raising=False)
    hashing = BlockHashScheme(f"{release().hash_scheme} {algorithm}", function("seed"))
    prompt = [0, 23, 24, 255, 256, 65_535, 65_536, 1 << 30, *tokens(89)]
    for lookahead in (0, 16) if release().name == "0.23" else (0, 1, 3):
        ahead = () if release().name == "0.23" else (lookahead,)
        hasher = kv_cache_utils.get_request_block_hasher(16, function, *ahead)
        spec = CacheSpec((Group(Kind.FULL, 32),), 16, lookahead)
        for salt in ("", "pepper \N{HOT PEPPER}"):
            request = Request(
                "", prompt, SamplingParams(), None, cache_salt=salt or None, block_hasher=hasher
            )
            theirs = list(release().block_hashes(request, lookahead))
            assert len(theirs) >= 5
            assert block_hashes(hashing, spec, prompt, salt) == theirs


def check_operator_controls_engine(start, nodes):
    """Check that admin commands take effect on a real engine and show in its KV events."""
    (node := nodes).serve(max_keep="1h")
    config, subscription = publishing(node)
    settings = {"tenant": "blue", "engine_name": "first"}
    options = {"kv_events_config": config, "served_model_name": "tiny", "disable_log_stats": False}
    engine = start("llama", settings=settings, in_process=False, **options)
    prompt = tokens(1000)

    def ask(prompt):
        engine.forget()
        return engine.ask(prompt).cached

    def attached():
        return [(e["name"], e["tenant"]) for e in node.status()["engines"] if e["namespace"]]

    with subscription as router, client(node) as admin:
        # A subscriber misses what is sent before it has joined.
        eventually(lambda: engine.forget() or router.listen().num_batches, 60)
        assert eventually(attached) == [("first", "blue")]  # before any request
        assert engine.ask(prompt).cached == 0
        (request,) = admin.list_requests()
        assert (request.num_tokens, request.engine) == (1000, "first")
        eventually(lambda: located(admin, "tiny", prompt) == router.hit(prompt) == 896)
        assert located(admin, "tiny", prompt, cache_salt="s") == 0
        engine.ask({"prompt_token_ids": tokens(300, 1), "cache_salt": "s"})
        eventually(lambda: located(admin, "tiny", tokens(300, 1), cache_salt="s") == 256)
        assert eventually(lambda: router.listen().events[1:])[0].extra_keys[0] == ("s",)

        admin.set_mode(pb.MODE_OFF, "first")
        assert (ask(prompt), ask(tokens(300, 2))) == (0, 0)
        admin.set_mode(pb.MODE_SAVE_ONLY, "tiny")
        assert (ask(prompt), ask(tokens(300, 3))) == (0, 0)
        admin.set_mode(pb.MODE_ON)
        eventually(lambda: located(admin, "tiny", tokens(300, 3)) == 256)
        assert (ask(tokens(300, 2)), ask(tokens(300, 3)), ask(prompt)) == (0, 256, 896)
        assert node.count("tokens_missed.switched_off") == 2 * (896 + 256)
        assert node.count("tokens_hit.memory") == 256 + 896

        # From here on the engine is idle whenever the pool changes.
        eventually(lambda: router.hit(prompt) == 896)
        admin.invalidate(model="tiny")
        eventually(lambda: not router.listen().stored[0])
        assert engine.ask(prompt).cached == 0  # its own cache had the pages that it loaded
        eventually(lambda: located(admin, "tiny", prompt) == router.hit(prompt) == 896)
        admin.evict(tenant="blue")
        eventually(lambda: not router.listen().stored[0])
        assert ask(prompt) == 0
        eventually(lambda: router.hit(prompt) == 896)
        hints.check(engine, node, admin)
        node.restart()
        eventually(lambda: not router.listen().stored[0])
        assert eventually(attached) == [("first", "blue")]
