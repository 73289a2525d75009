"""Test what an SGLang server's namespace covers, and which requests its keys cannot identify."""

from array import array
from types import SimpleNamespace

import pytest
import torch
from sglang.srt import runtime_context
from sglang.srt.managers import io_struct
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import MultimodalDataItem, MultimodalProcessorOutput
from sglang.srt.multimodal.modality import Modality, MultimodalInputFormat
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs

from ascend_store.core.errors import UnsupportedError
from ascend_store.engines.sglang import restrictions, server_info
from ascend_store.engines.sglang.identity import namespace_fields, neutral_options, weight_tracker


def test_an_option_or_variable_is_in_the_namespace_unless_it_is_known_to_be_harmless(monkeypatch):
    def fields(**given):
        monkeypatch.setattr(namespace_fields, "arguments", lambda: given)
        return namespace_fields.precautionary_fields()

    usual = fields()
    assert usual["torch_version"] == torch.__version__
    assert fields(port=1, random_seed=2, tp_size=4, model_path="/a", api_key="secret") == usual
    assert fields(rope_mode_of_a_later_release=1) != fields(rope_mode_of_a_later_release=2)
    assert fields(enable_tf32_matmul=True) != fields(enable_tf32_matmul=False)
    for name in ("SGLANG_PORT", "SGLANG_ADMIN_API_KEY", "SGLANG_RUN_ID", "SGLANG_SERVICE_HOST"):
        monkeypatch.setenv(name, "1")
    assert fields() == usual
    monkeypatch.setenv("SGLANG_MOE_NVFP4_DISPATCH", "1")
    assert fields() != usual


def test_all_that_is_listed_as_harmless_exists():
    derived = {"enable_dp_attention"}
    assert {
        name for name in neutral_options.HARMLESS_OPTIONS if not hasattr(ServerArgs, name)
    } <= derived
    assert not {name for name in weight_tracker.HARMLESS_REQUESTS if not hasattr(io_struct, name)}


def test_a_server_whose_scheduler_is_not_found_is_refused(monkeypatch):
    assert server_info.find_scheduler() is None
    monkeypatch.setattr(runtime_context, "get_server_args", object)
    with pytest.raises(UnsupportedError, match="would miss weight updates"):
        server_info.find_scheduler()


def image(pixel, **fields):
    return MultimodalDataItem(modality=Modality.IMAGE, feature=torch.tensor([pixel]), **fields)


def test_sglang_names_an_image_by_its_content_whatever_hash_a_client_gives():
    """The integration relies on this, so a release that changes it must fail here."""
    one, other = (image(pixel, hash=1, pad_value=1_000_001) for pixel in (0.0, 1.0))
    assert one.cache_key != other.cache_key and one.pad_value != other.pad_value


@pytest.mark.parametrize(
    ("formats", "fields", "expected"),
    [
        ([], {}, False),
        (["NORMAL"], {}, False),
        (["NORMAL", "PROCESSOR_OUTPUT"], {}, True),
        (["PRECOMPUTED_EMBEDDING"], {}, True),
        ([], {"input_embeds": [[0.5]]}, True),
        ([], {"positional_embed_overrides": object()}, True),
    ],
)
def test_input_that_a_client_has_prepared_is_not_trusted(formats, fields, expected):
    items = [image(0.0, format=MultimodalInputFormat[name]) for name in formats]
    received = SimpleNamespace(mm_inputs=MultimodalProcessorOutput(mm_items=items))
    req = Req("id", "", array("q", [1]), SamplingParams(), **fields)
    assert restrictions.has_unverified_input(req, received) is expected
