"""Compute, format and plot the scores of a model, for training and for `seqmnist eval`."""
