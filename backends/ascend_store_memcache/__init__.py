"""The Memcache backend."""
