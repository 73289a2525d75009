"""Finds out whether the pool is an engine's only connector, or one child of a MultiConnector."""

from typing import TYPE_CHECKING, Any, NamedTuple

from ascend_store.engines.vllm.names import NAME, OLD_NAMES
from ascend_store.engines.vllm.versions import release

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig


class ConnectorPlacement(NamedTuple):
    """Where the pool's connector stands among the connectors of a running engine."""

    is_only_connector: bool
    follows_another: bool
    """Whether another connector precedes the pool's in a MultiConnector. If that connector has a
    hit, vLLM uses it instead of the pool's.
    """
    siblings: list[Any]
    """The other connectors, including those in nested MultiConnectors."""


def find_placement(connector: object, root: object) -> ConnectorPlacement:
    """Return the placement of `connector` under `root`, the connector of vLLM's scheduler."""
    children = release().child_connectors(root)
    if not children:
        return ConnectorPlacement(root is connector, follows_another=False, siblings=[])
    return ConnectorPlacement(
        is_only_connector=False,
        follows_another=children[0] is not connector,
        siblings=[leaf for leaf in _leaves(root) if leaf is not connector],
    )


def names_only_the_pool(transfer: "KVTransferConfig") -> bool:
    """Return whether every connector that a MultiConnector's config lists is the pool's. A config
    with no such list also gives True.

    This reads only the config, so it works before any connector is built.
    """
    children = transfer.kv_connector_extra_config.get("connectors", ())
    return all(child.get("kv_connector") in (NAME, *OLD_NAMES) for child in children)


def _leaves(connector: object) -> list[Any]:
    """Return the connectors under `connector`, with nested MultiConnectors flattened."""
    children = release().child_connectors(connector)
    if children is None:
        return [connector]
    return [leaf for child in children for leaf in _leaves(child)]
