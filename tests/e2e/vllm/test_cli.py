"""Test the real command on text and chat messages that a real `vllm serve` tokenises."""

import json

import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from tests.e2e.vllm.conftest import PATIENT
from tests.support import models
from tests.support.cli import Cli
from tests.support.nodes import eventually
from tests.support.vllm import server
from tests.support.vllm.engine import connector

KEY = "the-engines-key"
HUB_NAME = "acme/tiny-chat"
TEMPLATE = (
    "{% if messages[-1].role == 'system' %}{{ raise_exception('no user message') }}{% endif %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SYSTEM = "Answer in one line.\n" * 14 + "Sé breve."
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Finds. " * 30}}]


def save_chat_model(folder):
    """Save a chat model whose tokenizer maps each byte to one token."""
    models.save(folder, "llama")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.TokenizersBackend(
        tokenizer_object=tokenizer, chat_template=TEMPLATE
    ).save_pretrained(folder)
    return str(folder)


def offline_hub(cache):
    """Put the model in a hub cache, and return the variables that have vLLM look only there."""
    repository, commit = cache / f"models--{HUB_NAME.replace('/', '--')}", "0123abcd" * 5
    save_chat_model(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    return {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}


def test_prompts_are_located_pinned_and_invalidated_by_an_offline_hub_name(
    node, tmp_path, monkeypatch
):
    for option in ("--skip-tokenizer-init", "--served-model-name tiny alias"):
        monkeypatch.setattr(server, "OPTIONS", server.OPTIONS.replace(option, ""))
    env, transfer = offline_hub(tmp_path / "hub"), connector(node.dir, **PATIENT)
    with server.Server(HUB_NAME, transfer, tmp_path / "log", VLLM_API_KEY=KEY, **env) as vllm:
        vllm.wait_until_up()
        url = f"http://127.0.0.1:{vllm.port}/v1"
        cli = Cli(node.dir, ASCEND_STORE_ENGINE_URL=url, VLLM_API_KEY=KEY)

        def post(path, body):
            """Send a request, wait until it is stored, and return the hit that a repeat would get.

            No two requests of this test share a page.
            """
            before = node.status()["pages"]
            data = json.dumps({"model": HUB_NAME, "max_tokens": 1} | body).encode()
            reply = vllm.fetch(f"/v1/{path}", data, {"Authorization": f"Bearer {KEY}"})
            num_tokens = json.loads(reply)["usage"]["prompt_tokens"]
            eventually(lambda: node.status()["pages"] == before + num_tokens // 128, 60)
            return (num_tokens - 1) // 128 * 128

        def hit(*arguments, **options):
            return cli.json("locate", *arguments, **options)["locations"][0]["hit_tokens"]

        post("completions", {"prompt": "Once upon a time. " * 8})
        assert hit("--text", "Once upon a time. " * 8) == 128

        (file := tmp_path / "system.txt").write_text(SYSTEM + "\n", "utf-8-sig", newline="\r\n")
        (rule,) = cli.json("pin", "--text", f"@{file}")["outcome"]["rules"]
        assert rule["pin"]["num_tokens"] == len(f"<system>{SYSTEM}</><user>".encode())
        chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Why? " * 20}]
        post("chat/completions", {"messages": chat})
        assert sum(page["pinned"] for page in cli.json("pages")["pages"]) == 2

        body = {"messages": chat, "tools": TOOLS, "tool_choice": "none", "cache_salt": "s" * 43}
        left = post("chat/completions", body)
        assert hit("--messages", "-", stdin=json.dumps(body)) == left > 512

        keyless = Cli(node.dir, ASCEND_STORE_ENGINE_URL=url, VLLM_API_KEY="")
        assert "set VLLM_API_KEY" in keyless.error("locate", "--text", "a", status=1)

        assert [engine["model"] for engine in node.status()["engines"]] == [HUB_NAME]
        named = ("--messages", json.dumps(body | {"model": HUB_NAME}))
        cli.run("switch", "off", "--engine", HUB_NAME)
        assert hit(*named) == 0
        cli.run("switch", "clear", "--engine", HUB_NAME)
        assert hit(*named) == left
        cli.run("invalidate", "--model", HUB_NAME)
        assert hit(*named) == 0
