import pytest
import torch

from tests.support.devices.gpu_rig import NO_GPU, Gpu


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.exit(NO_GPU, returncode=1)
    gpu = Gpu()
    yield gpu
    gpu.finish()
