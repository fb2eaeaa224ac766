"""Export of a checkpoint to a file that runs without seqmnist."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from seqmnist.compiler.ir import topological_sort
from seqmnist.errors import InputError, import_optional_dependency
from seqmnist.export.builder import GraphBuilder
from seqmnist.export.graph import build_graph
from seqmnist.inference.model import Model
from seqmnist.inference.stream import get_streaming_restriction
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.storage.private_paths import get_model_paths
from seqmnist.utils.output_files import check_output, write_output


def export_model(
    source: Path, output: Path, stateful: bool = False, cell: str | None = None
) -> None:
    """Write the checkpoint `source` to `output`, whose suffix selects the format.

    A `stateful` model also takes `state` and returns `next_state`, to read a sequence in chunks.
    """
    suffix = output.suffix.lower()
    if suffix not in (".onnx", ".keras"):
        raise InputError(f"{output}: expected the suffix .onnx or .keras, got {output.suffix!r}.")
    check_output(output)
    _check_exportable(Checkpoint.load(source))  # before `Model` asks for --cell to no purpose
    model = Model(source, cell=cell)
    _check_exportable(model.checkpoint)  # loading traces the steps that format 1 does not store
    if stateful and (reason := get_streaming_restriction(model.task, model.preprocessor)):
        raise InputError(f"--stateful needs a model that reads no future steps, but {reason}.")
    builder = _create_builder(suffix)
    outputs = build_graph(builder, model, stateful)
    content = builder.serialize_model(outputs, _serialize_metadata(model))
    write_output(output, content, get_model_paths(model.path, model.config, output))


def _create_builder(suffix: str) -> GraphBuilder:
    if suffix == ".onnx":
        import_optional_dependency("onnx")
        from seqmnist.export.onnx_format import OnnxBuilder

        return OnnxBuilder()
    from seqmnist.export.keras_format import KerasBuilder

    return KerasBuilder()


def _check_exportable(checkpoint: Checkpoint) -> None:
    """Raise InputError unless the cell is compiled, and deterministic in inference mode."""
    cell_name = checkpoint.config.cell
    for step in checkpoint.cell_steps:
        if step.unsupported_operation:
            raise InputError(
                f"the cell {cell_name} cannot be exported, because it could not be compiled: it "
                f"uses {step.unsupported_operation}."
            )
        values = topological_sort(step.specialize_mode(False).results)
        if any(value.operation == "uniform" for value in values):
            raise InputError(
                f"the cell {cell_name} cannot be exported, because it draws random numbers "
                "outside training."
            )


def _serialize_metadata(model: Model) -> str:
    """Return the JSON metadata: the labels, the decision rule, and how text is tokenized."""
    settings = model.checkpoint.config.to_settings()
    metadata: dict[str, Any] = {
        name: settings[name] for name in ("task", "tokens", "max_length") if name in settings
    }
    if labels := model.preprocessor.labels:
        offsets = model.architecture.objective.get_decision_scores(np.zeros(len(labels)))
        metadata["decision_weights"] = np.exp(offsets).tolist()
    stored_fields = model.preprocessor.to_json()
    for name in ("labels", "vocabularies", "columns", "targets"):
        metadata[name] = stored_fields[name]
    return json.dumps(metadata)
