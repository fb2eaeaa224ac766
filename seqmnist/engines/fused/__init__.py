"""The fused engine: a whole training step on the CPU back end."""
