"""Run once, in the process from which engines are forked: an import outlasts a tiny engine."""

import gc
import multiprocessing

import vllm.entrypoints.llm
import vllm.model_executor.models.transformers
import vllm.v1.engine.core
import vllm.v1.worker.cpu_worker  # noqa: F401

# vLLM's own processes fork too. tests/e2e/vllm/test_serve.py has them spawned, as users do.
_fork = multiprocessing.get_context("fork")
multiprocessing.get_context = lambda method=None: _fork
gc.freeze()
