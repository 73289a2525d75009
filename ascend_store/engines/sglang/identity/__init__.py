"""Decides which SGLang servers may share pages.

`namespace_fields` collects the configuration that determines a page's bytes, and `neutral_options`
lists the options that are known to have no effect on them. `model_files` hashes the model's files,
and `weight_tracker` tracks the weights' name across updates.
"""
