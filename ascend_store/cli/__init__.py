"""The `ascend-store` command."""
