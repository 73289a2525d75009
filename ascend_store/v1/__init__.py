"""The messages of the admin API, generated from proto/ascend_store/v1 by `make proto`."""
