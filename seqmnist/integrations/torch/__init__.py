"""Runs a `Step` inside PyTorch models. `seqmnist.torch` is the public interface."""
