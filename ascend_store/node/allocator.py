from ascend_store.core.allocator import GRAIN, Allocator, rounded

__all__ = ["GRAIN", "Allocator", "rounded"]
