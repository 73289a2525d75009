"""The calls about the memory's pages: listing, events, evicting and draining."""

from ascend_store.node.desk.context import Context
from ascend_store.node.desk.work import Handler


def handlers(node: Context) -> dict[str, Handler]:
    return {}
