import sys

from ascend_store.backend import directory

sys.modules[__name__] = directory
