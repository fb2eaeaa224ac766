"""Activations, gradients and input sensitivity of a model on one sequence."""
