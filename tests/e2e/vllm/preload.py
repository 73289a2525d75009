"""Run once, in the process from which engines are forked: an import outlasts a tiny engine."""

import gc
import multiprocessing

import vllm.entrypoints.llm
import vllm.lora.punica_wrapper.utils
import vllm.model_executor.models.transformers
import vllm.v1.engine.core
import vllm.v1.worker.cpu_worker
from vllm.model_executor.models import registry

# vLLM's own processes fork too. tests/e2e/vllm/test_serve.py has them spawned, as users do.
_fork = multiprocessing.get_context("fork")
multiprocessing.get_context = lambda method=None: _fork
# It would import all of vLLM again, in a new process, to look at a model's class.
registry._run_in_subprocess = lambda function: function()
if vllm.__version__.startswith("0.23."):
    # With a drafter, the sampler's warm-up passes a CPU kernel an argument that it lacks.
    vllm.v1.worker.cpu_worker.CPUModelRunner._dummy_sampler_run = lambda runner, states: None
    # This was imported before the CPU worker replaced it.
    vllm.lora.punica_wrapper.utils.async_tensor_h2d = vllm.utils.torch_utils.async_tensor_h2d
gc.freeze()
