"""Measures a P/D transfer between real SGLang servers on one host, against `mooncake_tcp`."""

from contextlib import ExitStack, closing
from functools import partial

from benchmarks.measure import Row, medians, memcpy, seconds
from tests.support import models
from tests.support.hosts import need_only_loopback
from tests.support.nodes import Nodes
from tests.support.serving import spare_port
from tests.support.sglang.pair import Pair, options
from tests.support.sglang.server import Server, import_on_cpu

# Llama-2-7B's cache in float32. On the CPU, attention over a longer prompt would hide the copies.
SHAPE = models.WIDE | {"num_attention_heads": 32, "num_key_value_heads": 32}
TOKENS, KV_BYTES = 256, 256 << 20


def first_token_s(pair, prompt):
    """Return the TTFT. Prefill has the prompt cached, so it computes one page and sends all."""
    return seconds(pair.generate, prompt, 1)


def run(folder):
    need_only_loopback()
    import_on_cpu()
    model = models.save(folder / "wide", "llama", **SHAPE)
    prompt, size = models.tokens(TOKENS), ("--max-total-tokens", 4 * TOKENS)
    with ExitStack() as stack:
        nodes = stack.enter_context(Nodes(folder / "pool"))
        nodes.serve(memory="512MiB")

        def start(name, *given):
            server = Server(
                model, folder / f"{name}.log", *size, *given, ASCEND_STORE_DIR=str(nodes.dir)
            )
            return stack.enter_context(closing(server)).wait_until_up()

        pairs = {}
        for backend in ("ascend_store", "mooncake_tcp"):
            port, modes = spare_port(), ("prefill", "decode")
            servers = [start(f"{backend} {mode}", *options(mode, port, backend)) for mode in modes]
            pairs[backend] = Pair(*servers, port)
        alone = start("alone")
        expected = alone.generate(prompt)["output_ids"]
        for pair in pairs.values():
            assert pair.generate(prompt)["output_ids"] == expected
        times = medians(
            21,
            memcpy=memcpy(KV_BYTES),
            alone=lambda: seconds(alone.generate, prompt, 1),
            **{name: partial(first_token_s, pair, prompt) for name, pair in pairs.items()},
        )
    ratio = times["ascend_store"] / times["mooncake_tcp"]
    yield Row("SGLang, one server's time to first token", times["alone"] * 1000, "ms")
    yield Row("SGLang, a pair's time to first token", ratio, "x mooncake_tcp", at_most=1)
    for name in pairs:
        added = (times[name] - times["alone"]) / times["memcpy"]
        yield Row(f"SGLang, what the hand-over adds: {name}", added, "x memcpy")
