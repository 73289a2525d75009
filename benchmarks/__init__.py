"""The benchmarks behind docs/reference/performance.md. Run them with `python -m benchmarks`."""

from tests.support import home

home.use_temporary_folders()
