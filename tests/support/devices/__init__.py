"""Stand-ins for GPUs and NPUs, and the copy tests that run on both real and fake devices."""
