"""The `torch` engine, which runs on the CPU or on a CUDA GPU."""
