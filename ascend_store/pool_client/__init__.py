"""The engine's side of the pool: how to find a node and talk to it."""

from ascend_store.utils import logs

logs.limit_own_loggers()  # every process of an engine imports this package
