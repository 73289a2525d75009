"""Checks request hints through both of vLLM's routes, on an engine that the caller has started."""

from ascend_store.engines.vllm.versions import release
from tests.support.models import tokens
from tests.support.nodes import eventually


def _with_actions(llm, prompt, actions):
    from vllm import SamplingParams
    from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

    actions = [KvHintAction(kind, kind, "1.0", payload) for kind, payload in actions.items()]
    engine, envelope = llm.llm_engine, KvHintsEnvelope("0.1", "message", actions)
    params = SamplingParams(max_tokens=1, detokenize=False)
    engine.add_request("hinted", {"prompt_token_ids": prompt}, params, kv_hints=envelope)
    while engine.has_unfinished_requests():
        engine.step()


def check(engine, node, admin):
    """Check the hints. This needs keeps allowed, the tenant "blue" and blocks of 128 tokens."""

    def ask(prompt, hint, **options):
        engine.forget()
        extra = {"kv_transfer_params": {"ascend_store": hint}}
        return engine.ask(prompt, extra_args=extra, **options)

    def await_counts(**expected):
        def counts():
            every = node.status()["counts"].items()
            return {name.partition(".")[2]: n for name, n in every if name.startswith("hints_")}

        eventually(lambda: counts() == expected)

    def await_pages(num_pages):
        eventually(lambda: admin.evict(tenant="blue") and node.status()["pages"] == num_pages)

    prompt = tokens(250, 11)
    turn = prompt + ask(prompt, {"keep": "10m"}, max_tokens=10).tokens
    await_counts(keep=1)
    await_pages(2)
    stored = node.count("pages_stored")
    assert ask(turn + tokens(200, 12), {"store": False}).cached == 256
    assert ask(turn + tokens(200, 13), {"last_turn": True}).cached == 256
    for hint in ({"keep": "soon"}, {"keep": -1}, [1]):
        assert ask(turn, hint).cached == 256
    for extra in (
        {"kv_transfer_params": {"ascend-store": {"store": False}}},
        {"ascend_store.store": 0},  # as vllm_xargs delivers it
    ):
        engine.ask(turn + tokens(200, 16), extra_args=extra)
        engine.forget()
    counts = {"keep": 1, "no_store": 3, "last_turn": 1, "malformed": 3}
    await_counts(**counts)
    assert node.count("pages_stored") == stored
    assert engine.log().count("a malformed hint") == 2
    await_pages(2)
    if release().name == "0.23":
        return
    lease = {"lease_id": "chat"}
    engine.call(_with_actions, tokens(300, 14), {"cpu.retain": lease, "other.action": {}})
    await_counts(**counts | {"keep": 2})
    await_pages(4)
    actions = {"cpu.release": lease, "ascend_store": {"store": False}}
    engine.call(_with_actions, tokens(300, 15), actions)
    await_counts(**counts | {"keep": 2, "no_store": 4, "release": 1})
    await_pages(2)
    assert node.count("pages_stored") == stored + 2
