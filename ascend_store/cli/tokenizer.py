"""Tokenizes through a vLLM server's `/tokenize`, so the tokens are those of real requests."""

import http.client
import json
import os
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from ascend_store.admin.rpcs.prompts import MAX_TOKENS
from ascend_store.cli.options import Json
from ascend_store.core.errors import SettingsError, StoreError

_TIMEOUT_S = 30
_MAX_REPLY_BYTES = 64 << 20
_TEMPLATE_FIELDS = (
    *("messages", "tools", "documents", "response_format", "reasoning_effort", "chat_template"),
    *("chat_template_kwargs", "add_special_tokens", "add_generation_prompt"),
    "continue_final_message",
)
_NEXT_TURNS = ("a", "\n1")
"""Two different user messages. To find the tokens with which any continuation of a chat starts,
`Tokenizer.chat` renders the chat once with each message appended, and keeps the common prefix.

The second message starts with a newline, in case the template's last token merges with the text
after it. The two results then differ at that token, so it is left out.
"""


class RenderError(StoreError):
    """The server cannot render these messages with its chat template."""


class Tokenizer:
    """A client of one vLLM server. Without a `model`, it uses the first that the server lists."""

    def __init__(self, url: str, model: str) -> None:
        try:
            parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError("expected a URL such as http://127.0.0.1:8000")
            if parts.username is not None:
                raise ValueError("put the API key in VLLM_API_KEY, not in the URL")
        except ValueError as error:
            raise SettingsError(f"--engine-url: {error}") from None
        self._url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
        is_local = parts.hostname in ("127.0.0.1", "::1", "localhost")
        proxies = urllib.request.ProxyHandler({} if is_local else None)
        self._opener = urllib.request.build_opener(proxies)
        self.model: str = model or self._request("/v1/models", None, "data", 0, "id")

    def completion(self, text: str) -> list[int]:
        return self._tokenize({"prompt": text})

    def chat(self, body: Json) -> list[int]:
        """Return the tokens of a chat request, as the server's chat template renders it.

        If the chat ends with a user's or a tool's message, it is rendered as it is. Otherwise, as
        with a system prompt alone, this returns the tokens with which any longer chat would start.
        The template may reject such a chat, or close it with tokens that longer chats lack. So it
        is rendered twice, with two different user messages appended, and the result is the common
        prefix.
        """
        body = {name: body[name] for name in _TEMPLATE_FIELDS if body.get(name) is not None}
        messages = body["messages"]
        if messages[-1]["role"] in ("user", "tool") or body.get("continue_final_message"):
            return self._tokenize(body)
        first, second = (
            self._tokenize(body | {"messages": [*messages, {"role": "user", "content": turn}]})
            for turn in _NEXT_TURNS
        )
        pairs = enumerate(zip(first, second, strict=False))
        return first[: next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))]

    def _tokenize(self, body: Json) -> list[int]:
        tokens = list(self._request("/tokenize", body | {"model": self.model}, "tokens"))
        if len(tokens) > MAX_TOKENS:
            raise SettingsError(
                f"the prompt has {len(tokens):,} tokens: the limit is {MAX_TOKENS:,}"
            )
        return tokens

    def _request(self, path: str, body: Json | None, *keys: str | int) -> Any:
        """POST `body` to the vLLM server, or send a GET if there is no body.

        Return the part of the JSON reply that `keys` lead to, one key for each level of nesting.
        """
        url, data = self._url + path, json.dumps(body).encode() if body else None
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        if key := os.environ.get("VLLM_API_KEY", "").strip():
            if not (key.isascii() and key.isprintable()):
                raise SettingsError("VLLM_API_KEY has characters that a header cannot carry")
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with self._opener.open(request, timeout=_TIMEOUT_S) as reply:
                found = json.loads(reply.read(_MAX_REPLY_BYTES))
            for step in keys:
                found = found[step]
        except urllib.error.HTTPError as error:
            if error.code in (401, 403):
                raise StoreError(f"{url} needs its API key: set VLLM_API_KEY to it") from None
            kind = RenderError if error.code in (400, 500) else StoreError
            raise kind(f"{url} returned {error.code}: {_error_message(error.read(4096))}") from None
        except OSError as error:
            why = error.reason if isinstance(error, urllib.error.URLError) else error
            raise StoreError(f"no engine at {self._url} ({why}): give its --engine-url") from None
        except (ValueError, LookupError, TypeError, http.client.HTTPException):
            raise StoreError(
                f"{url} does not answer like a vLLM server: check --engine-url"
            ) from None
        return found


def _error_message(reply: bytes) -> str:
    try:
        return str(json.loads(reply)["error"]["message"])[:300]
    except (ValueError, LookupError, TypeError):
        return reply[:300].decode(errors="replace")
