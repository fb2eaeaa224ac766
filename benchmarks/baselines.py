"""The same image classifier in seqmnist and in each peer library.

All use output dropout of 0.25, Adam, and a global gradient norm clip of 1. The peers' batches are
precomputed; seqmnist's come from its real training loop.
"""

import dataclasses
import functools
import itertools
import os
import statistics
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from benchmarks.baseline_cells import CELLS
from benchmarks.common import disable_malloc_trim, measure_median_seconds, time_call

EVALUATION_IMAGE_COUNT = 2000
_EVALUATION_BATCH_SIZE = 250
_EVALUATION_BATCH_COUNT = EVALUATION_IMAGE_COUNT // _EVALUATION_BATCH_SIZE
DROPOUT = 0.25


class Workload(NamedTuple):
    train_step: Callable | None
    evaluators: list[Callable]  # each runs inference on EVALUATION_IMAGE_COUNT images


class TF1Graph(NamedTuple):
    session: Any
    x: Any
    y: Any
    keep_prob: Any
    train_op: Any
    logits: Any


def _make_batch(shape, batch_size):
    """Return random inputs [B, T, I] and labels [B]."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((batch_size, shape.steps, shape.input_size), np.float32)
    return x, rng.integers(10, size=batch_size)


def _initialize_weights(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) * shape[0] ** -0.5 for shape in shapes]


def _get_layer_input_sizes(shape):
    return [shape.input_size] + [shape.hidden] * (shape.layers - 1)


def build_seqmnist(shape, thread_count, precision="float32", blank_rows=True):
    """With `blank_rows=False` no pixel is 0, so inference cannot skip leading blank rows."""
    from seqmnist.config.presets import collect_settings
    from seqmnist.training.loop import TrainingLoop
    from seqmnist.training.plan import make_plan

    options = {
        "sequence": "rows" if shape.steps == 28 else "pixels",
        "cell": CELLS[shape.cell].seqmnist_name or shape.cell,
        "layers": shape.layers,
        "hidden": shape.hidden,
        "batch_size": shape.batch,
        "dropout": DROPOUT,
        "epochs": 100,
        "threads": thread_count,
        "engine": "fused",
        "precision": precision,
    }
    no_extras = {"residual": False, "norm": False, "pool": "last", "dense": 0, "input_dropout": 0}
    loop = TrainingLoop(make_plan(collect_settings(options | no_extras)))
    images = loop.plan.splits["val"].examples.take(np.arange(EVALUATION_IMAGE_COUNT))
    if not blank_rows:
        images = dataclasses.replace(images, inputs=np.maximum(images.inputs, 1))
    return Workload(loop.run_step, [lambda: loop.evaluator.predict(images)])


def make_torch_ops(torch):
    """Return the `ops` argument of the step functions in `baseline_cells`."""
    return SimpleNamespace(
        sigmoid=torch.sigmoid,
        tanh=torch.tanh,
        matmul=torch.mm,
        split=lambda x, count: x.chunk(count, 1),
        layer_norm=lambda x, gain, bias: torch.nn.functional.layer_norm(x, gain.shape, gain, bias),
    )


def build_torch_stack(torch, shape):
    """Return a module, and its function from [T, B, I] to the last output [B, H].

    It uses the built-in layer if there is one, and otherwise loops over a compiled step.
    """
    nn = torch.nn
    builtin_class = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}.get(shape.cell)
    if builtin_class:
        dropout = DROPOUT if shape.layers > 1 else 0
        stack = builtin_class(shape.input_size, shape.hidden, shape.layers, dropout=dropout)
        return stack, lambda x: stack(x)[0][-1]
    cell = CELLS[shape.cell]
    ops = make_torch_ops(torch)
    gate_width = cell.gate_count * shape.hidden
    linears = nn.ModuleList(nn.Linear(size, gate_width) for size in _get_layer_input_sizes(shape))
    weight_shapes = cell.get_weight_shapes(shape.hidden)
    layer_weights = [
        nn.ParameterList(map(torch.from_numpy, _initialize_weights(*weight_shapes)))
        for _ in linears
    ]
    initial_states = (torch.zeros(shape.batch, shape.hidden),) * cell.state_count
    torch.compiler.reset()  # otherwise earlier shapes count toward the recompilation limit
    compiled_step = torch.compile(functools.partial(cell.step, ops), dynamic=False)

    def forward(x):
        for linear, parameters in zip(linears, layer_weights, strict=True):
            weights = tuple(parameters)
            states = initial_states
            outputs = []
            for projection in linear(x).unbind():
                states = compiled_step(projection, states, weights)
                outputs.append(states[0])
            if linear is not linears[-1]:
                x = nn.functional.dropout(torch.stack(outputs), DROPOUT)
        return outputs[-1]

    return nn.ModuleList([linears, *layer_weights]), forward


def build_pytorch(shape, thread_count, precision="float32"):
    import torch

    warnings.filterwarnings("ignore")
    torch.set_num_threads(thread_count)
    torch.set_flush_denormal(True)
    stack, forward = build_torch_stack(torch, shape)
    head = torch.nn.Sequential(torch.nn.Dropout(DROPOUT), torch.nn.Linear(shape.hidden, 10))
    model = torch.nn.ModuleList([stack, head])
    parameters = list(model.parameters())
    optimizer = torch.optim.Adam(parameters, fused=True)
    x, y = map(torch.from_numpy, _make_batch(shape, shape.batch))
    x = x.transpose(0, 1).contiguous()

    def train_step():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            loss = torch.nn.functional.cross_entropy(head(forward(x)), y)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        return loss.item()

    def make_evaluator(batch_size):
        batch = torch.from_numpy(_make_batch(shape, batch_size)[0]).transpose(0, 1).contiguous()

        @torch.inference_mode()
        def evaluate():
            model.eval()
            return [head(forward(batch)) for _ in range(EVALUATION_IMAGE_COUNT // batch_size)]

        return evaluate

    return Workload(train_step, [make_evaluator(50), make_evaluator(_EVALUATION_BATCH_SIZE)])


def build_jax(shape, thread_count, precision="float32", unroll=2):
    """JAX uses every CPU. Inputs are projected before `lax.scan`, unrolled `unroll` times."""
    disable_malloc_trim(one_arena=True)
    import jax
    import jax.numpy as jnp

    def matmul(left, right):
        return jnp.matmul(
            left.astype(precision), right.astype(precision), preferred_element_type="float32"
        )

    ops = SimpleNamespace(
        sigmoid=jax.nn.sigmoid,
        tanh=jnp.tanh,
        matmul=matmul,
        split=lambda x, count: jnp.split(x, count, 1),
        layer_norm=lambda x, gain, bias: jax.nn.standardize(x) * gain + bias,
    )
    cell = CELLS[shape.cell]
    gate_width = cell.gate_count * shape.hidden
    recurrent_shapes = cell.get_weight_shapes(shape.hidden)
    layer_weights = [
        _initialize_weights((size, gate_width), (gate_width,), *recurrent_shapes)
        for size in _get_layer_input_sizes(shape)
    ]
    head_weights = _initialize_weights((shape.hidden, 10), (10,))
    initial_params = jax.tree.map(jnp.asarray, [*layer_weights, head_weights])

    def compute_logits(params, x, dropout_key=None):
        *layers, (head_kernel, head_bias) = params
        for depth, (kernel, bias, *weights) in enumerate(layers, 1):

            def scan_step(states, projection, weights=weights, is_top=depth == shape.layers):
                states = cell.step(ops, projection, states, weights)
                return states, None if is_top else states[0]

            initial_states = (jnp.zeros((x.shape[1], shape.hidden)),) * cell.state_count
            projections = matmul(x, kernel) + bias
            final_states, outputs = jax.lax.scan(
                scan_step, initial_states, projections, unroll=unroll
            )
            x = final_states[0] if outputs is None else outputs
            if dropout_key is not None:
                layer_key = jax.random.fold_in(dropout_key, depth)
                x = x * jax.random.bernoulli(layer_key, 1 - DROPOUT, x.shape) / (1 - DROPOUT)
        return x @ head_kernel + head_bias

    def compute_loss(params, x, y, dropout_key):
        log_probabilities = jax.nn.log_softmax(compute_logits(params, x, dropout_key))
        return -log_probabilities[jnp.arange(len(y)), y].mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def apply_update(state, x, y):
        params, means, squares, step = state
        gradients = jax.grad(compute_loss)(params, x, y, jax.random.key(step))
        norm = jnp.sqrt(sum((g * g).sum() for g in jax.tree.leaves(gradients)))
        gradients = jax.tree.map(lambda g: g / jnp.maximum(norm, 1), gradients)
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
        squares = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, squares, gradients)
        params = jax.tree.map(
            lambda p, m, s: p - 1e-3 * m / (s**0.5 + 1e-8), params, means, squares
        )
        return params, means, squares, step + 1

    moments = [jax.tree.map(jnp.zeros_like, initial_params) for _ in range(2)]
    state = (initial_params, *moments, jnp.int32(0))
    x, y = map(jnp.asarray, _make_batch(shape, shape.batch))
    x = x.swapaxes(0, 1)
    batch = jnp.asarray(_make_batch(shape, _EVALUATION_BATCH_SIZE)[0]).swapaxes(0, 1)
    predict = jax.jit(compute_logits)

    def train_step():
        nonlocal state
        state = jax.block_until_ready(apply_update(state, x, y))

    def evaluate():
        params = state[0]
        return [predict(params, batch).block_until_ready() for _ in range(_EVALUATION_BATCH_COUNT)]

    return Workload(train_step, [evaluate])


def _import_tensorflow(thread_count, legacy_keras):
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_USE_LEGACY_KERAS=str(int(legacy_keras)))
    warnings.filterwarnings("ignore")
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")
    tf.config.threading.set_intra_op_parallelism_threads(thread_count)
    tf.config.threading.set_inter_op_parallelism_threads(thread_count)
    return tf


def _build_keras_model(keras, shape):
    cell = CELLS[shape.cell]
    layers = keras.layers
    ops = SimpleNamespace(
        sigmoid=keras.ops.sigmoid,
        tanh=keras.ops.tanh,
        matmul=keras.ops.matmul,
        split=lambda x, count: keras.ops.split(x, count, 1),
        layer_norm=keras.ops.layer_normalization,
    )

    class CustomCell(layers.Layer):
        state_size = [shape.hidden] * cell.state_count
        output_size = shape.hidden

        def build(self, input_shape):
            weight_shapes = cell.get_weight_shapes(shape.hidden)
            self.step_weights = [self.add_weight(weight_shape) for weight_shape in weight_shapes]

        def call(self, projection, states):
            states = cell.step(ops, projection, states, self.step_weights)
            return states[0], list(states)

    builtin_classes = {"lstm": layers.LSTM, "gru": layers.GRU, "rnn": layers.SimpleRNN}
    model = keras.Sequential([keras.Input((shape.steps, shape.input_size))])
    for layer_index in range(shape.layers):
        return_sequences = layer_index < shape.layers - 1
        if shape.cell in builtin_classes:
            model.add(builtin_classes[shape.cell](shape.hidden, return_sequences=return_sequences))
        else:
            model.add(layers.Dense(cell.gate_count * shape.hidden))
            model.add(layers.RNN(CustomCell(), return_sequences=return_sequences))
        model.add(layers.Dropout(DROPOUT))
    model.add(layers.Dense(10))
    return model


def build_keras_on_tensorflow(shape, thread_count, xla=False):
    tf = _import_tensorflow(thread_count, legacy_keras=False)
    import keras

    model = _build_keras_model(keras, shape)
    optimizer = keras.optimizers.Adam(global_clipnorm=1.0)
    optimizer.build(model.trainable_variables)
    x, y = map(tf.constant, _make_batch(shape, shape.batch))
    batch = tf.constant(_make_batch(shape, _EVALUATION_BATCH_SIZE)[0])
    predict = tf.function(model, jit_compile=xla)

    @tf.function(jit_compile=xla)
    def apply_update(x, y):
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
        optimizer.apply(tape.gradient(loss, model.trainable_variables))
        return loss

    def evaluate():
        return [predict(batch).numpy() for _ in range(_EVALUATION_BATCH_COUNT)]

    return Workload(lambda: apply_update(x, y).numpy(), [evaluate])


def build_keras_on_jax(shape, thread_count):
    disable_malloc_trim(one_arena=True)
    os.environ["KERAS_BACKEND"] = "jax"
    _import_tensorflow(thread_count, legacy_keras=False)  # Keras imports it on any back end
    import keras

    model = _build_keras_model(keras, shape)
    x, y = _make_batch(shape, shape.batch)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(global_clipnorm=1.0), loss, jit_compile=True)
    return Workload(lambda: model.train_on_batch(x, y), [])


def build_tf1_graph(shape, thread_count, keep_probability=1 - DROPOUT, clip=True):
    """Return a TF1Graph of a MultiRNNCell of LSTMs, with its variables initialized."""
    tf = _import_tensorflow(thread_count, legacy_keras=True).compat.v1
    rnn_cell = tf.nn.rnn_cell
    with tf.Graph().as_default():
        x = tf.placeholder(tf.float32, (None, shape.steps, shape.input_size))
        y = tf.placeholder(tf.int64, (None,))
        keep_prob = tf.placeholder_with_default(keep_probability, ())
        cells = [
            rnn_cell.DropoutWrapper(rnn_cell.LSTMCell(shape.hidden), output_keep_prob=keep_prob)
            for _ in range(shape.layers)
        ]
        outputs, _ = tf.nn.dynamic_rnn(rnn_cell.MultiRNNCell(cells), x, dtype=tf.float32)
        readout = tf.Variable(tf.truncated_normal((shape.hidden, 10), stddev=0.1))
        logits = outputs[:, -1] @ readout + tf.Variable(tf.fill((10,), 0.1))
        loss = tf.losses.sparse_softmax_cross_entropy(y, logits)
        variables = tf.trainable_variables()
        gradients = tf.gradients(loss, variables)
        if clip:
            gradients, _ = tf.clip_by_global_norm(gradients, 1.0)
        train_op = tf.train.AdamOptimizer().apply_gradients(zip(gradients, variables, strict=True))
        session = tf.Session()
        session.run(tf.global_variables_initializer())
    return TF1Graph(session, x, y, keep_prob, train_op, logits)


def build_tf1(shape, thread_count):
    graph = build_tf1_graph(shape, thread_count)
    x, y = _make_batch(shape, shape.batch)
    train_feed = {graph.x: x, graph.y: y}
    feed = {graph.x: _make_batch(shape, _EVALUATION_BATCH_SIZE)[0], graph.keep_prob: 1.0}

    def evaluate():
        return [graph.session.run(graph.logits, feed) for _ in range(_EVALUATION_BATCH_COUNT)]

    return Workload(lambda: graph.session.run(graph.train_op, train_feed), [evaluate])


def _build_onnx_model(shape):
    """Return a serialized graph from x [T, B, I] to the logits, with ONNX's LSTM operator."""
    from onnx import TensorProto, helper, numpy_helper

    gate_width = 4 * shape.hidden
    head_kernel, head_bias = _initialize_weights((shape.hidden, 10), (10,))
    arrays = {"head_kernel": head_kernel, "head_bias": head_bias, "state_axis": np.array([0])}
    nodes = []
    for index, size in enumerate(_get_layer_input_sizes(shape)):
        shapes = (size, gate_width), (shape.hidden, gate_width), (2 * gate_width,)
        names = [f"W{index}", f"R{index}", f"B{index}"]
        for name, weight in zip(names, _initialize_weights(*shapes), strict=True):
            arrays[name] = weight.T[None]
        is_top = index == shape.layers - 1
        outputs = ["", "h"] if is_top else [f"y{index}"]
        inputs = [f"x{index}", *names]
        nodes.append(helper.make_node("LSTM", inputs, outputs, hidden_size=shape.hidden))
        if not is_top:
            arrays["direction_axis"] = np.array([1])
            nodes.append(
                helper.make_node("Squeeze", [*outputs, "direction_axis"], [f"x{index + 1}"])
            )
    nodes.append(helper.make_node("Squeeze", ["h", "state_axis"], ["features"]))
    nodes.append(helper.make_node("Gemm", ["features", "head_kernel", "head_bias"], ["logits"]))
    input_shape = (shape.steps, "B", shape.input_size)
    graph = helper.make_graph(
        nodes,
        "classifier",
        [helper.make_tensor_value_info("x0", TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ("B", 10))],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    return helper.make_model_gen_version(
        graph, opset_imports=[helper.make_opsetid("", 17)]
    ).SerializeToString()


def build_onnxruntime(shape, thread_count):
    """Inference only. The threads either share each batch, or run one batch each."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    model = _build_onnx_model(shape)

    def make_evaluator(batch_size, intra_op_threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = intra_op_threads
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        batch = np.ascontiguousarray(_make_batch(shape, batch_size)[0].swapaxes(0, 1))
        feeds = [{"x0": batch}] * (EVALUATION_IMAGE_COUNT // batch_size)
        executor = ThreadPoolExecutor(thread_count // intra_op_threads)
        return lambda: list(executor.map(functools.partial(session.run, None), feeds))

    settings = itertools.product((20, 50, _EVALUATION_BATCH_SIZE), sorted({1, thread_count}))
    return Workload(None, list(itertools.starmap(make_evaluator, settings)))


BUILDERS = {
    "ours": build_seqmnist,
    "ours, default": functools.partial(build_seqmnist, precision="auto"),
    "ours, every row": functools.partial(build_seqmnist, blank_rows=False),
    "PyTorch": build_pytorch,
    "PyTorch, bfloat16": functools.partial(build_pytorch, precision="bfloat16"),
    "JAX": build_jax,
    "JAX, bfloat16": functools.partial(build_jax, precision="bfloat16"),
    "Keras": build_keras_on_tensorflow,
    "Keras, XLA": functools.partial(build_keras_on_tensorflow, xla=True),
    "Keras on JAX": build_keras_on_jax,
    "TF1": build_tf1,
    "onnxruntime": build_onnxruntime,
}

_workload_cache = {}


def _get_workload(name, shape, thread_count):
    """Cache the latest workload to avoid recompiling. The previous one is freed before a build."""
    key = (name, shape, thread_count)
    if key not in _workload_cache:
        _workload_cache.clear()
        _workload_cache[key] = BUILDERS[name](shape, thread_count)
    return _workload_cache[key]


def measure_step_seconds(name, shape, thread_count):
    return measure_median_seconds(_get_workload(name, shape, thread_count).train_step, 0.4)


def measure_mean_step_seconds(shape, thread_count, duration):
    """Train seqmnist for `duration` seconds. Unlike a median, the mean includes rare stalls."""
    train_step = _get_workload("ours, default", shape, thread_count).train_step
    durations = [time_call(train_step)]
    while sum(durations) < duration:
        durations.append(time_call(train_step))
    return statistics.fmean(durations)


def measure_evaluation_seconds(name, shape, thread_count):
    """Return the time at the implementation's fastest batch size."""
    evaluators = _get_workload(name, shape, thread_count).evaluators
    return min(measure_median_seconds(evaluate, 0.3) for evaluate in evaluators)
