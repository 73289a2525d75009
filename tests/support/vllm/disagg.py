"""Helpers for tests of P/D transfer between vLLM engines."""

import time

import vllm

from tests.support.nodes import eventually
from tests.support.vllm.engine import device_class

HANDOVER = {"handover": True, "handover_timeout": 300, "transfer_timeout": 120}
TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None}
UNPOOLED = {"kv_transfer_params": {"ascend_store": {"store": False}, "do_remote_prefill": False}}


def prefill(engine, prompt):
    """Prefill a prompt. Return what a proxy would add to the decode request, and the hit."""

    def generate(llm, prompt, params):
        sampling = vllm.SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": params})
        (result,) = llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
        return {"kv_transfer_params": result.kv_transfer_params}, result.num_cached_tokens

    return engine.call(generate, prompt, TO_PREFILL)


def own_hit(engine, prompt, num_hit, **options):
    """Return the answer after a hit of `num_hit` tokens in the engine's own cache.

    Nothing is left in that cache or in the pool.
    """
    engine.ask(prompt[: num_hit + 1], max_tokens=1, extra_args=UNPOOLED)
    answer = engine.ask(prompt, extra_args=UNPOOLED, **options)
    assert answer.cached == num_hit
    engine.forget()
    return answer[1:]


def hold_saves(worker, num_free, folder):
    """Make each save after the first `num_free` create the file `held`, and wait for `open`."""
    device, copies = device_class(), []

    def save(self, *args, save=device.save):
        copies.append(None)
        if len(copies) > num_free:
            (folder / "held").touch()
            while not (folder / "open").exists():
                time.sleep(0.01)
        save(self, *args)

    device.save = save


def hold_back(engine, num_free, folder):
    engine.call(lambda llm: llm.collective_rpc(hold_saves, args=(num_free, folder)))


def add(engine, prompt, params, max_tokens=1, request_id=None):
    """Add a request. The `kv_transfer_params` of its response will be left in its `reply`."""
    sampling = vllm.SamplingParams(
        max_tokens=max_tokens, ignore_eos=True, extra_args={"kv_transfer_params": params}
    )
    return engine.add(prompt, request_id=request_id, params=sampling)


def finish(engine, request):
    eventually(lambda: engine.turn() or request.is_finished(), timeout_s=120)
    return request


def cases():
    from tests.support.vllm.stand_in import DRAFT, full, mamba, window

    return {
        "dense": [full()],
        "window": [full(), window(64)],
        "mamba": [full(), mamba()],
        "drafter": [full(layers=("a", DRAFT)), mamba()],
    }
