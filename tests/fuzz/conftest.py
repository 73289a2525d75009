"""By default every run tries the same few examples. FUZZ=N tries N times as many, at random."""

import os
import tempfile

from hypothesis import HealthCheck, Phase, configuration, settings
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants

_TIMES = int(os.environ.get("FUZZ") or 0)
_HOME = tempfile.TemporaryDirectory(prefix="fuzz-")

configuration.set_hypothesis_home_dir(_HOME.name)
settings.register_profile(
    "fuzz",
    max_examples=100 * max(1, _TIMES),
    derandomize=not _TIMES,
    deadline=None,
    database=None,
    print_blob=bool(_TIMES),
    phases=[Phase.explicit, Phase.generate, Phase.shrink],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("fuzz")
if not _TIMES:
    # Hypothesis samples literals from every imported module, so other tests would change the
    # examples.
    assert providers._get_local_constants
    providers._get_local_constants = Constants
