"""Support for running the connector under vllm-ascend.

`config_keys` translates the settings of vllm-ascend's own connector. `model_runner` has the hooks
that vllm-ascend's model runner calls, and describes the layouts of its KV tensors.
"""
