"""Latency of one streaming step of a 1x128 LSTM, called from Python on one thread.

    python -m benchmarks.stream

Each implementation scales a raw frame of 9 floats, runs one step, and returns the largest of 6
class probabilities. All have the same weights, and their outputs are checked to agree.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import seqmnist
from benchmarks.common import print_header, print_row

I = 9
H = 128
C = 6
FRAMES = np.random.default_rng(0).standard_normal((500, I)).astype(np.float32)


class FoldedWeights(NamedTuple):
    input_kernel: np.ndarray  # [4 * H, I]
    recurrent_kernel: np.ndarray  # [4 * H, H]
    bias: np.ndarray  # [4 * H]
    readout_kernel: np.ndarray  # [H, C]
    readout_bias: np.ndarray  # [C]


def build_seqmnist_step(model):
    stream = model.stream()
    return lambda frame: stream.step(frame)["probability"]


def fold_weights(model):
    """Fold the input scaling and the temperature into the weights, to minimize the peers' work."""
    weights = model.checkpoint.weights
    scaler = model.preprocessor.transforms[-1]
    input_kernel, recurrent_kernel = np.split(weights["layer1/forward/kernel"], [I])
    input_kernel = input_kernel / np.array(scaler.std, np.float32)[:, None]
    temperature = np.float32(model.architecture.objective.temperature)
    return FoldedWeights(
        input_kernel=input_kernel.T,
        recurrent_kernel=recurrent_kernel.T,
        bias=weights["layer1/forward/bias"] - np.array(scaler.mean, np.float32) @ input_kernel,
        readout_kernel=weights["readout/kernel"] / temperature,
        readout_bias=weights["readout/bias"] / temperature,
    )


def build_onnxruntime_step(model):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    def describe_tensors(**widths):
        return [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 1, width))
            for name, width in widths.items()
        ]

    weights = fold_weights(model)
    gate_order = np.arange(4 * H).reshape(4, H)[[0, 3, 1, 2]].ravel()  # ONNX uses i, o, f, g
    arrays = {
        "W": weights.input_kernel[gate_order][None],
        "R": weights.recurrent_kernel[gate_order][None],
        "B": np.pad(weights.bias[gate_order], (0, 4 * H))[None],
        "V": weights.readout_kernel,
        "b": weights.readout_bias,
    }
    nodes = [
        helper.make_node(
            "LSTM", ["x", "W", "R", "B", "", "h", "c"], ["", "h2", "c2"], hidden_size=H
        ),
        helper.make_node("MatMul", ["h2", "V"], ["projection"]),
        helper.make_node("Add", ["projection", "b"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["p"]),
    ]
    inputs = describe_tensors(x=I, h=H, c=H)
    outputs = describe_tensors(p=C, h2=H, c2=H)
    constants = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "step", inputs, outputs, constants)
    onnx_model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx_model.SerializeToString(), options)
    h = np.zeros((1, 1, H), np.float32)
    c = np.zeros((1, 1, H), np.float32)

    def step(frame):
        nonlocal h, c
        feed = {"x": frame[None, None], "h": h, "c": c}
        probabilities, h, c = session.run(["p", "h2", "c2"], feed)
        return max(probabilities.tolist()[0][0])

    return step


def build_pytorch_step(model):
    import torch

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    input_kernel, recurrent_kernel, bias, readout, readout_bias = map(
        torch.tensor, fold_weights(model)
    )
    cell = torch.nn.LSTMCell(I, H)
    state = None
    cell.load_state_dict(
        {
            "weight_ih": input_kernel,
            "weight_hh": recurrent_kernel,
            "bias_ih": bias,
            "bias_hh": torch.zeros_like(bias),
        }
    )

    def step(frame):
        nonlocal state
        state = cell(torch.from_numpy(frame[None]), state)
        return max(torch.addmm(readout_bias, state[0], readout).softmax(1).tolist()[0])

    return step


def measure_step_microseconds(step):
    """Return the mean CPU time of `step` over `FRAMES`."""
    start_time = time.thread_time()
    for frame in FRAMES:
        step(frame)
    return (time.thread_time() - start_time) / len(FRAMES) * 1e6


def main(directory):
    data = FRAMES.reshape(50, 10, I), np.arange(50) % C
    options = {"layers": 1, "hidden": H, "bidirectional": False, "per_sequence": True}
    result = seqmnist.train(
        data=data, task="frames", steps=5, runs_dir=directory, progress=False, **options
    )
    model = seqmnist.load(result["run"], threads=1)
    steps = {
        "seqmnist": build_seqmnist_step(model),
        "onnxruntime": build_onnxruntime_step(model),
        "PyTorch": build_pytorch_step(model),
    }
    expected, *peer_outputs = ([step(frame) for frame in FRAMES] for step in steps.values())
    for actual in peer_outputs:
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    repeats = [list(map(measure_step_microseconds, steps.values())) for _ in range(15)]
    print_header("Program", "Median µs a step")
    for name, durations in zip(steps, zip(*repeats, strict=True), strict=True):
        print_row(name, f"{statistics.median(durations):.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
