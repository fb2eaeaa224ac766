"""A Keras cell that sorts, which cannot be compiled. The run of that name needs this code."""

import keras


class Sorted(keras.layers.SimpleRNNCell):
    def call(self, x, states, training=False):
        h = keras.ops.sort(super().call(x, states)[0], axis=1)
        return h, [h]
