"""The fixtures of vLLM's tests, in an environment with real vllm-ascend over the NPU's stand-in."""

from tests.e2e.vllm.conftest import model, start  # noqa: F401
