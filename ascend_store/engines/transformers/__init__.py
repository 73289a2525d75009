"""The pool for Hugging Face Transformers. `PromptCache` is its only public name."""

from ascend_store.engines.transformers.prompt_cache import PromptCache

__all__ = ["PromptCache"]
