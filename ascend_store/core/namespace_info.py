# TEMPORARY
from ascend_store.core.namespace import FURTHER_RANK as FURTHER_RANK
from ascend_store.core.namespace import HashedPrompt as HashedPrompt
from ascend_store.core.namespace import NamespaceInfo as NamespaceInfo
