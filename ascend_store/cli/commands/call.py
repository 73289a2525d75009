"""Calls one RPC and prints its response, which is all that most commands do."""

from typing import Any

from ascend_store.cli.options import Json, PromptOptions, TargetOptions


def call_and_print(
    target: TargetOptions, view: str, rpc: str, prompt: PromptOptions | None = None, **fields: Any
) -> Json:
    """Call `rpc` with `fields` and the prompt, print the response, and return it.

    `view` names the function of `render.views` that prints the response as text. It is a name so
    that commands need not import Rich, which would slow `--help`.
    """
    from ascend_store.cli import prompts, remote
    from ascend_store.cli.render import output, views

    node = remote.Remote(target)
    if prompt:
        fields["prompt"] = prompts.resolve(prompt, node)
    answer = node.call(rpc, **fields)
    output.finish(answer, target.as_json, getattr(views, view))
    return answer
