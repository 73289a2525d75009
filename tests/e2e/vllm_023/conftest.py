"""Provide the fixtures of the newest vLLM's tests in vLLM 0.23's environment."""

from vllm.model_executor.models import registry

from tests.e2e.vllm.conftest import model, start  # noqa: F401

registry._run_in_subprocess = lambda function: function()  # as in the engines
