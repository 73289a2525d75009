"""From a prompt's options to the API's `PromptOptions`."""

from contextlib import suppress

from ascend_store.cli import inputs
from ascend_store.cli.options import Json, PromptOptions, TextFormat
from ascend_store.cli.remote import Remote
from ascend_store.cli.render.output import warn
from ascend_store.cli.tokenizer import RefusedError, Tokenizer
from ascend_store.core.errors import SettingsError


def resolve(given: PromptOptions, remote: Remote) -> Json:
    if len(given.forms) != 1:
        found = f", not {' and '.join(given.forms)}" if given.forms else ""
        raise SettingsError(f"give one of --request, --text, --messages, --tokens, --hashes{found}")
    if given.text_is and given.text is None:
        raise SettingsError("--as goes with --text")
    prompt: Json = {"model": given.model, "namespace": given.namespace, "tenant": given.tenant}
    prompt["cache_salt"] = given.cache_salt
    if given.tokens is not None:
        return prompt | {"token_ids": inputs.tokens(given.tokens)}
    if given.hashes is not None:
        return prompt | {"block_hashes": inputs.hashes(given.hashes)}
    if given.messages is not None:
        body = inputs.chat(given.messages)
        engine = Tokenizer(given.engine_url, given.model or body.get("model") or "")
        prompt["cache_salt"] = given.cache_salt or body.get("cache_salt") or ""
        return prompt | {"model": engine.model, "token_ids": engine.chat(body)}
    if given.text is None:
        return prompt | {"request_id": given.request}
    text = inputs.text("--text", given.text)
    engine = Tokenizer(given.engine_url, given.model)
    prompt["model"] = engine.model
    if given.text_is:
        return prompt | {"token_ids": _render(engine, text, given.text_is)}
    return _best_reading(engine, text, prompt, remote)


def _render(engine: Tokenizer, text: str, text_is: TextFormat) -> list[int]:
    if text_is is TextFormat.COMPLETION:
        return engine.completion(text)
    return engine.chat({"messages": [{"role": text_is.value, "content": text}]})


def _best_reading(engine: Tokenizer, text: str, prompt: Json, remote: Remote) -> Json:
    """That with the longest hit. With none, a system message if the model has a template."""
    readings = {TextFormat.COMPLETION: engine.completion(text)}
    for text_is in (TextFormat.USER, TextFormat.SYSTEM):
        with suppress(RefusedError):
            readings[text_is] = _render(engine, text, text_is)

    def hit(text_is: TextFormat) -> int:
        found = remote.call("Locate", prompt=prompt | {"token_ids": readings[text_is]})
        return int(max((each["hit_tokens"] for each in found["locations"]), default=0))

    best = max((text_is for text_is in TextFormat if readings.get(text_is)), key=hit)
    what = "a completion's prompt" if best is TextFormat.COMPLETION else f"a {best} message"
    warn(f"took the text as {what}, of {len(readings[best]):,} tokens; --as says otherwise")
    return prompt | {"token_ids": readings[best]}
