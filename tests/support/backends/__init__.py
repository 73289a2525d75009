"""Real backend servers for tests, and fake or misbehaving backends."""
