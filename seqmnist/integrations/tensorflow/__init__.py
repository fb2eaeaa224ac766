"""Imports of TensorFlow and Keras, and the TensorFlow implementation of each IR operation."""
