"""NumPy references of the block cells. Each maps inputs [T, B, I] to outputs [T, B, H].

GLA, mLSTM and Mamba-2 use their papers' parallel forms, which have no state. The einsum letters
are t and s for steps, b for the batch, h for heads, k for keys and v for values.
"""

import numpy as np
from scipy.signal import lfilter
from scipy.special import expit, log_expit
from scipy.stats import norm


def silu(x):
    return x * expit(x)


def softplus(x):
    return np.logaddexp(0, x)


def normalize_rms(x):
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-5)


def split_heads(x, heads):
    return x.reshape(*x.shape[:2], heads, -1)


def merge_heads(x):
    return x.reshape(*x.shape[:2], -1)


def convolve_channels(x, filters):
    """Filter each channel of `x` [T, B, C]. The last row of `filters` is the current step's."""
    channels = [lfilter(taps[::-1], 1, x[..., c], axis=0) for c, taps in enumerate(filters.T)]
    return np.stack(channels, axis=-1)


def compute_decay_mask(log_decays):
    """Return the [t, s, ...] products of the decays of steps s + 1 to t, and 0 where s > t."""
    totals = np.cumsum(log_decays, axis=0)
    mask = np.exp(totals[:, None] - totals[None])
    mask[np.triu_indices(len(totals), 1)] = 0
    return mask


def run_gla(w, xs, heads=4):
    key_width = len(w.decay_bias)
    mixed, gate = np.split(xs @ w.kernel + w.bias, [-len(w.gain)], axis=-1)
    qkv = np.split(silu(convolve_channels(mixed, w.filter)), [key_width, 2 * key_width], axis=-1)
    q, k, v = (split_heads(part, heads) for part in qkv)
    log_decays = log_expit(xs @ (w.decay_down @ w.decay_up) + w.decay_bias) / 16
    mask = compute_decay_mask(split_heads(log_decays, heads))
    y = np.einsum("tbhk,tsbhk,sbhk,sbhv->tbhv", q, mask, k, v) / np.sqrt(k.shape[-1])
    return (merge_heads(normalize_rms(y)) * w.gain * silu(gate)) @ w.readout


def apply_delta_rule(w, xs, decays, heads, negative_eigenvalues):
    """Return the normalized outputs of S = decay * (I - beta k k') S + beta k v'."""
    mixed = silu(convolve_channels(xs @ w.kernel + w.bias, w.filter))
    q, k, v = (split_heads(part, heads) for part in np.split(mixed, 3, axis=-1))
    q, k = (part / np.sqrt((part**2).sum(-1, keepdims=True) + 1e-6) for part in (q, k))
    betas = expit(xs @ w.beta_kernel + w.beta_bias) * (2 if negative_eigenvalues else 1)
    K = k.shape[-1]
    transitions = np.eye(K) - np.einsum("tbh,tbhi,tbhj->tbhij", betas, k, k)
    updates = np.einsum("tbh,tbhk,tbhv->tbhkv", betas, k, v)
    states = [np.zeros_like(updates[0])]
    for decay, transition, update in zip(decays, transitions, updates, strict=True):
        states.append(decay * transition @ states[-1] + update)
    y = np.einsum("tbhk,tbhkv->tbhv", q, states[1:]) / np.sqrt(K)
    return merge_heads(normalize_rms(y)) * w.gain


def run_deltanet(w, xs, heads=4, negative_eigenvalues=False):
    return apply_delta_rule(w, xs, np.ones(len(xs)), heads, negative_eigenvalues) @ w.readout


def run_gated_deltanet(w, xs, heads=4, negative_eigenvalues=False):
    decays = np.exp(-np.exp(w.log_rate) * softplus(xs @ w.dt_kernel + w.dt_bias))
    y = apply_delta_rule(w, xs, decays[..., None, None], heads, negative_eigenvalues)
    return (y * silu(xs @ w.gate_kernel + w.gate_bias)) @ w.readout


def run_mlstm(w, xs, heads=4):
    """Omit the stabilizer state, which must not change the output."""
    u, gate = np.split(xs @ w.kernel + w.bias, 2, axis=-1)
    mixed = silu(convolve_channels(u, w.filter) + w.filter_bias)
    qkv = np.concatenate([mixed @ w.query_key, u @ w.value], axis=-1)
    q, k, v = (split_heads(part, heads) for part in np.split(qkv, 3, axis=-1))
    i, f = np.split(qkv @ w.gates + w.gates_bias, 2, axis=-1)
    mask = compute_decay_mask(log_expit(f)) * np.exp(i)
    scores = np.einsum("tbhk,sbhk,tsbh->tsbh", q, k, mask) / np.sqrt(k.shape[-1])
    scores /= np.maximum(np.abs(scores.sum(axis=1, keepdims=True)), 1)
    y = np.einsum("tsbh,sbhv->tbhv", scores, v)
    y = merge_heads(normalize_rms(y - y.mean(axis=-1, keepdims=True)))
    return ((y * w.gain + w.skip * mixed) * silu(gate)) @ w.readout


def run_mamba(w, xs, heads=1, state_size=16, negative_eigenvalues=False):
    u, gate = np.split(xs @ w.kernel + w.bias, 2, axis=-1)
    u = silu(convolve_channels(u, w.filter) + w.filter_bias)
    B, C = (split_heads(part, heads) for part in np.split(u @ w.selection, 2, axis=-1))
    dt = split_heads(softplus(u @ (w.dt_down @ w.dt_up) + w.dt_bias), heads)
    A = -np.exp(w.log_rate).reshape(heads, state_size, -1)
    decays = np.exp(np.einsum("tbhv,hkv->tbhkv", dt, A))
    if negative_eigenvalues:
        decays = 2 * decays - 1
    updates = np.einsum("tbhv,tbhk,tbhv->tbhkv", dt, B, split_heads(u, heads))
    states = [
        sum(decays[s + 1 : t + 1].prod(axis=0) * updates[s] for s in range(t + 1))
        for t in range(len(xs))
    ]
    y = merge_heads(np.einsum("tbhk,tbhkv->tbhv", C, states)) + w.skip * u
    return (y * silu(gate)) @ w.readout


def run_mamba2(w, xs, heads=4, state_size=16):
    width = len(w.gain)
    mixed, gate = np.split(xs @ w.kernel + w.bias, [-width], axis=-1)
    mixed = silu(convolve_channels(mixed, w.filter) + w.filter_bias)
    u, B, C = np.split(mixed, [width, width + state_size], axis=-1)
    u = split_heads(u, heads)
    dt = softplus(xs @ w.dt_kernel + w.dt_bias)
    mask = compute_decay_mask(-np.exp(w.log_rate) * dt)
    y = np.einsum("tbk,sbk,tsbh,sbh,sbhv->tbhv", C, B, mask, dt, u) + w.skip[:, None] * u
    return (normalize_rms(merge_heads(y) * silu(gate)) * w.gain) @ w.readout


def run_rg_lru(w, xs, heads=4):
    u, gate = np.split(xs @ w.kernel + w.bias, 2, axis=-1)
    u = convolve_channels(u, w.filter) + w.filter_bias
    K = u.shape[-1] // heads
    logits = np.einsum("tbhk,hkgv->gtbhv", split_heads(u, heads), w.gates.reshape(heads, K, 2, K))
    r, i = expit(logits.reshape(2, *u.shape) + w.gates_bias.reshape(2, 1, 1, -1))
    a = expit(-w.rate) ** (8 * r)
    y = np.einsum("tsbv,sbv->tbv", compute_decay_mask(np.log(a)), np.sqrt(1 - a**2) * i * u)
    return (y * gate * norm.cdf(gate)) @ w.readout
