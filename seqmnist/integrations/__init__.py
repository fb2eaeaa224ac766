"""Adapters between seqmnist and other frameworks."""
