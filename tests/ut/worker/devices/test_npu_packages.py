"""Check our calls and fakes against the real torch-npu, its CANN headers, and vllm-ascend."""

import ast
import ctypes
import inspect
import re

import pytest

from ascend_store.cli.doctor import device_check
from ascend_store.engines.vllm.ascend import config_keys, model_runner
from ascend_store.worker import tensor_layout
from ascend_store.worker.devices import npu_driver
from tests.support.devices import fake_npu, late_runtime
from tests.support.devices.wheels import LATEST, TORCH_NPU, VLLM_ASCEND, wheel

C_TYPES = {
    "size_t": ctypes.c_size_t,
    "uint32_t": ctypes.c_uint32,
    "uint64_t": ctypes.c_uint64,
    "aclrtMemcpyKind": ctypes.c_int,
    "aclrtStream": ctypes.c_void_p,
}


@pytest.fixture(params=TORCH_NPU)
def torch_npu(request):
    return wheel(request.param)


@pytest.fixture(params=VLLM_ASCEND)
def vllm_ascend(request):
    return wheel(request.param)


@pytest.fixture
def header(torch_npu):
    text = max(map(torch_npu.text, torch_npu.files("/acl/acl_rt.h")), key=len)
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)


def declared(text):
    """Yield the name and the ctypes type of each parameter in a C parameter list."""
    for kind, stars, name in re.findall(r"(\w+)\b\s*(\**)\s*(\w+)\s*(?:,|$)", text):
        yield name, ctypes.c_void_p if stars else C_TYPES[kind]


def parameters(function):
    if isinstance(function, ast.FunctionDef):
        names = [argument.arg for argument in function.args.args]
    else:
        names = list(inspect.signature(function).parameters)
    return [name for name in names if name not in ("self", "cls")]


def test_our_calls_match_canns_function_declarations(header):
    for name, types in npu_driver.SIGNATURES.items():
        (arguments,) = re.findall(rf"aclError {name}\((.*?)\);", header, re.DOTALL)
        fakes = parameters(getattr(fake_npu.FakeNpu, name))
        assert list(declared(arguments)) == list(zip(fakes, types, strict=True))


def test_our_constants_match_canns_headers(header):
    real = {name: int(n, 0) for name, n in re.findall(r"#define (ACL_\w+) +(0x[\dA-F]+)", header)}
    for enum in ("aclrtMemcpyKind", "aclmdlRICaptureMode"):
        (members,), value = re.findall(rf"{{([^{{}}]*)}} {enum};", header), -1
        for name, given in re.findall(r"(\w+)(?: = (\d+))?,", members):
            real[name] = value = int(given or value + 1)
    ours = {name: value for name, value in vars(npu_driver).items() if name.startswith("ACL_")}
    assert len(ours) == 5 and ours == {name: real[name] for name in ours}


def test_the_fake_streams_and_events_match_torch_npu(torch_npu):
    runtime, event = late_runtime.LateRuntime, late_runtime.LateEvent
    for fake, (module, *names) in {
        runtime.Stream: ("streams", "Stream", "__new__"),
        fake_npu.FakeNpu.SyncLaunchStream: ("streams", "SyncLaunchStream", "__new__"),
        late_runtime.LateStream.synchronize: ("streams", "SyncLaunchStream", "synchronize"),
        runtime.Event: ("streams", "Event", "__new__"),
        event.record: ("streams", "Event", "record"),
        event.synchronize: ("streams", "Event", "synchronize"),
        runtime.set_device: ("utils", "set_device"),
        runtime.current_stream: ("utils", "current_stream"),
        runtime.stream: ("utils", "stream"),
    }.items():
        assert parameters(fake) == parameters(torch_npu.find(f"torch_npu.npu.{module}", *names))
        assert f'"{names[0]}"' in torch_npu.source("torch_npu.npu")
    handle = torch_npu.find("torch_npu.npu.streams", "SyncLaunchStream", "_as_parameter_")
    assert "c_void_p(self.npu_stream)" in ast.unparse(handle)
    for name in (
        "is_available",
        "get_device_name",
        "synchronize",
        "current_device",
    ):  # used by `doctor`
        assert f'"{name}"' in torch_npu.source("torch_npu.npu")


def test_our_format_ids_match_torch_npu(torch_npu):
    members = torch_npu.find("torch_npu.npu._format", "Format").body
    real = {m.targets[0].id: ast.literal_eval(m.value) for m in members if hasattr(m, "targets")}
    assert (
        tensor_layout.PLAIN_NPU_FORMATS.items() < real.items()
        and real["FRACTAL_NZ"] == device_check._FRACTAL_NZ
    )
    manual = torch_npu.source("torch_npu._op_plugin_docs")
    assert re.search(r"torch_npu\.get_npu_format\(\w+\)", manual)
    assert re.search(r"torch_npu\.npu_format_cast\(\w+, \d+\)", manual)


def sources(package, *folders):
    prefixes = tuple(f"vllm_ascend/{folder}" for folder in folders)
    return "".join(package.text(f) for f in package.files(".py") if f.startswith(prefixes))


def test_the_names_that_we_read_exist_in_vllm_ascend(vllm_ascend):
    kernel = ast.unparse(vllm_ascend.find("vllm_ascend.attention.mla_v1", "AscendMLAImpl"))
    assert all(f"self.{flag} = " in kernel for flag in model_runner.ORDER_FLAGS)
    assert re.search(
        r"def get_ascend_device_type\(\)|^    get_ascend_device_type,",
        vllm_ascend.source("vllm_ascend.utils"),
        re.MULTILINE,
    )


def test_the_backends_and_options_that_we_know_exist():
    latest = wheel(LATEST)
    backends = set(re.findall(r"^class (\w+)\(", sources(latest, "attention/"), re.MULTILINE))
    assert backends > model_runner.PLAIN_BACKENDS
    options = "".join(wheel(name).source("vllm_ascend.ascend_config") for name in VLLM_ASCEND)
    refused = {"enable_kvpp", "sparse_kv_offload_config", "hamming_sparse"}
    assert all(f'"{name}"' in options for name in config_keys.HARMLESS_OPTIONS | refused)
    assert not parameters(latest.find("vllm_ascend.cpu_binding", "register_pinned_host_memory"))


def test_every_hook_that_the_runner_looks_for_is_set_or_known_to_be_needless():
    needless = {
        # These hooks are for connectors that load within a step, or layer by layer.
        "requires_mamba_state_copy_after_load",
        "prepare_mamba_state_copy",
        "finish_mamba_state_copy",
        "supports_composite_kv_loads",
        "supports_composite_kv_saves",
        "supports_attention_prefetch_gate",
        "on_kv_cache_written",
        # These belong to other connectors.
        "_connectors",
        "connector_worker",
        "sub_connectors",
        "has_preempted_request",
        "update_state_before_preempt",
    }
    text = "".join(sources(wheel(n), "worker/", "attention/", "core/") for n in VLLM_ASCEND)
    asked = set(
        re.findall(
            r'(?:getattr\((?:self\.)?(?:connector|child)|drain = getattr\(target), "(\w+)"', text
        )
    )
    ours = {name for name in vars(model_runner.AscendHooks) if not name.startswith("_")}
    assert asked == ours | needless
