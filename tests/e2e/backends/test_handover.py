"""Test P/D transfer between two hosts, through a real Redis."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.vllm.conftest import gate
from tests.support import models
from tests.support.backends.cluster import cluster
from tests.support.backends.two_hosts import PATIENT, folder, hosts, start
from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.vllm.disagg import (
    HANDOVER,
    TO_PREFILL,
    add,
    cases,
    finish,
    hold_back,
    own_hit,
    prefill,
)
from tests.support.vllm.engine import ENVIRONMENT, connector

__all__ = ["folder", "gate", "hosts", "start"]  # fixtures

ROUNDING = 0.12
"""Two ranks add up in another order than one does, and the CPU's GDN has only bf16."""


def test_a_mamba_model_transfers_from_tp_2_to_tp_1_and_its_next_turn_hits_in_reverse(
    start, hosts, folder
):
    # Rounding can tip a router's choice of experts, so every token gets them all.
    model = models.save(folder / "model", "qwen3next", num_experts=2)
    with cluster("redis", hosts, folder) as running:
        near, far = running.nodes

        def engine(host, role, **options):
            transfer = connector(running.nodes[host].dir, role, **PATIENT | HANDOVER)
            return start(model, hosts[host], transfer, block_size=256, **options)

        producer = engine(0, "kv_producer", tensor_parallel_size=2, in_process=False)
        consumer = engine(1, "kv_consumer")
        prompt = tokens(514)  # The prompt ends just after the hit, where a wrong state shows.
        _, logprobs, _ = own_hit(producer, prompt, 512)

        hold_back(producer, 0, folder)
        handed, _ = prefill(producer, prompt)
        with ThreadPoolExecutor() as thread:
            asked = thread.submit(consumer.ask, prompt, max_tokens=270, extra_args=handed)
            try:
                eventually((folder / "held").exists)
                assert near.status()["promises"] == 1 and not asked.done()
            finally:
                (folder / "open").touch()
            answer = asked.result()
        eventually(lambda: far.count("tokens_hit.backend") == 512)
        assert answer.logprobs[0] == pytest.approx(logprobs[0], abs=ROUNDING)
        eventually(lambda: not near.status()["promises"])
        assert not near.count("promises_lapsed")

        running.settled()
        turn = producer.ask(prompt + answer.tokens[:256], max_tokens=1)
        assert turn.cached == 768
        assert turn.logprobs[0] == pytest.approx(answer.logprobs[256], abs=ROUNDING)
        eventually(lambda: near.count("tokens_hit.backend") == 256)


@pytest.fixture
def running(hosts, folder):
    with cluster("redis", hosts, folder) as running:
        yield running


@pytest.fixture
def stand_ins(running, folder, monkeypatch):
    """Provide a function that starts a prefill engine and a decode engine on two hosts."""
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    from tests.support.vllm.stand_in import StandIn

    model, engines = models.save(folder / "model", "llama"), []

    def stand_ins(**settings):
        for node, role in zip(running.nodes, ("kv_producer", "kv_consumer"), strict=True):
            transfer = connector(node.dir, role, **PATIENT | HANDOVER | settings)
            engines.append(StandIn(model, transfer, cases()["mamba"]))
        return engines

    yield stand_ins
    for engine in engines:
        engine.shutdown()


def test_pd_transfer_works_with_direct_transfer(running, stand_ins):
    direct = {"transfer": "direct", "backend": running.servers.url, "staging_memory": "16MiB"}
    producer, consumer = stand_ins(**direct)
    waiting = add(consumer, tokens(600), {"do_remote_prefill": True}, 20)
    for _ in range(10):
        consumer.turn()
    finish(producer, add(producer, tokens(600), TO_PREFILL))
    assert finish(consumer, waiting).cached == 592
    assert [node.status()["pages"] for node in running.nodes] == [0, 0]


def test_every_prompt_of_a_list_reaches_the_other_host(running, stand_ins, gate):
    producer, consumer = stand_ins()
    prompts = {f"cmpl-call-{i}": tokens(length, i) for i, length in enumerate((900, 300, 600))}
    opened = gate(producer.workers[0], "save")
    made = [add(producer, prompt, TO_PREFILL, 1, name) for name, prompt in prompts.items()]
    params, *_ = (finish(producer, request).reply for request in made)
    waiting = [add(consumer, prompt, params, 5, name) for name, prompt in prompts.items()]
    finish(consumer, add(consumer, tokens(40), {"do_remote_prefill": False}, 5))
    assert {request.status.name for request in waiting} == {"WAITING"}
    opened.set()
    producer.run()
    assert [finish(consumer, request).cached for request in waiting] == [896, 288, 592]
    near = running.nodes[0]
    eventually(lambda: not near.status()["promises"])
    assert not near.count("promises_lapsed")
