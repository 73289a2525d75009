"""The integration for Hugging Face Transformers. `PromptCache` is its only public name.

`prompt_cache` converts between a `DynamicCache` and the blocks of `ascend_store.api.Store`.
`live_model` fingerprints the model in memory, which gives the store its namespace.
"""

from ascend_store.engines.transformers.prompt_cache import PromptCache

__all__ = ["PromptCache"]
