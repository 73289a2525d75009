"""Prefill hands over to decode on another host, through a real Redis."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import models
from tests.e2e.backends.cluster import cluster
from tests.e2e.backends.test_two_hosts import PATIENT, folder, hosts, start  # noqa: F401
from tests.e2e.vllm.engine import ENVIRONMENT, connector
from tests.e2e.vllm.test_handover import (
    HANDOVER,
    TO_PREFILL,
    add,
    cases,
    finish,
    hold_back,
    own_hit,
    prefill,
)
from tests.models import tokens
from tests.nodes import eventually

ROUNDING = 0.12
"""Two ranks add up in another order than one does, and the CPU's GDN has only bf16."""


def test_w10_a_mamba_model_from_tp_2_to_tp_1_and_the_next_turn_back(start, hosts, folder):  # noqa: F811
    # Rounding can tip a router's choice of experts, so every token gets them all.
    model = models.save(folder / "model", "qwen3next", num_experts=2)
    with cluster("redis", hosts, folder) as running:
        near, far = running.nodes

        def engine(host, role, **options):
            transfer = connector(running.nodes[host].dir, role, **PATIENT | HANDOVER)
            return start(model, hosts[host], transfer, block_size=256, **options)

        producer = engine(0, "kv_producer", tensor_parallel_size=2, in_process=False)
        consumer = engine(1, "kv_consumer")
        prompt = tokens(514)  # close behind the hit, where a wrong state shows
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


def test_with_direct_transfer(hosts, folder, monkeypatch):  # noqa: F811
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    from tests.e2e.vllm.stand_in import StandIn

    model = models.save(folder / "model", "llama")
    with cluster("redis", hosts, folder) as running:
        direct = {"transfer": "direct", "backend": running.servers.url, "staging_memory": "16MiB"}
        producer, consumer = (
            StandIn(
                model, connector(node.dir, role, **PATIENT | HANDOVER | direct), cases()["mamba"]
            )
            for node, role in zip(running.nodes, ("kv_producer", "kv_consumer"), strict=True)
        )
        try:
            waiting = add(consumer, tokens(600), {"do_remote_prefill": True}, 20)
            for _ in range(10):
                consumer.turn()
            finish(producer, add(producer, tokens(600), TO_PREFILL))
            assert finish(consumer, waiting).cached == 592
            assert [node.status()["pages"] for node in running.nodes] == [0, 0]
        finally:
            producer.shutdown()
            consumer.shutdown()
