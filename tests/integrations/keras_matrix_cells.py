"""Keras cells with matrix states, each written in a different style."""

from seqmnist.integrations.tensorflow.keras_import import keras

layers = keras.layers
ops = keras.ops


class MultiHeadCell(layers.Layer):
    """The base class, with a state [B, heads, size, size]."""

    def __init__(self, units, heads=2, **options):
        super().__init__(**options)
        self.units = units
        self.heads = heads
        self.size = units // heads
        self.output_size = units
        self.state_size = [units * self.size]
        self.projection = layers.Dense(3 * units, bias_initializer="random_normal")
        self.gates = layers.Dense(2 * heads)

    def build(self, shape):
        self.projection.build(shape)
        self.gates.build(shape)

    def get_initial_state(self, batch_size):
        return [ops.zeros((batch_size, self.heads, self.size, self.size))]

    def project_inputs(self, x):
        """Return q, k and v, each [B, heads, size]."""
        return ops.split(ops.reshape(self.projection(x), (-1, self.heads, 3 * self.size)), 3, -1)


class EinsumDeltaNet(MultiHeadCell):
    """Has a state of rank 4, per-head weights and per-head norms."""

    def build(self, shape):
        super().build(shape)
        self.norm = layers.LayerNormalization()
        self.mixing = self.add_weight((self.heads, self.size, self.size))

    def call(self, x, states):
        q, k, v = self.project_inputs(x)
        k = ops.normalize(ops.silu(k))
        decay, beta = ops.split(ops.sigmoid(self.gates(x)), 2, axis=-1)
        memory = ops.einsum("bh,bhkv->bhkv", decay, states[0])
        error = v - ops.einsum("bhk,bhkv->bhv", k, memory)
        memory += ops.einsum("bh,bhk,bhv->bhkv", beta, k, error)
        y = ops.einsum("bhkv,bhk->bhv", memory, q) + ops.einsum("bhkv->bhk", memory)
        y = ops.einsum("bhi,hij->bhj", self.norm(y + v), self.mixing)
        return ops.reshape(y, (-1, self.units)), [memory]


class MatmulMLSTM(MultiHeadCell):
    """Has flat states, and batched matmuls with transposed operands."""

    def __init__(self, units, heads=2, **options):
        super().__init__(units, heads, **options)
        self.state_size = [units * self.size, units, heads]

    def get_initial_state(self, batch_size):
        return [ops.zeros((batch_size, width)) for width in self.state_size]

    def call(self, x, states):
        q, k, v = (ops.expand_dims(part, -1) for part in self.project_inputs(x))
        memory = ops.reshape(states[0], (-1, self.heads, self.size, self.size))
        normalizer = ops.reshape(states[1], (-1, self.heads, self.size, 1))
        log_input, forget = ops.split(self.gates(x), 2, axis=-1)
        log_forget = ops.log_sigmoid(forget) + states[2]
        stabilizer = ops.maximum(log_forget, log_input)
        input_gate = ops.exp(log_input - stabilizer)[..., None, None]
        forget_gate = ops.exp(log_forget - stabilizer)[..., None, None]
        memory = forget_gate * memory + input_gate * (v @ ops.swapaxes(k, -1, -2))
        normalizer = forget_gate * normalizer + input_gate * k
        scale = ops.abs(ops.swapaxes(normalizer, -1, -2) @ q)
        y = memory @ q / ops.maximum(scale, ops.exp(-stabilizer)[..., None, None])
        next_states = [
            ops.reshape(state, (-1, width))
            for state, width in zip([memory, normalizer, stabilizer], self.state_size, strict=True)
        ]
        return ops.reshape(y, (-1, self.units)), next_states


class BroadcastMamba(layers.Layer):
    """Has a state [B, units, N] and a convolution window [B, units, 3]. `heads` scales N."""

    def __init__(self, units, heads=2, **options):
        super().__init__(**options)
        self.units = units
        self.order = 4 * heads
        self.output_size = units
        self.state_size = [units * self.order, units * 3]
        self.projection = layers.Dense(2 * units)
        self.selection = layers.Dense(units + 2 * self.order)

    def build(self, shape):
        self.log_rate = self.add_weight((self.order, self.units))
        self.taps = self.add_weight((self.units, 4), "random_normal")

    def get_initial_state(self, batch_size):
        return [ops.zeros((batch_size, self.units, size)) for size in (self.order, 3)]

    def call(self, x, states):
        u, gate = ops.split(self.projection(x), 2, axis=-1)
        window = ops.concatenate([states[1], u[:, :, None]], axis=-1)
        u = ops.silu(u + ops.sum(window * self.taps, axis=-1))
        dt, b, c = ops.split(self.selection(u), [self.units, self.units + self.order], axis=-1)
        dt = ops.softplus(dt)[:, :, None]
        decay = ops.exp(-dt * ops.exp(ops.transpose(self.log_rate)))
        memory = decay * states[0] + dt * b[:, None, :] * u[:, :, None]
        y = ops.mean(memory * ops.expand_dims(c, 1), axis=2) + u
        return y * ops.silu(gate), [memory, window[:, :, 1:]]


class LinearAttention(MultiHeadCell):
    def call(self, x, states):
        q, k, v = self.project_inputs(x)
        memory = 0.9 * states[0] + k[..., :, None] * v[..., None, :]
        return ops.reshape(ops.sum(memory * q[..., None], axis=2), (-1, self.units)), [memory]


class TransposedLinearAttention(MultiHeadCell):
    """Computes the same function as LinearAttention, on the state in the order [V, heads, K]."""

    def call(self, x, states):
        q, k, v = self.project_inputs(x)
        outer_product = ops.transpose(k[..., None, :] * v[..., :, None], (0, 2, 1, 3))
        memory = 0.9 * ops.transpose(states[0], (0, 3, 1, 2)) + outer_product
        y = ops.transpose(ops.sum(memory * q[:, None], axis=3), (0, 2, 1))
        return ops.reshape(y, (-1, self.units)), [ops.transpose(memory, (0, 2, 3, 1))]
