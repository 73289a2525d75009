"""vLLM's own MooncakeConnector, adapted to the CPU, which has no device index to give it."""

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import (
    MooncakeConnector,
)

__all__ = ["MooncakeConnector"]

torch.accelerator.current_device_index = lambda: 0
