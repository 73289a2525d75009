"""Runs Memcache's MetaService. Each argument is an address, as HOST:PORT.

usage: python -m ascend_store_memcache.meta_service META_SERVICE CONFIG_STORE METRICS
"""

import sys
from pathlib import Path


def main(meta: str, config_store: str, metrics: str) -> int:
    from memcache_hybrid import MetaConfig, MetaService

    config = MetaConfig()
    config.meta_service_url = f"tcp://{meta}"
    config.config_store_url = f"tcp://{config_store}"
    config.metrics_url = f"http://{metrics}"
    config.log_path = str(Path.cwd())
    config.log_output_target = "screen"
    return int(MetaService.setup(config) or MetaService.main() or 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
