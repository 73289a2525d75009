"""The names under which vLLM finds the connector."""

NAME = "AscendPoolConnector"
OLD_NAMES = ("AscendStoreConnector", "MooncakeConnectorStoreV1")
"""vllm-ascend's names. vLLM finds them through `kv_connector_module_path`, since registering them
would make vllm-ascend's plugin raise.

They name the same class: a MultiConnector finds a child's stats by its class's name in the
registry, and under these it would find vllm-ascend's.
"""
