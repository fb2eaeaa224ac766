"""Keras cells that each use a feature that the importer must translate or reject."""

from seqmnist.integrations.tensorflow.keras_import import keras
from seqmnist.integrations.tensorflow.tf_import import tf

layers = keras.layers
ops = keras.ops


class DenseCell(layers.Layer):
    """h = tanh(Dense([x, h])). The base class of the other cells."""

    def __init__(self, units, **options):
        super().__init__(**options)
        self.units = units
        self.state_size = units
        self.dense = layers.Dense(units, bias_initializer="random_normal")

    def project_inputs(self, x, states):
        return self.dense(ops.concatenate([x, states[0]], axis=-1))

    def call(self, x, states):
        h = ops.tanh(self.project_inputs(x, states))
        return h, [h]


class ClipNearOne(keras.constraints.Constraint):
    def __call__(self, weight):
        return ops.clip(weight, 0.999, 1.001)


class Contract(DenseCell):
    """Uses Keras's whole cell contract.

    It has a regularizer, a constraint, a learned initial state, a frozen sublayer and a scalar
    weight. Its output is not a state, and its states differ in width.
    """

    def __init__(self, units, initializer=keras.initializers.RandomNormal(), **options):  # noqa: B008
        super().__init__(units, **options)
        self.state_size = [units, 2]
        self.output_size = units
        self.initializer = initializer
        self.frozen = layers.Dense(2, trainable=False)
        self.norm = layers.LayerNormalization()

    def build(self, shape):
        self.initial_h = self.add_weight((1, self.units), self.initializer)
        self.gain = self.add_weight((), "ones", constraint=ClipNearOne())
        self.unused = self.add_weight((3,), "ones", regularizer=keras.regularizers.L2(0.5))

    def get_initial_state(self, batch_size):
        return [ops.tanh(ops.tile(self.initial_h, [batch_size, 1])), ops.ones((batch_size, 2))]

    def call(self, x, states):
        h = ops.tanh(self.gain * self.norm(self.project_inputs(x, states)))
        leaky_sum = 0.9 * states[1] + self.frozen(h)
        return ops.silu(h) * ops.mean(leaky_sum, axis=1, keepdims=True), [h, leaky_sum]


class UncompiledContract(Contract):
    """Computes the same function as Contract, through the unsupported op Atan."""

    def call(self, x, states):
        output, next_states = super().call(x, states)
        return ops.tan(ops.arctan(output)), next_states


class ZoneoutCell(DenseCell):
    def __init__(self, units):
        super().__init__(units)
        self.seed_generator = keras.random.SeedGenerator()
        self.noise = layers.GaussianNoise(0.1)

    def call(self, x, states, training=False):
        candidate = self.noise(ops.tanh(self.project_inputs(x, states)))
        keep_mask = keras.random.uniform(ops.shape(candidate), seed=self.seed_generator) < 0.3
        if training:
            h = ops.where(keep_mask, states[0], candidate)
        else:
            h = 0.3 * states[0] + 0.7 * candidate
        return h, [h]


class OrderedNeuronsCell(DenseCell):
    """The master gate of the ON-LSTM, over chunks of two units."""

    def call(self, x, states):
        z = ops.reshape(self.project_inputs(x, states), (-1, self.units // 2, 2))
        master = ops.cumsum(ops.softmax(z[:, :, 0]), axis=1)
        gate = ops.repeat(master, 2, axis=1)
        h = gate * states[0] + (1 - gate) * ops.tanh(ops.reshape(z[:, ::-1], (-1, self.units)))
        return h, [h]


class MatrixMemoryCell(DenseCell):
    """Has a state of rank 3, an outer product, and per-head weights."""

    def build(self, shape):
        self.heads = self.add_weight((2, self.units // 2, self.units // 2))
        self.skew = self.add_weight((self.units, self.units))

    def get_initial_state(self, batch_size):
        return [ops.zeros((batch_size, self.units)), ops.zeros((batch_size, *self.skew.shape))]

    def call(self, x, states):
        key = self.project_inputs(x, states) @ (self.skew - ops.transpose(self.skew))
        value = ops.einsum("bni,nij->bnj", ops.reshape(key, (-1, 2, self.units // 2)), self.heads)
        value = ops.reshape(ops.transpose(value, (0, 2, 1)), (-1, self.units, 1))
        memory = 0.5 * states[1] + value @ key[:, None, :]
        h = ops.tanh(ops.einsum("bij,bj->bi", memory, key) + ops.max(memory, axis=1))
        return h, [h, memory]


class InnerLoopCell(DenseCell):
    def call(self, x, states):
        @tf.function
        def add_shifted(h):
            return ops.pad(ops.elu(h), [[0, 0], [1, 0]])[:, :-1] + h

        h = self.project_inputs(x, states)
        h = ops.fori_loop(0, 3, lambda _, h: ops.sin(add_shifted(h)), h)
        return h, [h]


class CustomGradientCell(DenseCell):
    def call(self, x, states):
        @tf.custom_gradient
        def apply_threshold(v):
            return ops.cast(v > 0, "float32"), lambda upstream: upstream / (1 + ops.abs(v))

        h = apply_threshold(self.project_inputs(x, states))
        return h, [h]


class BatchMeanCell(DenseCell):
    def call(self, x, states):
        h = self.project_inputs(x - ops.mean(x, axis=0), states)
        return h, [h]


class BatchSizeCell(DenseCell):
    def call(self, x, states):
        h = self.project_inputs(x, states) / ops.cast(ops.shape(x)[0], "float32")
        return h, [h]


class DropoutCell(DenseCell):
    """`call` has no `training` parameter, so Keras must propagate it to the Dropout layer."""

    def __init__(self, units):
        super().__init__(units)
        self.dropout = layers.Dropout(0.3)

    def call(self, x, states):
        h = ops.tanh(self.dropout(self.project_inputs(x, states)))
        return h, [h]


class AddLossCell(DenseCell):
    def call(self, x, states):
        self.add_loss(ops.sum(states[0]))
        return super().call(x, states)


class BatchNormCell(DenseCell):
    def __init__(self, units):
        super().__init__(units)
        self.norm = layers.BatchNormalization(momentum=0.5)
        self.dropout = layers.Dropout(0.3)

    def call(self, x, states):
        h = ops.tanh(self.norm(self.dropout(self.project_inputs(x, states))))
        return h, [h]


def make_stacked_cell(units):
    return layers.StackedRNNCells([layers.LSTMCell(units + 1), layers.GRUCell(units)])
