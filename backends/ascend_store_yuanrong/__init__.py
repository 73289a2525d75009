"""The Yuanrong backend."""
