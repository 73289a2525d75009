"""Provide the vLLM tests' fixtures, for real vllm-ascend on a stand-in for the NPU."""

from tests.e2e.vllm.conftest import model, start  # noqa: F401
