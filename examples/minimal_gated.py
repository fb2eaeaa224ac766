"""The minimal gated unit of Zhou, Wu, Zhang and Zhou (2016), as a cell for --cell."""

import keras
from keras import ops


class MinimalGated(keras.layers.Layer):
    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.state_size = units
        self.output_size = units

    def build(self, input_shape):
        shape = (input_shape[-1] + self.state_size, self.state_size)
        self.gate = self.add_weight(shape, "glorot_uniform")
        self.candidate = self.add_weight(shape, "glorot_uniform")
        self.bias = self.add_weight((2, self.state_size), "zeros")

    def call(self, x, states):
        h = states[0]
        f = ops.sigmoid(ops.concatenate([x, h], 1) @ self.gate + self.bias[0])
        new = ops.tanh(ops.concatenate([x, f * h], 1) @ self.candidate + self.bias[1])
        h = (1 - f) * h + f * new
        return h, [h]
