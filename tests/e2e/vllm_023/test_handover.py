from concurrent.futures import ThreadPoolExecutor

from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.vllm.disagg import HANDOVER, hold_back, own_hit, prefill


def test_prefill_transfers_its_kv_to_decode(start, node, tmp_path):
    producer = start("llama", role="kv_producer", settings=HANDOVER, in_process=False)
    consumer = start("llama", role="kv_consumer", settings=HANDOVER)
    expected = own_hit(consumer, tokens(1000), 896)
    hold_back(producer, 0, tmp_path)
    handed, _ = prefill(producer, tokens(1000))
    with ThreadPoolExecutor() as thread:
        answer = thread.submit(consumer.ask, tokens(1000), extra_args=handed)
        try:
            eventually((tmp_path / "held").exists)
            assert not answer.done()
        finally:
            (tmp_path / "open").touch()
        assert answer.result()[1:] == expected
    eventually(lambda: node.count("tokens_hit") == 896 and not node.status()["promises"])
