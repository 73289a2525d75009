"""What the connector needs in order to run under vllm-ascend.

`config_keys` translates the settings of vllm-ascend's own connector. `model_runner` has the hooks
that its runner calls, and the layouts of its tensors.
"""
