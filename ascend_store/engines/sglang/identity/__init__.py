"""Decides which SGLang servers may share pages.

`namespace_fields` collects the configuration that decides a page's bytes, and `neutral_options`
lists what is known not to. `model_files` hashes the files that were loaded, and `weight_tracker`
follows the weights through updates.
"""
