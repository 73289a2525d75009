"""Adds `--disaggregation-transfer-backend ascend_store`. SGLang has no registry for these."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

from ascend_store.core.errors import UnsupportedError
from ascend_store.engines.sglang.versions import check_installed

logger = logging.getLogger(__name__)

NAME = "ascend_store"
_USER = f"the transfer backend {NAME}"
_TO_REGISTER = (
    ("server_args", "add_disagg_transfer_backend_choices"),
    ("plugins.hook_registry", "HookRegistry HookType"),
    ("disaggregation.utils", "TransferBackend get_kv_class"),
)
NEEDS = (
    ("disaggregation.base.conn", "BaseKVManager BaseKVBootstrapServer KVPoll KVTransferMetric"),
    ("disaggregation.base.conn:BaseKVSender", "init send poll failure_exception clear abort"),
    ("disaggregation.base.conn:BaseKVSender", "pop_decode_prefix_len should_send_kv_chunk"),
    ("disaggregation.base.conn:BaseKVReceiver", "init send_metadata poll failure_exception clear"),
    ("disaggregation.common.conn", "KVTransferError"),
    ("disaggregation.common.conn:CommonKVManager", "prefill_info_table submit_prefill_recompute"),
    ("disaggregation.prefill:SchedulerDisaggregationPrefillMixin", "_early_send_wait_event"),
    ("managers.schedule_batch:Req", "origin_input_ids multimodal_inputs"),
    ("managers.scheduler:Scheduler", "disagg_metadata_buffers forward_stream device_module"),
    ("utils.network", "NetworkAddress"),
)


def register() -> None:
    try:
        check_installed(_TO_REGISTER, _USER)
    except UnsupportedError as error:  # most servers do not ask for it
        logger.warning("%s", error)
        return
    from sglang.srt.disaggregation.utils import TransferBackend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import add_disagg_transfer_backend_choices

    member = object.__new__(TransferBackend)
    member._name_, member._value_ = NAME.upper(), NAME
    TransferBackend._value2member_map_[NAME] = member
    HookRegistry.register("sglang.srt.disaggregation.utils.get_kv_class", _choose, HookType.AROUND)
    add_disagg_transfer_backend_choices([NAME])


def _choose(original: Callable[..., Any], transfer_backend: Any, class_type: Any) -> Any:
    if transfer_backend.value != NAME or class_type.value == "kvargs":
        return original(transfer_backend, class_type)
    return _classes()[class_type.value]


@cache
def _classes() -> dict[str, type]:
    from ascend_store.engines.sglang import identity, weights

    for warning in check_installed((*NEEDS, *identity.NEEDS, *weights.NEEDS), _USER):
        logger.warning("%s", warning)
    from ascend_store.engines.sglang.transfer import backend

    return {
        "manager": backend.Manager,
        "sender": backend.Sender,
        "receiver": backend.Receiver,
        "bootstrap_server": backend.BootstrapServer,
    }
