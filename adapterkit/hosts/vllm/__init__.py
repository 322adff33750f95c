"""Real vLLM-Omni inside our own process, on a CPU or on a GPU without vLLM's compiled kernels."""
