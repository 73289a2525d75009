"""Imports vLLM once in the fork server, since that takes longer than a tiny engine's test."""

import gc
import importlib
import multiprocessing
import os

import vllm.entrypoints.llm
from vllm.model_executor.models import registry
from vllm.platforms import current_platform

# vLLM's own processes fork too. tests/e2e/vllm/test_serve.py has them spawned, as users do.
_fork = multiprocessing.get_context("fork")
multiprocessing.get_context = lambda method=None: _fork
# It would import all of vLLM again, in a new process, to look at a model's class.
registry._run_in_subprocess = lambda function: function()


def preload_for_the_cpu():
    import vllm.lora.punica_wrapper.utils
    import vllm.model_executor.models.transformers
    import vllm.v1.engine.core
    import vllm.v1.worker.cpu_worker

    if vllm.__version__.startswith("0.23."):
        # With a drafter, the sampler's warm-up passes a CPU kernel an argument that it lacks.
        vllm.v1.worker.cpu_worker.CPUModelRunner._dummy_sampler_run = lambda runner, states: None
        # This was imported before the CPU worker replaced it.
        vllm.lora.punica_wrapper.utils.async_tensor_h2d = vllm.utils.torch_utils.async_tensor_h2d

    platform = type(current_platform)
    update_config = platform.check_and_update_config

    def keep_async_scheduling(config):
        """Keep async scheduling if a test asks for it. Only the CPU platform turns it off."""
        was_on = config.scheduler_config.async_scheduling
        update_config(config)
        if os.environ.get("TEST_ASYNC_SCHEDULING"):
            config.scheduler_config.async_scheduling = was_on

    platform.check_and_update_config = staticmethod(keep_async_scheduling)


def preload_for_ascend():
    """Import vllm-ascend in an engine's order: the platform's patches, then the worker."""
    current_platform.pre_register_and_update()
    vllm.plugins.load_general_plugins()
    importlib.import_module("vllm_ascend.worker.worker")


def preload_what_a_start_would():
    """Do the work that takes most of a tiny engine's start, and is the same for every engine."""
    from transformers import conversion_mapping

    place = "openai" if vllm.__version__.startswith("0.23.") else "common"
    importlib.import_module(f"vllm.entrypoints.{place}.cli_args")
    importlib.import_module("compressed_tensors")
    importlib.import_module("transformers.models.llama.modeling_llama")
    conversion_mapping.get_checkpoint_conversion_mapping("llama")


if current_platform.is_cpu():
    preload_for_the_cpu()
else:
    preload_for_ascend()
preload_what_a_start_would()
gc.freeze()
