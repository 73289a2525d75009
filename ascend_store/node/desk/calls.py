"""Every call that the desk answers."""

from ascend_store.node.demand import Demand
from ascend_store.node.desk import explain, lower, pages, prompts, requests, status
from ascend_store.node.desk.context import Context
from ascend_store.node.desk.pins import Pins
from ascend_store.node.desk.work import Handler


def all_handlers(node: Context, pins: Pins, demand: Demand) -> dict[str, Handler]:
    handlers = pins.handlers() | requests.handlers(node, demand)
    for part in (explain, lower, pages, prompts, status):
        handlers |= part.handlers(node)
    return handlers
