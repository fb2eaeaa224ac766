"""The `keras` and `cells` engines, which run on TensorFlow."""
