"""Real vLLM engines and servers on the CPU, and vLLM's scheduler over stand-in workers."""
