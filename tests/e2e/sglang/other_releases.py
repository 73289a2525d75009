"""Changes that make the installed SGLang look like a later release. A server runs one at start."""

import sglang
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache import utils
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage
from sglang.srt.observability.metrics_collector import StorageMetrics


def without_a_required_method():
    sglang.__version__ = "9.0.0"
    del HiCacheStorage.on_host_pools_registered


def without_any_optional_ability():
    """A server still runs with these changes, as long as its weights are not updated."""
    sglang.__version__ = "9.0.0"
    run_batch, get_hashes = Scheduler.run_batch, utils.get_storage_hash_str
    Scheduler.run_batch = lambda self, renamed: run_batch(self, renamed)
    utils.get_storage_hash_str = lambda renamed, *args, **more: get_hashes(renamed, *args, **more)
    del SchedulerWeightUpdaterManager._select_runners
    initialise = StorageMetrics.__init__
    StorageMetrics.__init__ = lambda self: initialise(self)
