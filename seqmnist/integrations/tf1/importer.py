"""Import of a TensorFlow 1 checkpoint as a finished run."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from seqmnist.config import parse_settings
from seqmnist.config.presets import collect_settings
from seqmnist.integrations.tf1.reader import find_checkpoint_prefix, read_tensors
from seqmnist.integrations.tf1.weights import LSTM_GATE_COUNT, map_tensors_to_weights
from seqmnist.storage.run import check_run_name
from seqmnist.training.plan import make_plan
from seqmnist.training.result import TrainingResult
from seqmnist.training.trainer import create_imported_run

_MIN_PLAUSIBLE_ACCURACY = 0.5


class ImportResult(NamedTuple):
    result: TrainingResult
    warnings: list[str]


def import_checkpoint(
    source: Path, forget_bias: float, runs_dir: Path, name: str | None
) -> ImportResult:
    """Create a run in `runs_dir` from the MNIST LSTM classifier at `source`.

    The model is assumed to read pixels in [0, 1], as in TensorFlow's tutorials.
    """
    parse_settings({"forget_bias": forget_bias})  # validates it before any slow work
    check_run_name(runs_dir, name)
    prefix = find_checkpoint_prefix(source)
    weights = map_tensors_to_weights(read_tensors(prefix), forget_bias, prefix)
    kernels = [value for key, value in weights.items() if key.endswith("forward/kernel")]
    hidden_sizes = [kernel.shape[1] // LSTM_GATE_COUNT for kernel in kernels]
    input_width = len(kernels[0]) - hidden_sizes[0]
    options = {
        "layers": len(hidden_sizes),
        "hidden": hidden_sizes,
        "sequence": "pixels" if input_width == 1 else "rows",
        "forget_bias": forget_bias,
    }
    plan = make_plan(collect_settings(options, "tutorial"))
    digest = hashlib.sha256(b"".join(value.tobytes() for value in weights.values())).hexdigest()
    result = create_imported_run(
        plan, weights, runs_dir, name, source=f"{prefix.name}-{digest[:6]}"
    )
    accuracy = result["val"]["accuracy"]
    if accuracy >= _MIN_PLAUSIBLE_ACCURACY:
        return ImportResult(result, [])
    warning = (
        f"the validation accuracy is only {accuracy:.1%}. Check --forget-bias. The original "
        "script must have fed rows of pixels in [0, 1] and read the last output."
    )
    return ImportResult(result, [warning])
