"""Helpers that tests and benchmarks share. No test module imports another.

The modules at this level drive real nodes and clients. `fakes` has parts of the product with a fake
clock and no processes, `devices` has stand-ins for accelerators, and `traces` generates and replays
workloads. `backends`, `helm`, `sglang` and `vllm` start those programs. `npu_on_cpu` lets
vllm-ascend run without an NPU.
"""
