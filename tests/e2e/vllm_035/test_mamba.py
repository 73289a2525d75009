"""Real vLLM 0.35 lays a Mamba layer's states out in another way than later releases."""

import pytest

from tests.e2e.vllm import test_layouts


@pytest.mark.parametrize("name", ["granite", "qwen3next"])
def test_each_layout_reads_the_states_that_each_wrote(start, node, name):
    test_layouts.test_w10_each_layout_reads_what_each_wrote(start, node, name)
