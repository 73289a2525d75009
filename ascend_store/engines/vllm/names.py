"""The names under which vLLM finds the connector."""

NAME = "AscendPoolConnector"
OLD_NAMES = ("AscendStoreConnector", "MooncakeConnectorStoreV1")
"""The names of vllm-ascend's own connector, which this connector can replace.

They are not registered, because vllm-ascend's plugin would then raise. vLLM finds them through
`kv_connector_module_path` instead.

Both resolve to `AscendPoolConnector` itself, and not to subclasses with these names. A
MultiConnector looks up a child's stats class in the registry by the child's class name, and under
these names it would find vllm-ascend's.
"""
