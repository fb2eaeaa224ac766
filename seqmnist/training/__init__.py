"""Training: planning a run, the training loop, its callbacks, and the final evaluation."""
