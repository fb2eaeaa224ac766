"""Sweeps over options, and comparisons of their runs."""
