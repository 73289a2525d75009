"""Real vLLM engines, each in a process of its own.

They run on the CPU, unless TEST_ON_GPU is set. Where vllm-ascend is installed, they run on that,
over the stand-in for the NPU in tests/support/npu_on_cpu.
"""

import ctypes
import multiprocessing
import os
import traceback
from contextlib import suppress
from importlib.util import find_spec
from typing import NamedTuple

import cloudpickle
import psutil

ON_GPU = bool(os.environ.get("TEST_ON_GPU"))
ON_ASCEND = find_spec("vllm_ascend") is not None
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # several engines share a few cores
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # tests send functions to workers
}
DEFAULTS = {
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_model_len": 4096,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 2048,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.1,
}
WORKER_IN_CORE = {
    "in_process": False,
    "distributed_executor_backend": "vllm.v1.executor.uniproc_executor.UniProcExecutor",
}
"""The options that run the worker in the engine core's process, as on one GPU. On a CPU, vLLM would
replace `uni` with a worker process, which spins for a second after each step.
"""
EXECUTORS = {
    "uni": {"in_process": False} if ON_GPU or ON_ASCEND else WORKER_IN_CORE,
    "mp": {"in_process": False, "distributed_executor_backend": "mp"},
}
"""The two ways in which a server runs its workers: on one device, and on several."""

if ON_ASCEND:
    DEFAULTS["dtype"] = "float16"  # in bfloat16, rounding alone changes a random model's tokens
    DEFAULTS["additional_config"] = {"enable_cpu_binding": False}  # which asks npu-smi
    DEFAULTS["gpu_memory_utilization"] = 0.2
if ON_GPU:
    del ENVIRONMENT["TORCHDYNAMO_DISABLE"]
    ENVIRONMENT["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # CUDA does not survive a fork
    DEFAULTS["block_size"] = 128  # the CPU's default, which the tests' counts assume
    # CUDA graphs, without a run of torch.compile for each of many engines.
    DEFAULTS["enforce_eager"] = False
    DEFAULTS["compilation_config"] = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    _context = multiprocessing.get_context("spawn")
else:
    _context = multiprocessing.get_context("forkserver")
    _context.set_forkserver_preload(["tests.support.vllm.preload"])


class Answer(NamedTuple):
    cached: int
    tokens: list
    logprobs: list
    prompt_logprobs: list | None = None


class EngineError(Exception):
    pass


def connector(folder, role="kv_both", **settings):
    extra = {"dir": str(folder), **settings}
    return {
        "kv_connector": "AscendPoolConnector",
        "kv_role": role,
        "kv_connector_extra_config": extra,
    }


class Engine:
    def __init__(
        self, model, transfer=None, in_process=True, env=None, log=None, network=None, **arguments
    ):
        """Start an engine in the background.

        `transfer` is its `kv_transfer_config`, and `network` is the file of a network namespace.
        """
        os.environ.update(ENVIRONMENT)
        env = {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(not in_process)), **(env or {})}
        arguments = {**DEFAULTS, "model": model, "kv_transfer_config": transfer, **arguments}
        need_gpus(
            arguments.get("tensor_parallel_size", 1) * arguments.get("pipeline_parallel_size", 1)
        )
        self._log = log
        self._pipe, theirs = _context.Pipe()
        self.process = _context.Process(target=_serve, args=(theirs, env, log, network, arguments))
        self.process.start()
        theirs.close()

    def call(self, function, *args):
        """Run `function(llm, *args)` in the engine's process."""
        self._pipe.send_bytes(cloudpickle.dumps((function, args)))
        error, result = self._pipe.recv()
        if error:
            raise EngineError(error)
        return result

    def ask(self, prompt, **options):
        return self.ask_all([prompt], **options)[0]

    def ask_all(self, prompts, max_tokens=8, lora=None, **sampling):
        return self.call(_generate, prompts, max_tokens, lora, sampling)

    def forget(self):
        """Empty the engine's own cache, so that the next hit can only come from the pool."""
        assert self.call(lambda llm: llm.reset_prefix_cache())

    def log(self):
        self.call(lambda llm: None)
        return self._log.read_text()

    def processes(self):
        """Return the engine's own process, and then the processes that vLLM has started."""
        own = psutil.Process(self.process.pid)
        return [own, *own.children(recursive=True)]

    def kill(self):
        """Kill all the engine's processes at once, so that none sees another exit.

        A call that is in progress fails.
        """
        with suppress(psutil.NoSuchProcess):
            processes = self.processes()
            for end in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        end(process)
        self.process.join()

    def close(self):
        self._pipe.close()
        self.process.join(60)
        if self.process.is_alive():
            self.process.kill()
            raise EngineError("the engine did not shut down")


def need_gpus(count):
    if ON_GPU:
        import pytest
        import torch

        if count > torch.cuda.device_count():
            pytest.skip(f"needs {count} GPUs")


def device_class():
    """Return the class of the device that copies blocks. Call this in a worker's process."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    return type(get_kv_transfer_group()._worker._cache.device)


def _generate(llm, prompts, max_tokens, lora, sampling):
    from vllm import SamplingParams

    params = SamplingParams(
        temperature=0,
        max_tokens=max_tokens,
        ignore_eos=True,
        detokenize=False,
        logprobs=1,
        **sampling,
    )
    prompts = [p if isinstance(p, dict) else {"prompt_token_ids": p} for p in prompts]
    answers = []
    for result in llm.generate(prompts, params, lora_request=lora, use_tqdm=False):
        output = result.outputs[0]
        assert output.finish_reason == "length"
        scored = result.prompt_logprobs
        answers.append(
            Answer(
                result.num_cached_tokens,
                list(output.token_ids),
                [
                    step[token].logprob
                    for token, step in zip(output.token_ids, output.logprobs, strict=True)
                ],
                scored and [{t: p.logprob for t, p in step.items()} for step in scored[1:]],
            )
        )
    return answers


def _serve(pipe, env, log, network, arguments):
    if network is not None:
        assert ctypes.CDLL(None).setns(os.open(network, os.O_RDONLY), 0) == 0
    for name, value in env.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value
    if log is not None:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
    from vllm import LLM

    llm = failure = None
    try:
        llm = LLM(**arguments)
    except Exception:
        failure = traceback.format_exc()
    while True:
        try:
            function, args = cloudpickle.loads(pipe.recv_bytes())
        except EOFError:
            break
        try:
            pipe.send((failure, None if failure else function(llm, *args)))
        except Exception:
            pipe.send((traceback.format_exc(), None))
    if llm is not None:
        llm.llm_engine.engine_core.shutdown()
