"""Functions for a server's `prepare`, which mimic a later SGLang release or a slow disk."""

import os
import time
from pathlib import Path

import sglang
from sglang.srt.managers.io_struct import DumperControlReqOutput
from sglang.srt.managers.req_types import MultimodalDataItem
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage
from sglang.srt.observability.metrics_collector import StorageMetrics

from ascend_store.engines.sglang.identity import model_files


def without_a_required_method():
    sglang.__version__ = "9.0.0"
    del HiCacheStorage.on_host_pools_registered


def without_any_optional_ability():
    """Remove every optional hook. A server still runs, as long as its weights are not updated."""
    sglang.__version__ = "9.0.0"
    run_batch = Scheduler.run_batch
    Scheduler.run_batch = lambda self, renamed: run_batch(self, renamed)
    process = Scheduler.process_batch_result
    Scheduler.process_batch_result = lambda self, renamed, *args: process(self, renamed, *args)
    del MultimodalDataItem.cache_key
    del SchedulerWeightUpdaterManager._select_runners
    initialise = StorageMetrics.__init__
    StorageMetrics.__init__ = lambda self: initialise(self)


def with_new_features():
    _add_a_request_that_edits_a_weight()
    # SGLang 1.0.1 crashes if a streaming session's second turn asks any storage backend.
    prefetch = Scheduler._prefetch_kvcache
    Scheduler._prefetch_kvcache = lambda self, req, *args: (
        None if req.session else prefetch(self, req, *args)
    )


def _add_a_request_that_edits_a_weight():
    """Make `POST /dumper/negate` negate one weight on the last rank. Other methods do nothing."""
    from sglang.srt.entrypoints import http_server
    from sglang.srt.managers.io_struct import DumperControlReqInput
    from sglang.srt.runtime_context import get_parallel

    def handle(scheduler, request):
        parallel = get_parallel()
        if request.method == "negate" and parallel.tp_rank == parallel.tp_size - 1:
            layer = scheduler.tp_worker.model_runner.model.model.layers[0]
            layer.mlp.down_proj.weight.data[1, 1].neg_()
        return DumperControlReqOutput(success=True, response=[])

    @http_server.app.post("/dumper/{method}")
    async def post(method: str):
        request = DumperControlReqInput(method=method, body={})
        await http_server._global_state.tokenizer_manager.dumper_control(request)

    Scheduler.handle_dumper_control = handle


def with_a_slow_disk():
    """Block the hashing of the weight files until the file `$DISK_READY` exists."""
    sources_digest = model_files.sources_digest

    def read(*args):
        while not Path(os.environ["DISK_READY"]).exists():
            time.sleep(0.05)
        return sources_digest(*args)

    model_files.sources_digest = read
