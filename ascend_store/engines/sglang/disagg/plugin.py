"""Adds the option `--disaggregation-transfer-backend ascend_store` to SGLang.

SGLang has no registry of transfer backends, so this takes two patches.
"""

import inspect
import logging
from functools import cache
from typing import Any

from ascend_store.engines.installed import missing, unfit_overrides
from ascend_store.engines.patching import Call
from ascend_store.engines.sglang import hooks, versions

logger = logging.getLogger(__name__)

NAME = "ascend_store"
_USER = f"the transfer backend {NAME}"


def register() -> None:
    """Make SGLang accept `ascend_store` as the name of a transfer backend, and use this package's
    classes when that backend is chosen. If SGLang lacks the APIs for that, only log a warning.
    """
    if not hooks.TRANSFER_CHOICE.fits:  # Not an error, since most servers do not use this backend.
        logger.warning("%s", versions.disabled_message(hooks.TRANSFER_CHOICE))
        return
    from sglang.srt.disaggregation.utils import TransferBackend
    from sglang.srt.server_args import add_disagg_transfer_backend_choices

    # An enum cannot be extended, but `TransferBackend(NAME)` only looks its argument up in a map.
    member = object.__new__(TransferBackend)
    member._name_, member._value_ = NAME.upper(), NAME
    members = TransferBackend._value2member_map_ | {NAME: member}
    hooks.patcher.assign(TransferBackend, hooks.TRANSFER_BACKEND_MEMBER.symbol, members)
    hooks.register_hook(hooks.GET_KV_CLASS, _get_kv_class)
    add_disagg_transfer_backend_choices([NAME])


@cache
def backend_classes() -> dict[str, type]:
    """Return the class for each `KVClassType`. Raise `UnsupportedError` if SGLang lacks an API."""
    versions.refuse(missing(hooks.TRANSFER, hooks.PACKAGE), _USER)
    from sglang.srt.disaggregation.base.conn import KVArgs

    from ascend_store.engines.sglang.disagg import backend

    classes: dict[str, type] = {
        "MANAGER": backend.Manager,
        "SENDER": backend.Sender,
        "RECEIVER": backend.Receiver,
        "BOOTSTRAP_SERVER": backend.BootstrapServer,
    }
    lacks = [f"KVArgs.{name}" for name in hooks.KV_ARGS if name not in KVArgs.__annotations__]
    for our_class in classes.values():
        base = our_class.__bases__[-1]
        lacks += unfit_overrides(our_class, base)
        # The schedulers call the constructors too, with all the arguments that the bases declare.
        parameters = list(inspect.signature(our_class).parameters)
        if parameters != list(inspect.signature(base).parameters):
            lacks.append(f"{base.__name__}({', '.join(parameters)})")
    versions.refuse(lacks, _USER)
    return classes


def _get_kv_class(
    original: Call, transfer_backend: Any, class_type: Any, *args: object, **kwargs: object
) -> Any:
    if transfer_backend.value != NAME or class_type.name == "KVARGS":
        return original(transfer_backend, class_type, *args, **kwargs)
    return backend_classes()[class_type.name]
