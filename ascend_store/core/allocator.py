# TEMPORARY
from ascend_store.utils.allocator import GRAIN as GRAIN
from ascend_store.utils.allocator import Allocator as Allocator
from ascend_store.utils.allocator import rounded as rounded
