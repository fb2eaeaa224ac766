"""Building a model and reading its data splits, from a config or from a checkpoint."""
