"""Run once, in the process from which servers are forked: an import outlasts a tiny server."""

import gc
import multiprocessing

import sglang.launch_server
import sglang.srt.disaggregation.mooncake.conn
import sglang.srt.entrypoints.http_server
import sglang.srt.layers.attention.torch_native_backend
import sglang.srt.managers.tp_worker
import sglang.srt.models.registry  # noqa: F401
from prometheus_client import values

# SGLang's own processes fork too. The examples have them spawned, as users do.
multiprocessing.set_start_method("fork", force=True)
multiprocessing.set_start_method = lambda method, force: None
# It chose at its import, before any server could name the folder for its processes' metrics.
values.ValueClass = values.MultiProcessValue()
gc.freeze()
