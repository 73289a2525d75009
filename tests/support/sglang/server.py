"""Real SGLang servers on the CPU, on loopback."""

import multiprocessing
import os
import pkgutil
import runpy
import shutil
import signal
import string
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import TokenizersBackend

from tests.support import models
from tests.support.serving import Http, spare_port

ON_CPU = Path(__file__).with_name("on_cpu")
_ADMIN_KEY = "test"
"""SGLang updates weights only for a client that has the server's admin key."""
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([str(ON_CPU), *filter(None, [os.environ.get("PYTHONPATH")])]),
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),  # for ninja
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONWARNINGS": "ignore",
}
OPTIONS = (
    "--host 127.0.0.1 --device cpu --attention-backend torch_native --dtype float32 "
    "--page-size 16 --max-total-tokens 4096 --context-length 2048 --max-running-requests 4 "
    "--mem-fraction-static 0.5 --grammar-backend none "
    "--sleep-on-idle --enable-metrics"
)
HICACHE = (
    "--enable-hierarchical-cache --hicache-ratio 2 --hicache-write-policy write_through "
    "--hicache-io-backend direct --hicache-mem-layout page_first_direct "
    "--hicache-storage-prefetch-policy wait_complete"
)
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "mscale": 1.0}
_YARN |= {"mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}
_CONVOLUTIONS = ["conv", "full_attention", "conv", "conv"]
_LFM2 = {"block_auto_adjust_ff_dim": False, "conv_L_cache": 8}
STATES = ("--page-size", "1", "--max-mamba-cache-size", "32")
"""The options for the model with a Mamba pool."""
MODELS = {
    "llama": ("llama", {}),
    "window": (
        "llama",
        {"is_hybrid_swa": True, "sliding_window": 64, "hybrid_layer_pattern": [1, 0, 1, 0]},
    ),
    "mamba": ("llama", {"model_type": "lfm2", "layer_types": _CONVOLUTIONS, **_LFM2}),
    "mla": ("deepseek", {"kv_lora_rank": 64, "moe_layer_freq": 1, "rope_parameters": _YARN}),
}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.sglang.preload"])


def _other_models():
    """Return SGLang's modules for the models that no test serves. Each server would import all."""
    (package,) = find_spec("sglang").submodule_search_locations
    names = {module.name for module in pkgutil.iter_modules([f"{package}/srt/models"])}
    return sorted(names - {"llama", "deepseek_v2", "lfm2"})


def import_on_cpu():
    """Let this process, and the processes that it starts, import SGLang."""
    if str(ON_CPU) not in sys.path:
        os.environ.update(ENVIRONMENT, SGLANG_DISABLED_MODEL_ARCHS=",".join(_other_models()))
        sys.path.insert(0, str(ON_CPU))
        runpy.run_path(str(ON_CPU / "sitecustomize.py"))


def save_model(folder, name, seed=0, **changes):
    base, own = MODELS[name]
    return models.save(folder, base, seed, **own | changes)


def with_letters(model, folder):
    """Copy a model, and give the copy a tokenizer that accepts any text."""
    shutil.copytree(model, folder)
    letters = {letter: i for i, letter in enumerate(sorted(string.printable))}
    tokenizer = Tokenizer(BPE(letters | {f"w{i}": i for i in range(len(letters), 512)}, []))
    TokenizersBackend(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


class Server(Http):
    """A server that starts in the background. `options` override `OPTIONS`, and the last wins.

    `prepare` is a function that runs in the server's first process, before SGLang's launcher.
    """

    def __init__(self, model, log, *options, prepare=None, **env):
        import_on_cpu()
        super().__init__(spare_port(), log)
        arguments = ["--model-path", model, "--port", self.port, *OPTIONS.split(), *options]
        arguments += ["--admin-api-key", _ADMIN_KEY]
        env = os.environ | {"SGLANG_CPU_OMP_THREADS_BIND": _cores(arguments)} | env
        given = (list(map(str, arguments)), env, log, prepare)
        self.process = _context.Process(target=_serve, args=given)
        self.process.start()

    def fetch(self, path, data=None, headers=None):
        return super().fetch(
            path, data, {"Authorization": f"Bearer {_ADMIN_KEY}", **(headers or {})}
        )

    def wait_until_up(self, hashed=True):
        self.wait_for(lambda: "ready to roll" in self.log(), self.process.is_alive)
        return self.wait_until_hashed() if hashed else self

    def wait_until_hashed(self):
        """Wait for the digests of the weights, without which the server shares nothing."""

        def has_ended():
            self.fetch("/server_info")  # which wakes a scheduler that sleeps when idle
            log = self.log()
            return log.rfind("hashing has ended") >= log.rfind("hashing the ")

        self.wait_for(has_ended, self.process.is_alive)
        return self

    def update(self, path, body):
        """Post a request that may change the weights, and wait until they are hashed again."""
        reply = self.post(path, body)
        self.wait_until_hashed()
        return reply

    def generate(self, prompt, max_tokens=8, **fields):
        sampling = {"temperature": 0, "max_new_tokens": max_tokens, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        return self.post("/generate", body | fields)

    def forget(self):
        """Empty the server's device and host caches, so that a hit can only come from storage."""
        self.fetch("/flush_cache?timeout=60", b"")

    def signal(self, number):
        """Send a signal to all of the server's processes."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def close(self):
        if self.process.is_alive():
            self.process.kill()
        self.signal(signal.SIGKILL)
        self.process.join()


def _cores(arguments):
    """Return the cores to bind, since SGLang requires one to be named for each rank."""
    size = int(arguments[arguments.index("--tp-size") + 1]) if "--tp-size" in arguments else 1
    cores = sorted(os.sched_getaffinity(0))
    if size == 1:
        return ",".join(map(str, cores[:2]))
    return "|".join(str(cores[rank % len(cores)]) for rank in range(size))


def _serve(arguments, env, log, prepare):
    os.setsid()
    os.environ.update(env)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    # SGLang's own processes fork too. The examples have them spawned, as users do. This cannot be
    # preloaded, since a new process takes its start method from the context that started it.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda method, force: None
    if prepare is not None:
        prepare()
    sys.argv[1:] = arguments
    runpy.run_module("sglang.launch_server", run_name="__main__")
