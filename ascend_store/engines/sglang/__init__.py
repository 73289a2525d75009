"""SGLang: `AscendPoolStorage` for its hierarchical cache, and a plugin."""


def register() -> None:
    """Runs in every SGLang process, whether or not it uses the pool."""
