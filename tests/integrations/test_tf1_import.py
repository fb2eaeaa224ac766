import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import seqmnist
from seqmnist.engines.tensorflow.tf_keras_import import legacy_cells
from seqmnist.integrations.tensorflow.tf_import import tf
from tests.helpers import load_mnist_test, write_file

v1 = tf.compat.v1
IMAGES = load_mnist_test().items[:20]


class VariableNames(NamedTuple):
    scope_template: str  # `{}` is the layer index
    kernel: str
    bias: str


NAMES_BY_RELEASE = {
    "0.12": VariableNames("RNN/MultiRNNCell/Cell{}/BasicLSTMCell/Linear/", "Matrix", "Bias"),
    "0.12 LSTMCell": VariableNames("my/scope/RNN/MultiRNNCell/Cell{}/LSTMCell/", "W_0", "B"),
    "1.0": VariableNames("rnn/multi_rnn_cell/cell_{}/basic_lstm_cell/", "weights", "biases"),
    "1.2": None,  # the cells' default names
}


def save_tf1_checkpoint(
    hidden_sizes, names=None, format_version=2, has_input_projection=False, **cell_options
):
    """Train a MultiRNNCell for one Adam step, save it in old/, and return its log probabilities."""
    os.mkdir("old")
    with tf.Graph().as_default():
        x = tf.constant(IMAGES[..., 0] / 255, tf.float32)
        if has_input_projection:
            x = tf.tensordot(x, v1.get_variable("w_in", (28, 16)), 1)
        cells = [legacy_cells.LSTMCell(size, **cell_options) for size in hidden_sizes]
        outputs, _ = v1.nn.dynamic_rnn(legacy_cells.MultiRNNCell(cells), x, dtype=tf.float32)
        readout_kernel = v1.Variable(tf.random.normal((outputs.shape[-1], 10)))
        readout_bias = v1.Variable(tf.random.normal((10,)))
        log_probabilities = tf.nn.log_softmax(outputs[:, -1] @ readout_kernel + readout_bias)
        optimizer = v1.train.AdamOptimizer(0.1)
        train_op = optimizer.minimize(log_probabilities[0, 0], v1.train.create_global_step())
        variables = {variable.op.name: variable for variable in v1.global_variables()}
        if names:
            variables = rename_cell_variables(variables, cells, names)
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            session.run(train_op)
            saver = v1.train.Saver(variables, write_version=format_version)
            saver.save(session, "old/model.ckpt", global_step=7)
            return session.run(log_probabilities)


def rename_cell_variables(variables, cells, names):
    """Rename each cell's kernel and bias, and their optimizer slots."""
    for layer_index, cell in enumerate(cells):
        scope = names.scope_template.format(layer_index)
        for weight, leaf in zip(cell.weights, (names.kernel, names.bias), strict=True):
            variables = {
                name.replace(weight.op.name, scope + leaf): variable
                for name, variable in variables.items()
            }
    return variables


def compute_log_probabilities(run):
    model = seqmnist.load(run)
    return model.evaluator.predict(model.task.encode(model.read_inputs(IMAGES), model.preprocessor))


@pytest.mark.parametrize(
    ("release", "format_version", "source"),
    [
        ("0.12", 1, "old/model.ckpt-7"),
        ("0.12 LSTMCell", 1, "old"),
        ("1.0", 2, "old/model.ckpt-7.index"),
        ("1.2", 2, "old/model.ckpt-7"),
    ],
)
def test_import_reproduces_log_probabilities(run_cli, release, format_version, source):
    expected = save_tf1_checkpoint([12, 10], NAMES_BY_RELEASE[release], format_version)
    run_cli("import", source, "--name", "a")
    np.testing.assert_allclose(compute_log_probabilities("runs/a"), expected, atol=1e-4)


def test_import_applies_custom_forget_bias_and_sorts_layers_numerically(run_cli):
    expected = save_tf1_checkpoint([4] * 11, forget_bias=0.25)
    run_cli("import", "old", "--name", "a", "--forget-bias", 0.25)
    np.testing.assert_allclose(compute_log_probabilities("runs/a"), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "expected_name"),
    [
        ({"use_peepholes": True}, "w_f_diag"),
        ({"has_input_projection": True}, "w_in"),
        ({"num_proj": 5}, "projection"),
    ],
)
def test_import_lists_unsupported_variables_and_writes_nothing(run_cli, options, expected_name):
    save_tf1_checkpoint([12], **options)
    assert expected_name in run_cli("import", "old", exit_code=2).stderr
    assert os.listdir() == ["old"]


def test_import_rejects_corrupt_checkpoint(run_cli):
    save_tf1_checkpoint([12])
    shard = next(Path("old").glob("*.data-*"))
    shard.write_bytes(shard.read_bytes()[:100])
    for source in ("old", write_file("notes.txt", "not a checkpoint")):
        assert "damaged" in run_cli("import", source, exit_code=2).stderr


def test_imported_2016_checkpoint_evaluates_exports_and_fine_tunes(run_cli, corpora_directory):
    run_cli("import", corpora_directory / "tf1/model-150", "--name", "old")
    assert json.loads(run_cli("eval", "--json").stdout)["accuracy"] == 0.841
    run_cli("export", "--output", "old.onnx")
    result = run_cli("train", "--init-from", "runs/old", "--steps", 200, "--json")
    assert json.loads(result.stdout)["test"]["accuracy"] > 0.9
    assert [group["verdict"] for group in seqmnist.compare().groups] == ["best", "best"]
