"""Real SGLang servers and host pools on the CPU."""
