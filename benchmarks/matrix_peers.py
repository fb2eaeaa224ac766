"""The blocks of four matrix-state cells in PyTorch and JAX, for `benchmarks.matrix_cells`.

Each block is written once, on `xp`: the functions of either library. It maps the built-in cell's
weights `w` and x [T, B, I] to y [T, B, H]. Its recurrence is `Chunkwise` or `Recurrent`.
Other shape letters: N chunks, C steps of a chunk, K key size, V value size.
"""

import functools
from types import SimpleNamespace

import numpy as np


class Chunkwise:
    """Chunkwise-parallel recurrences: matmuls inside a chunk, and a loop over chunks.

    See Yang et al., arXiv:2312.06635 and arXiv:2412.06464. q and k are [T, B, heads, K], v is
    [T, B, heads, V], and a gate is [T, B, heads, K or 1].
    """

    def __init__(self, xp, chunk_size):
        self.xp = xp
        self.chunk_size = chunk_size
        self.causal_mask = xp.asarray(np.tri(chunk_size, dtype=np.float32))

    def run_gla(self, q, k, v, log_decay):
        xp = self.xp
        q, k, v, log_decay = map(self._split_chunks, (q, k, v, log_decay))
        total = xp.cumsum(log_decay, -2)
        decay = xp.exp(total)
        q = q * decay
        k = k * xp.exp(-total)  # the gradient of k / decay would overflow
        states = self._accumulate_states(decay[..., -1:, :].mT, (k * decay[..., -1:, :]).mT @ v)
        return self._merge_chunks(q @ states + (q @ k.mT * self.causal_mask) @ v)

    def run_mlstm(self, q, k, v, log_decay):
        """Return q @ S and q @ n."""
        xp = self.xp
        q, k, v, log_decay = map(self._split_chunks, (q, k, v, log_decay))
        total = xp.cumsum(log_decay, -2)
        scores = q @ k.mT * self._compute_decay_mask(total)
        q = q * xp.exp(total)
        k = k * xp.exp(total[..., -1:, :] - total)
        chunk_decay = xp.exp(total[..., -1:, :])
        states = self._accumulate_states(chunk_decay, k.mT @ v)
        normalizers = self._accumulate_states(chunk_decay, k.sum(-2)[..., None, :])
        denominator = (q * normalizers).sum(-1) + scores.sum(-1)
        numerator = q @ states + scores @ v
        return self._merge_chunks(numerator), self._merge_chunks(denominator[..., None])

    def run_delta_rule(self, q, k, v, beta, log_decay=None):
        xp = self.xp
        q, k, v, beta = map(self._split_chunks, (q, k, v, beta))
        mask = self.causal_mask
        read_keys = beta * k
        key_scores = read_keys @ k.mT
        query_scores = q @ k.mT
        chunk_decays = []
        if log_decay is not None:
            total = xp.cumsum(self._split_chunks(log_decay), -2)
            mask = self._compute_decay_mask(total)
            key_scores = key_scores * mask
            q = q * xp.exp(total)
            read_keys = read_keys * xp.exp(total)
            k = k * xp.exp(total[..., -1:, :] - total)
            chunk_decays = [xp.exp(total[..., -1:, :])]
        solution = xp.solve_unit_lower(key_scores, xp.concatenate([read_keys, beta * v], -1))
        read_keys, values = xp.split(solution, 2)

        def step(S, q, k, read_keys, values, scores, decay=None):
            errors = values - read_keys @ S
            y = q @ S + scores @ errors
            return (S if decay is None else decay * S) + k.mT @ errors, y

        S = xp.zeros((*k.shape[1:3], k.shape[-1], v.shape[-1]))
        y = xp.scan(step, S, q, k, read_keys, values, query_scores * mask, *chunk_decays)
        return self._merge_chunks(y)

    def _compute_decay_mask(self, total):
        """Return the decay from step s to step t [..., C, C], given its cumulative logarithm."""
        return self.xp.exp((total - total.mT) * self.causal_mask) * self.causal_mask

    def _accumulate_states(self, decays, updates):
        """Return the state before each chunk."""
        initial = self.xp.zeros(updates.shape[1:])
        return self.xp.scan(lambda S, decay, U: (decay * S + U, S), initial, decays, updates)

    def _split_chunks(self, x):
        """[T, B, heads, K] -> [N, B, heads, C, K]"""
        chunks = self.xp.moveaxis(x.reshape(-1, self.chunk_size, *x.shape[1:]), 1, 3)
        return self.xp.make_contiguous(chunks)

    def _merge_chunks(self, x):
        return self.xp.moveaxis(x, 3, 1).reshape(-1, *x.shape[1:3], x.shape[-1])


class Recurrent:
    """The same recurrences as `Chunkwise`, as a scan over time steps."""

    def __init__(self, xp):
        self.xp = xp

    def run_gla(self, q, k, v, log_decay):
        def step(S, q, k, v, decay):
            S = decay[..., None] * S + k[..., None] * v[..., None, :]
            return S, (q[..., None] * S).sum(-2)

        return self.xp.scan(step, self._make_state(k, v), q, k, v, self.xp.exp(log_decay))

    def run_mlstm(self, q, k, v, log_decay):
        def step(n, k, decay):
            n = decay * n + k
            return n, n

        normalizers = self.xp.scan(step, self.xp.zeros(k.shape[1:]), k, self.xp.exp(log_decay))
        return self.run_gla(q, k, v, log_decay), (q * normalizers).sum(-1)[..., None]

    def run_delta_rule(self, q, k, v, beta, log_decay=None):
        def step(S, q, k, v, beta, decay=None):
            if decay is not None:
                S = decay[..., None] * S
            error = beta * (v - (k[..., None] * S).sum(-2))
            S = S + k[..., None] * error[..., None, :]
            return S, (q[..., None] * S).sum(-2)

        decays = [] if log_decay is None else [self.xp.exp(log_decay)]
        return self.xp.scan(step, self._make_state(k, v), q, k, v, beta, *decays)

    def _make_state(self, k, v):
        return self.xp.zeros((*k.shape[1:], v.shape[-1]))


def split_heads(x, heads):
    return x.reshape(*x.shape[:2], heads, -1)


def normalize_heads(xp, y):
    """Apply an RMS norm to each head of y [T, B, heads, V], and merge the heads."""
    return (y * xp.rsqrt((y * y).mean(-1) + 1e-5)[..., None]).reshape(*y.shape[:2], -1)


def convolve_causally(xp, x, filters):
    """Filter each channel of `x`. The last row of `filters` applies to the current step."""
    padded = xp.concatenate([xp.zeros((len(filters) - 1, *x.shape[1:])), x], 0)
    terms = [padded[index : index + len(x)] * taps for index, taps in enumerate(filters)]
    return sum(terms[1:], terms[0])


def run_gla(xp, recurrence, w, x, heads):
    key_width = len(w.decay_bias)
    mixed, gate = xp.split(x @ w.kernel + w.bias, [2 * key_width + len(w.gain)])
    qkv = xp.split(xp.silu(xp.convolve(mixed, w.filter)), [key_width, 2 * key_width])
    q, k, v = (split_heads(part, heads) for part in qkv)
    log_decay = xp.log_sigmoid(x @ w.decay_down @ w.decay_up + w.decay_bias) / 16
    y = recurrence.run_gla(q * k.shape[-1] ** -0.5, k, v, split_heads(log_decay, heads))
    return (normalize_heads(xp, y) * w.gain * xp.silu(gate)) @ w.readout


def apply_delta_rule(xp, recurrence, w, x, heads, log_decay=None):
    mixed = xp.silu(xp.convolve(x @ w.kernel + w.bias, w.filter))
    q, k, v = (split_heads(part, heads) for part in xp.split(mixed, 3))
    q, k = (part * xp.rsqrt((part * part).sum(-1) + 1e-6)[..., None] for part in (q, k))
    beta = xp.sigmoid(x @ w.beta_kernel + w.beta_bias)[..., None]
    y = recurrence.run_delta_rule(q * k.shape[-1] ** -0.5, k, v, beta, log_decay)
    return normalize_heads(xp, y) * w.gain


def run_deltanet(xp, recurrence, w, x, heads):
    return apply_delta_rule(xp, recurrence, w, x, heads) @ w.readout


def run_gated_deltanet(xp, recurrence, w, x, heads):
    log_decay = -xp.exp(w.log_rate) * xp.softplus(x @ w.dt_kernel + w.dt_bias)
    y = apply_delta_rule(xp, recurrence, w, x, heads, log_decay[..., None])
    return (y * xp.silu(x @ w.gate_kernel + w.gate_bias)) @ w.readout


def run_mlstm(xp, recurrence, w, x, heads):
    u, gate = xp.split(x @ w.kernel + w.bias, 2)
    mixed = xp.silu(xp.convolve(u, w.filter) + w.filter_bias)
    qkv = xp.concatenate([mixed @ w.query_key, u @ w.value], -1)
    q, k, v = (split_heads(part, heads) for part in xp.split(qkv, 3))
    log_input, forget = (part[..., None] for part in xp.split(qkv @ w.gates + w.gates_bias, 2))
    log_forget = xp.log_sigmoid(forget)
    # The stabilizer m = max(log_forget + m, log_input), for all steps at once, from m = 0.
    zero = xp.zeros((1, *forget.shape[1:]))
    total = xp.concatenate([zero, xp.cumsum(xp.stop_gradient(log_forget), 0)], 0)
    m = total + xp.cummax(xp.concatenate([zero, xp.stop_gradient(log_input)], 0) - total)
    k = k * (xp.exp(log_input - m[1:]) * k.shape[-1] ** -0.5)
    numerator, denominator = recurrence.run_mlstm(q, k, v, log_forget + (m[:-1] - m[1:]))
    y = numerator / xp.maximum(abs(denominator), xp.exp(-m[1:]))
    y = normalize_heads(xp, y - y.mean(-1)[..., None])
    return ((y * w.gain + w.skip * mixed) * xp.silu(gate)) @ w.readout


BLOCKS = {
    "gla": run_gla,
    "deltanet": run_deltanet,
    "gated-deltanet": run_gated_deltanet,
    "mlstm": run_mlstm,
}

_COMMON_FUNCTIONS = ("asarray", "concatenate", "cumsum", "exp", "maximum", "moveaxis", "zeros")


def make_pytorch_step(cell_name, heads, weights, x, d_y, chunk_size):
    """Return a function that computes y and the weight gradients."""
    import torch
    from torch.nn import functional

    def scan(step, state, *sequences):
        outputs = []
        for items in zip(*(sequence.unbind() for sequence in sequences), strict=True):
            state, output = step(state, *items)
            outputs.append(output)
        return torch.stack(outputs)

    def split(x, parts):  # the gradient of `split` is one concatenation, unlike that of slices
        if isinstance(parts, int):
            return x.chunk(parts, -1)
        return x.split(np.diff([0, *parts, x.shape[-1]]).tolist(), -1)

    def convolve(x, filters):  # a channels-last image of height T and width B
        image = x[None].permute(0, 3, 1, 2)
        padding = (len(filters) - 1, 0)
        kernel = filters.T[:, None, :, None]
        y = functional.conv2d(image, kernel, padding=padding, groups=x.shape[-1])
        return y.permute(0, 2, 3, 1).squeeze(0)[: len(x)]

    xp = SimpleNamespace(
        **{name: getattr(torch, name) for name in (*_COMMON_FUNCTIONS, "rsqrt", "sigmoid")},
        silu=functional.silu,
        softplus=functional.softplus,
        log_sigmoid=functional.logsigmoid,
        stop_gradient=torch.Tensor.detach,
        make_contiguous=torch.Tensor.contiguous,
        cummax=lambda x: x.cummax(0).values,
        solve_unit_lower=functools.partial(
            torch.linalg.solve_triangular, upper=False, unitriangular=True
        ),
        scan=scan,
        split=split,
        convolve=convolve,
    )
    parameters = {name: torch.tensor(array, requires_grad=True) for name, array in weights.items()}
    x, d_y = map(torch.tensor, (x, d_y))
    recurrence = Chunkwise(xp, chunk_size)

    def run_step():
        y = BLOCKS[cell_name](xp, recurrence, SimpleNamespace(**parameters), x, heads)
        gradients = torch.autograd.grad(y, list(parameters.values()), d_y)
        return y.detach(), dict(zip(parameters, gradients, strict=True))

    return run_step


def make_jax_step(cell_name, heads, weights, x, d_y, chunk_size):
    """Like `make_pytorch_step`, but compiled. If `chunk_size` is None, it scans time steps."""
    import jax

    def scan(step, state, *sequences):
        return jax.lax.scan(lambda state, items: step(state, *items), state, sequences)[1]

    xp = SimpleNamespace(
        **{name: getattr(jax.numpy, name) for name in _COMMON_FUNCTIONS},
        **{name: getattr(jax.nn, name) for name in ("sigmoid", "silu", "softplus", "log_sigmoid")},
        **{name: getattr(jax.lax, name) for name in ("rsqrt", "stop_gradient", "cummax")},
        make_contiguous=lambda x: x,
        solve_unit_lower=functools.partial(
            jax.lax.linalg.triangular_solve, left_side=True, lower=True, unit_diagonal=True
        ),
        split=functools.partial(jax.numpy.split, axis=-1),
        scan=scan,
    )
    xp.convolve = functools.partial(convolve_causally, xp)
    recurrence = Chunkwise(xp, chunk_size) if chunk_size else Recurrent(xp)

    def compute_gradients(weights, x, d_y):
        def run_block(weights):
            return BLOCKS[cell_name](xp, recurrence, SimpleNamespace(**weights), x, heads)

        y, backpropagate = jax.vjp(run_block, weights)
        return y, backpropagate(d_y)[0]

    arguments = jax.device_put((weights, x, d_y))
    compiled = jax.jit(compute_gradients).lower(*arguments).compile()
    return lambda: jax.block_until_ready(compiled(*arguments))
