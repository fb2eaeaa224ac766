"""Hyperparameter sweeps: search spaces, tuning, and the executors that train the runs."""
