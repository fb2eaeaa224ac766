"""Writes the Triton source of a `KernelGraph`. It holds only numbers and generated names."""
