"""Imports SGLang once in the fork server, since that takes longer than a tiny server's test."""

import gc

import sglang.launch_server
import sglang.srt.disaggregation.mooncake.conn
import sglang.srt.entrypoints.http_server
import sglang.srt.entrypoints.openai.serving_responses
import sglang.srt.layers.attention.torch_native_backend
import sglang.srt.managers.tp_worker
import sglang.srt.models.registry  # noqa: F401
from prometheus_client import values

# It chose at its import, before any server could name the folder for its processes' metrics.
values.ValueClass = values.MultiProcessValue()
gc.freeze()
