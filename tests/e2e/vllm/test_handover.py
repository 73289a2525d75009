"""Test P/D transfer through one node, with the example, real engines and stand-ins."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.error import URLError

import psutil
import pytest
import vllm
from tokenizers import Tokenizer, pre_tokenizers

from ascend_store.core.errors import SettingsError
from tests.e2e.vllm.conftest import PATIENT
from tests.support import models
from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.serving import Http, spare_port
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
from tests.support.vllm.engine import connector
from tests.support.vllm.stand_in import lookups_are_answered

ROOT = Path(__file__).parents[3]


def test_the_example_works_and_so_does_vllms_own_proxy_in_front_of_its_servers(node, tmp_path):
    model = models.save(tmp_path / "llama", "llama")
    words = Tokenizer.from_file(f"{model}/tokenizer.json")
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.save(f"{model}/tokenizer.json")
    settings = PATIENT | {"dir": node.dir, "handover_timeout": 120}
    env = os.environ | {f"ASCEND_STORE_{k.upper()}": str(v) for k, v in settings.items()}
    env["no_proxy"] = "127.0.0.1"

    ports = set()
    while len(ports) < 3:
        ports.add(spare_port())
    prefiller, decoder, proxy = (Http(port, tmp_path / "log") for port in ports)

    with ExitStack() as stack:

        def run(script, *options, **pipes):
            command = [sys.executable, script, *map(str, options)]
            process = stack.enter_context(subprocess.Popen(command, env=env, cwd=ROOT, **pipes))
            stack.callback(process.terminate)
            return process

        options = "--enforce-eager --kv-cache-memory-bytes=67108864 --gpu-memory-utilization=0.1"
        options = ["--model", model, "--keep", "--block-size=128", *options.split()]
        options += ["--ports", prefiller.port, decoder.port]
        example = run("examples/vllm_prefill_decode.py", *options, stdout=subprocess.PIPE)
        first, _, second, _, _ = (
            [int(number) for number in re.findall(rb"\d+", example.stdout.readline())]
            for _ in range(5)
        )
        assert first == [1, 603, 0, 512]
        # Prefill has 512 tokens itself, and decode 896. The page before those was saved long ago.
        assert second[:2] == [2, 910] and second[2] in (256, 384) and second[3] == 0

        folder = Path(vllm.__file__).resolve().parents[1] / "tests/v1/kv_connector/nixl_integration"
        options = ["--host", "127.0.0.1", "--port", proxy.port]
        options += ["--prefiller-hosts", "127.0.0.1", "--prefiller-ports", prefiller.port]
        options += ["--decoder-hosts", "127.0.0.1", "--decoder-ports", decoder.port]
        run(folder / "toy_proxy_server.py", *options)

        def complete(server):
            body = {"prompt": tokens(1000), "temperature": 0, "return_token_ids": True}
            with suppress(URLError):  # the proxy is still starting
                return server.post("/v1/completions", body)["choices"][0]["token_ids"]

        def decoder_hits():
            (said,) = (each for each in node.status()["engines"] if each["role"] == "kv_consumer")
            return said["counts"].get("tokens_hit")

        answer = eventually(lambda: complete(proxy), timeout_s=120)
        eventually(lambda: decoder_hits() == 512 + 896)
        assert complete(prefiller) == answer
        eventually(lambda: not node.status()["promises"])

        # The response has one `kv_transfer_params` for all of a list's prompts and samples.
        prompts = [tokens(length, length) for length in (300, 700, 500, 700)]
        body = {"prompt": prompts, "n": 2, "max_tokens": 4}
        assert len(proxy.post("/v1/completions", body)["choices"]) == 8
        eventually(lambda: decoder_hits() >= 512 + 896 + 256 + 640 + 384)
        eventually(lambda: not node.status()["promises"])
        assert not node.count("promises_lapsed")
    assert example.returncode == 0


def complete_list(llm, prompts, params):
    """Make the requests that the API server makes of one completion call with `n` of 2.

    Return each prompt's `kv_transfer_params` and samples.
    """
    sampling = vllm.SamplingParams(
        n=2,
        top_k=1,
        max_tokens=1 if params == TO_PREFILL else 8,
        ignore_eos=True,
        detokenize=False,
        output_kind=vllm.sampling_params.RequestOutputKind.FINAL_ONLY,
        extra_args={"kv_transfer_params": params},
    )
    for index, prompt in enumerate(prompts):
        llm.llm_engine.add_request(f"cmpl-call-{index}", {"prompt_token_ids": prompt}, sampling)
    results = {}
    while llm.llm_engine.has_unfinished_requests():
        results |= {result.request_id: result for result in llm.llm_engine.step()}
    return [
        (result.kv_transfer_params, [list(output.token_ids) for output in result.outputs])
        for _, result in sorted(results.items())
    ]


def test_every_prompt_of_a_list_is_transferred(start, node, tmp_path):
    producer = start("llama", role="kv_producer", settings=HANDOVER, in_process=False)
    consumer = start("llama", role="kv_consumer", settings=HANDOVER)
    prompts = [tokens(length, length) for length in (300, 900, 600)]
    expected = [own_hit(consumer, prompt, len(prompt) // 128 * 128)[0] for prompt in prompts]

    def num_lookups():
        return sum(node.status()["latencies"]["lookup"]["counts"])

    hold_back(producer, 0, tmp_path)
    with ThreadPoolExecutor() as thread:
        try:
            (handed, _), *_ = producer.call(complete_list, prompts, TO_PREFILL)
            before = num_lookups()
            asked = thread.submit(consumer.call, complete_list, prompts, handed)
            eventually(lambda: num_lookups() >= before + 6)
            assert node.status()["promises"] == 3 and not asked.done()
        finally:
            (tmp_path / "open").touch()
        assert [samples for _, samples in asked.result()] == [[each] * 2 for each in expected]
    eventually(lambda: node.count("tokens_hit") >= 256 + 896 + 512)
    eventually(lambda: not node.status()["promises"])
    assert not [name for name in node.status()["counts"] if "handover" in name or "lapsed" in name]


def test_the_consumer_computes_what_a_producer_killed_in_mid_transfer_never_sent(
    start, node, tmp_path
):
    options = {"in_process": False, "max_num_batched_tokens": 512}
    producer = start("llama", role="kv_producer", settings=HANDOVER, **options)
    hasty = HANDOVER | {"handover_timeout": 4}
    consumer = start("llama", role="kv_consumer", settings=hasty, **options)
    prompt = tokens(1500)
    expected = own_hit(consumer, prompt, 512)

    hold_back(producer, 1, tmp_path)
    handed, _ = prefill(producer, prompt)
    eventually((tmp_path / "held").exists)
    eventually(lambda: node.status()["pages"] == 4 and node.status()["leased_bytes"])
    family = psutil.Process(producer.process.pid)
    with ThreadPoolExecutor() as thread:
        answer = thread.submit(consumer.ask, prompt, extra_args=handed)
        for process in [family, *family.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        assert answer.result()[1:] == expected
    eventually(lambda: node.count("tokens_missed.handover_late") == 1408 - 512)
    assert node.count("tokens_hit") == 512
    eventually(lambda: not (node.status()["leased_bytes"] or node.status()["promises"]))
    eventually(lambda: node.status()["pages"] == 11)  # the consumer has filled in the rest


@pytest.fixture
def side(stand_in, nodes):
    def side(role, groups, settings=None, **options):
        transfer = connector(nodes.dir, role, **PATIENT | HANDOVER | (settings or {}))
        return stand_in(groups, transfer=transfer, **options)

    return side


@pytest.mark.parametrize("kind", ["dense", "window", "mamba", "drafter"])
def test_every_byte_is_transferred_and_the_next_turn_hits_on_the_answer(
    side, node, gate, model, kind
):
    options = {"ranks": 2, "overlap": True, "drafter": kind == "drafter" and model("llama")}
    producer = side("kv_producer", cases()[kind], **options)
    consumer = side("kv_consumer", cases()[kind], **options)
    opened = gate(producer.workers[1], "save")
    for length in (17, 600, 768, 1281):
        opened.clear()
        prompt = tokens(length, length)
        params = finish(producer, add(producer, prompt, TO_PREFILL)).reply
        waiting = add(consumer, prompt, params, 150)
        finish(consumer, add(consumer, tokens(40), {"do_remote_prefill": False}, 5))
        assert waiting.status.name == "WAITING" and node.status()["promises"] == 1
        opened.set()
        producer.run()
        assert finish(consumer, waiting).cached == (length - 1) // 16 * 16
        consumer.run()
        eventually(lambda: not node.status()["promises"])

        turn = [*waiting.all_token_ids, *tokens(20)]
        assert producer.ask(turn).cached >= (length + 149) // 16 * 16 - 16 * (kind == "drafter")
    assert not [name for name in node.status()["counts"] if "dropped" in name or "lapsed" in name]
    for engine in (producer, consumer):
        engine.assert_nothing_held()


@pytest.mark.parametrize("kind", ["dense", "mamba"])
@pytest.mark.parametrize("on_load_failure", ["recompute", "fail"])
@pytest.mark.parametrize("tail", [0, 100], ids=["one prompt", "one prefix"])
def test_a_burst_on_the_decode_side_shares_its_load(side, node, kind, on_load_failure, tail):
    producer = side("kv_producer", cases()[kind], overlap=True)
    settings = {"on_load_failure": on_load_failure}
    consumer = side("kv_consumer", cases()[kind], settings, overlap=True)
    assert consumer.scheduler.connector._scheduler.store.reserve_hits == (on_load_failure == "fail")
    consumer.ask([1, 2, 3], 1)  # this waits for the digest of the weights
    prompts = [tokens(600) + tokens(tail, seed + 1) for seed in range(8)]
    replies = [finish(producer, add(producer, prompt, TO_PREFILL)).reply for prompt in prompts]
    producer.run()
    requests = [add(consumer, *each, 4) for each in zip(prompts, replies, strict=True)]
    lookups_are_answered(node)
    end = (600 + tail - 1) // 16 * 16
    assert [finish(consumer, request).cached for request in requests] == [end] * 8
    consumer.run()
    consumer.assert_nothing_held()
    eventually(lambda: not (node.status()["promises"] or node.status()["leased_bytes"]))
    # Each prompt's own Mamba state lies beyond the common prefix, so no load brings another's.
    num_shared = 0 if tail and kind == "mamba" else 592
    eventually(lambda: node.count("tokens_hit") >= num_shared + 8 * (end - num_shared))
    assert node.count("tokens_hit") == num_shared + 8 * (end - num_shared)


def test_each_step_renews_the_hold_on_a_lists_first_prompt_while_its_second_runs(
    side, node, monkeypatch
):
    producer = side("kv_producer", cases()["dense"])
    handovers, renewed = producer.scheduler.connector._scheduler.features._disagg._transfers, []
    monkeypatch.setattr(handovers.pool, "renew_hold", lambda *renewal: renewed.append(renewal))
    first = add(producer, tokens(300), TO_PREFILL, request_id="cmpl-call-0")
    add(producer, tokens(600, 1), TO_PREFILL, 1000, "cmpl-call-1")
    receipt = finish(producer, first).reply["ascend_store_handover"]
    handovers.clock = lambda: time.monotonic() + 150
    producer.turn()
    assert renewed == [(f"prompt/{receipt['name']}#{receipt['batch']}", 300)]


def test_an_engine_that_only_waits_makes_few_steps_and_an_abort_frees_the_pages(side, node, gate):
    producer = side("kv_producer", cases()["dense"])
    consumer = side("kv_consumer", cases()["dense"])
    gate(producer.workers[0], "save")
    params = finish(producer, add(producer, tokens(600), TO_PREFILL)).reply
    waiting, started = add(consumer, tokens(600), params), time.monotonic()
    for _ in range(100):
        consumer.post_step(consumer.step_fn()[1])
    assert time.monotonic() - started > 0.2  # a slow machine only makes this longer
    consumer.abort(waiting)
    consumer.run()
    eventually(lambda: not node.status()["promises"])
    consumer.assert_nothing_held()


def test_a_producer_in_another_namespace_is_reported_and_not_waited_for(side, node, said):
    producer = side("kv_producer", cases()["dense"], {"cache_prefix": "other"})
    consumer = side("kv_consumer", cases()["dense"])
    params = finish(producer, add(producer, tokens(600), TO_PREFILL)).reply
    assert finish(consumer, add(consumer, tokens(600), params)).cached == 0
    eventually(lambda: node.count("tokens_missed.other_namespace") == 592)
    assert "no request can be transferred from namespace" in said()
    eventually(lambda: not node.status()["promises"])


def test_a_multi_connector_is_refused(stand_in, nodes):
    child = connector(nodes.dir, "kv_producer", **HANDOVER)
    transfer = {"kv_connector": "MultiConnector", "kv_role": "kv_producer"}
    with pytest.raises(SettingsError, match="'handover' is refused in a MultiConnector"):
        stand_in(
            cases()["dense"],
            transfer=transfer | {"kv_connector_extra_config": {"connectors": [child]}},
        )
