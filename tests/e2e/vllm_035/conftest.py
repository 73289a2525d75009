"""Provide the fixtures of the newest vLLM's tests in vLLM 0.35's environment."""

from tests.e2e.vllm.conftest import model, start  # noqa: F401
