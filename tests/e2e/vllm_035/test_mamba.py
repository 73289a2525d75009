"""Real vLLM 0.35 lays a Mamba layer's states out in another way than later releases."""

import pytest

from tests.support.vllm.hit_checks import check_layouts_share_pages


@pytest.mark.parametrize("name", ["granite", "qwen3next"])
def test_each_layout_reads_the_states_that_each_wrote(start, node, name):
    check_layouts_share_pages(start, node, name)
