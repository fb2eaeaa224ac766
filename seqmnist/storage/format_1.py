"""Migration of format 1, which release 0.1 wrote. A migrated model keeps its scores and resumes."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from seqmnist.cells import BUILTIN_CELLS, Cell
from seqmnist.compiler.step import Arrays, Step
from seqmnist.config import Config, Settings, parse_settings
from seqmnist.data.preprocessing import transforms
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.model.architecture import trace_layers
from seqmnist.model.objectives.classification import ClassificationObjective
from seqmnist.tasks import make_task
from seqmnist.tasks.image import ImageTask
from seqmnist.utils.serialization import serialize_fields

_IMPLICIT_SETTINGS = {
    "precision": "float32",
    "target": "classes",
    "class_weights": "none",
    "calibrate": False,
}


def upgrade_settings(settings: Settings) -> Settings:
    """Add the options that format 1 did not have, with the values that it implied."""
    return _IMPLICIT_SETTINGS | settings


def upgrade_info(info: dict[str, Any]) -> dict[str, Any]:
    """Add the fields of run.json that format 1 did not have."""
    names = ("loss", "accuracy", info.get("headline", "accuracy"))
    defaults = {
        "metrics": {
            name: serialize_fields(ClassificationObjective.metric_specs[name])
            for name in names
            if name in ClassificationObjective.metric_specs
        },
        "precision": "float32",
        "cell_digest": None,
        "cell_options": {},
        "scale": f"{info.get('classes', 0):,} tokens" if info.get("task") == "lm" else None,
    }
    return defaults | info


def upgrade_description(description: dict[str, Any]) -> dict[str, Any]:
    """Map a checkpoint's description to the current keys. `upgrade_cell` fills in the cells."""
    settings = upgrade_settings(parse_settings(description["config"]))
    return {
        "config": settings,
        "encoding": _upgrade_encoding(description["encoding"], Config(**settings)),
        "cells": [],
        "fingerprints": description["fingerprints"],
        "step": description["step"],
        "learnt": {},
        "calibration": {},
        "division": "",
        "data_format": 1,
        "position": _upgrade_train_state(description["progress"]),
    }


def upgrade_cell(
    cell: Cell, config: Config, preprocessor: Preprocessor, weights: Arrays, moments: Arrays
) -> tuple[tuple[Step, ...], Arrays, Arrays]:
    """Return the steps, which format 1 did not store, and the renamed weights and moments."""
    steps = trace_layers(cell, config, make_task(config).get_input_dimensions(preprocessor))
    if convert := _KERAS_CONVERTERS.get(config.cell):
        weights = _convert_keras_layers(weights, convert, np.sum)
        moments = _convert_keras_layers(moments, convert, np.mean)
    elif config.cell not in BUILTIN_CELLS:
        weights = _name_numbered_weights(weights, steps)
        moments = _name_numbered_weights(moments, steps)
    return steps, weights, moments


def _convert_keras_gru(
    kernel: Any, recurrent_kernel: Any, biases: Any, reduce_biases: Callable[..., Any]
) -> Arrays:
    """Keras has two biases per gate. Their values add up, and their moments are equal."""
    gate_width = 2 * len(recurrent_kernel)
    return {
        "gates": np.vstack([kernel[:, :gate_width], recurrent_kernel[:, :gate_width]]),
        "gates_bias": reduce_biases(biases[:, :gate_width], axis=0),
        "from_input": kernel[:, gate_width:],
        "from_input_bias": biases[0, gate_width:],
        "from_state": recurrent_kernel[:, gate_width:],
        "from_state_bias": biases[1, gate_width:],
    }


def _convert_keras_rnn(
    kernel: Any, recurrent_kernel: Any, bias: Any, reduce_biases: Callable[..., Any]
) -> Arrays:
    return {"kernel": np.vstack([kernel, recurrent_kernel]), "bias": bias}


_KERAS_CONVERTERS: dict[str, Callable[..., Arrays]] = {
    "gru": _convert_keras_gru,
    "rnn": _convert_keras_rnn,
}


def _convert_keras_layers(
    arrays: Arrays, convert: Callable[..., Arrays], reduce_biases: Callable[..., Any]
) -> Arrays:
    """Replace each layer's arrays PREFIX/0, PREFIX/1 and PREFIX/2 by the result of `convert`."""
    converted = dict(arrays)
    for prefix in [name.removesuffix("0") for name in arrays if name.endswith("/0")]:
        keras_arrays = [converted.pop(f"{prefix}{index}") for index in range(3)]
        for name, array in convert(*keras_arrays, reduce_biases).items():
            converted[prefix + name] = np.ascontiguousarray(array)
    return converted


def _name_numbered_weights(arrays: Arrays, steps: Sequence[Step]) -> Arrays:
    """Replace weight indices by names. An index out of range stays, for the engine to reject."""
    renamed = {}
    for name, array in arrays.items():
        if match := re.fullmatch(r"(?P<prefix>.*layer(?P<layer>\d+)/\w+/)(?P<index>\d+)", name):
            declarations = list(steps[int(match["layer"]) - 1].weights.items())
            if (index := int(match["index"])) < len(declarations):
                weight_name, declaration = declarations[index]
                name = match["prefix"] + weight_name
                if not declaration.shape and array.size == 1:
                    array = array.reshape(())
        renamed[name] = array
    return renamed


def _upgrade_encoding(encoding: dict[str, Any], config: Config) -> dict[str, Any]:
    """Build the transforms from the stored mean, std and permutation, and from the options."""
    fields = dict(encoding)
    mean = fields.pop("mean")
    std = fields.pop("std")
    permutation = fields.pop("permutation")
    pipeline: list[transforms.Transform] = []
    if fields["image_shape"]:
        pipeline = ImageTask(config).make_transforms(fields["image_shape"], mean, std, permutation)
    elif fields["features"]:
        if config.standardize_each:  # over the whole sequence, even in a causal model
            pipeline.append(transforms.StandardizeSequence())
        if config.deltas:
            pipeline.append(transforms.AppendDeltas())
        pipeline.append(transforms.Standardize(mean, std))
    return fields | {"transforms": list(map(transforms.serialize_transform, pipeline))}


def _upgrade_train_state(train_state: dict[str, Any]) -> dict[str, Any]:
    if not train_state:
        return {}
    loss, correct_count, weight = train_state["totals"]
    return train_state | {"totals": {"loss": loss, "accuracy": correct_count, "weight": weight}}
