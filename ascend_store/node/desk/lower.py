"""The calls about the tiers below the memory."""

from ascend_store.node.desk.context import Context
from ascend_store.node.desk.work import Handler


def handlers(node: Context) -> dict[str, Handler]:
    return {}
