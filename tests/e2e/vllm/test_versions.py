"""The installed vLLM, taken for one that nobody has tested."""

import pytest
import vllm
from vllm.v1.engine.core import EngineCore

from ascend_store import UnsupportedError
from ascend_store.engines.vllm.versions import check_installed


@pytest.mark.parametrize("version", ["0.99.0", "0.35.1rc1.dev900+g1234"])
def test_an_untested_version_gets_a_warning(monkeypatch, version):
    assert check_installed() == []
    monkeypatch.setattr(vllm, "__version__", version)
    (warning,) = check_installed()
    assert f"vLLM {version} is untested" in warning


def test_an_interface_that_does_not_fit_is_refused_by_what_it_lacks(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    monkeypatch.delattr(EngineCore, "_reset_caches")
    lacks = r"0\.99\.0, which lacks vllm\.v1\.engine\.core\.EngineCore\._reset_caches\. "
    with pytest.raises(UnsupportedError, match=lacks):
        check_installed()
