"""Importing and configuring TensorFlow, and the errors for a broken installation."""

import sys
from pathlib import Path
from unittest import mock

import pytest

from seqmnist.config import Config
from seqmnist.engines import choose_engine, has_gpu
from seqmnist.errors import InputError
from seqmnist.integrations.tensorflow.tf_import import tf
from tests.engines.engine_fixtures import make_small_engine, run_python

TRAIN_COMMAND = ["train", "--data", "adding:4", "--steps", "1", "--hidden", "4", "--threads", "1"]

# TensorFlow reports a failure of its native library in this form.
BROKEN_TENSORFLOW = """
try:
    raise OSError("libtensorflow_cc.so: cannot open shared object file")
except OSError:
    raise ImportError("Traceback (most recent call last):\\n\\nFailed to load the native runtime.")
"""


@pytest.fixture
def broken_tensorflow():
    """Shadow TensorFlow for subprocesses, which import from the working directory first."""
    Path("tensorflow.py").write_text(BROKEN_TENSORFLOW)


@pytest.mark.parametrize(
    "options", [("--engine", "cells"), ("--engine", "keras"), ("--cell", "keras.layers:GRUCell")]
)
def test_failed_tensorflow_import_reports_cause_in_one_line(broken_tensorflow, options):
    result = run_python("-m", "seqmnist", *TRAIN_COMMAND, *options)
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert line.startswith("Error: ")
    assert "OSError: libtensorflow_cc.so: cannot open" in line
    assert not list(Path().glob("runs/*"))


def test_failed_tensorflow_import_does_not_stop_fused_engine(broken_tensorflow):
    script = """
from unittest import mock
from seqmnist.cli import main
from seqmnist.engines import has_gpu

with mock.patch("ctypes.CDLL"):  # NVIDIA's driver loads
    assert not has_gpu()
main()
"""
    result = run_python("-c", script, *TRAIN_COMMAND)
    assert result.returncode == 0, result.stderr


def test_mismatched_tf_keras_version_reports_install_command(run_cli, monkeypatch):
    monkeypatch.setattr(tf, "__version__", "2.99.1")
    for module in ("multi_rnn_cell", "tf_keras_import"):
        monkeypatch.delitem(sys.modules, f"seqmnist.engines.tensorflow.{module}", raising=False)
    result = run_cli(*TRAIN_COMMAND, "--engine", "cells", exit_code=2)
    assert 'pip install "tf-keras==2.99.*"' in result.stderr
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("engine_name", "cell"), [("keras", "lstm"), ("fused", "keras.layers:GRUCell")]
)
def test_other_keras_backend_is_rejected(monkeypatch, engine_name, cell):
    monkeypatch.setattr("keras.backend.backend", lambda: "jax")
    with pytest.raises(InputError, match="KERAS_BACKEND=tensorflow"):
        make_small_engine(engine_name, cell=cell)


def test_auto_selects_fused_engine_on_gpu_machine(monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", mock.Mock())
    monkeypatch.setattr("seqmnist.integrations.tensorflow.tf_import.HAS_GPU", True)
    assert has_gpu()
    assert choose_engine(Config(), mock.Mock(unsupported_operation="")) == "fused"


def test_gpu_memory_growth_is_enabled():
    script = """
import os, sys
from unittest import mock
from seqmnist.integrations.tensorflow.import_guard import quiet_import

with quiet_import():
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
tf = sys.modules["tensorflow"] = mock.Mock()
tf.config.list_physical_devices.return_value = ["GPU:0"]
from seqmnist.engines.tensorflow.setup import configure_tensorflow

configure_tensorflow(1)
tf.config.experimental.set_memory_growth.assert_called_once_with("GPU:0", True)
"""
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr


def test_keras_layer_changes_no_process_settings():
    """`seqmnist.layers` is imported before TensorFlow, when the import guard would be active."""
    script = """
import gc, os, sys

def record_event(event, arguments):
    if event == "ctypes.dlsym" and arguments[1] == "mallopt":
        violations.append("mallopt")

violations = []
sys.addaudithook(record_event)
os.dup2 = lambda *arguments: violations.append("dup2")
gc.freeze = lambda: violations.append("freeze")
os.environ.pop("KERAS_BACKEND", None)

from seqmnist.layers import RNN
import keras, tensorflow as tf

with tf.GradientTape() as tape:
    layer = RNN(keras.layers.SimpleRNNCell(2))
    output = layer(tf.ones((1, 2, 3)), training=True)
tape.gradient(output, layer.trainable_weights)
assert not violations, violations
for name in ("KERAS_BACKEND", "TF_ENABLE_ONEDNN_OPTS", "TF_FORCE_GPU_ALLOW_GROWTH"):
    assert name not in os.environ, name
"""
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr
