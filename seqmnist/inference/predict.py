"""Prediction: reading new inputs with a model's stored schema, and running the model on them."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from seqmnist.config import COLUMN_OPTIONS, FILE_OPTIONS, OPTIONS, Config, parse_settings
from seqmnist.data.datasets.in_memory import is_data_frame
from seqmnist.data.input_spec import ImageSpec
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.records import Records
from seqmnist.errors import InputError
from seqmnist.evaluation.evaluator import Evaluator
from seqmnist.tasks import make_task
from seqmnist.tasks.base import Task
from seqmnist.tasks.decoding import Prediction

type Row = dict[str, Any]  # column name -> value

_CHUNK_SIZE = 8192  # items that are encoded and predicted together
PER_STEP_KEYS = frozenset({"labels", "probabilities", "values"})  # of a per-step `Prediction`


def make_reading_task(
    config: Config, preprocessor: Preprocessor, options: dict[str, Any], **sources: Any
) -> Task:
    """Return the model's task, configured to read new files with the user's file `options`.

    The preprocessor's stored column roles replace the file options of training. `sources`
    override config fields such as `data`.
    """
    if unknown_names := options.keys() - set(FILE_OPTIONS):
        raise InputError(f"{', '.join(unknown_names)}: only {', '.join(FILE_OPTIONS)} apply here.")
    defaults = {name: OPTIONS[name].default for name in FILE_OPTIONS}
    if not preprocessor.roles:  # format 1 stores no roles, only the options
        # New files of images or texts often have other columns, so positions do not carry over.
        keeps_positions = make_task(config).per_step or config.per_sequence
        for name in COLUMN_OPTIONS:
            columns = getattr(config, name)
            defaults[name] = columns if keeps_positions else _drop_positional_columns(columns)
    return make_task(dataclasses.replace(config, **defaults | parse_settings(options) | sources))


def _drop_positional_columns(columns: Any) -> Any:
    """Keep only the references by name in `columns`: one reference, or a tuple of them."""
    if isinstance(columns, tuple):
        return tuple(filter(_drop_positional_columns, columns))
    return "" if columns.isdecimal() or columns.lower() in ("first", "last") else columns


def read_inputs(task: Task, preprocessor: Preprocessor, inputs: Any) -> Records:
    """Read one input or several. Each is a path, a DataFrame, or an item such as a text."""
    if hasattr(inputs, "to_frame") and inputs.dtype.kind in "iuf":  # a Series; keep its index
        inputs = inputs.to_frame(inputs.name or "value")
    if isinstance(inputs, str | os.PathLike) or is_data_frame(inputs):
        inputs = [inputs]
    elif not isinstance(inputs, np.ndarray):
        inputs = list(inputs)
    return task.read_inputs(inputs, preprocessor) if len(inputs) else Records("input", [])


def predict_records(evaluator: Evaluator, records: Records) -> list[Prediction]:
    """Return one prediction per item of `records`. An empty item gets an empty prediction."""
    task = evaluator.task
    predictions = [task.decoder.make_empty_prediction() for _ in range(len(records))]
    item_lengths = [len(item.strip() if isinstance(item, str) else item) for item in records.items]
    nonempty_indices = np.flatnonzero(item_lengths)
    for start in range(0, len(nonempty_indices), _CHUNK_SIZE):
        indices = nonempty_indices[start : start + _CHUNK_SIZE]
        chunk_predictions = _predict_chunk(evaluator, records.take(indices))
        for index, prediction in zip(indices, chunk_predictions, strict=True):
            predictions[index] = prediction
    for index, prediction in enumerate(predictions):
        if task.per_step and records.row_indices:
            _restore_file_order(prediction, records.row_indices[index])
        if records.ids:
            prediction["id"] = records.ids[index]
        if records.groups:
            prediction["group"] = records.groups[index]
        if records.file_names:
            prediction["input"] = records.file_names[index]
    return predictions


def _predict_chunk(evaluator: Evaluator, records: Records) -> list[Prediction]:
    task = evaluator.task
    preprocessor = evaluator.preprocessor
    examples = task.encode_inputs(records, preprocessor)
    if len(chunks := evaluator.split_into_chunks(examples)) > 1:
        return [
            prediction
            for indices in chunks
            for prediction in _predict_chunk(evaluator, records.take(indices))
        ]
    outputs = evaluator.predict(examples)
    decision_scores = evaluator.objective.get_decision_scores(outputs)
    return task.decoder.make_predictions(records, examples, preprocessor, outputs, decision_scores)


def _restore_file_order(prediction: Prediction, row_indices: np.ndarray) -> None:
    """Reorder the steps of `prediction` in place, from time order to the file's row order."""
    order = np.argsort(row_indices).tolist()
    for key in prediction.keys() & PER_STEP_KEYS:
        prediction[key] = [prediction[key][step] for step in order]


def make_prediction_rows(
    task: Task, preprocessor: Preprocessor, records: Records, predictions: list[Prediction]
) -> list[list[Any]]:
    """Return a header, and then a row for each item or each of its steps, in input order."""
    input_spec = preprocessor.input_spec
    rows: list[Row] = []
    for index, prediction in enumerate(predictions):
        id_fields = {"Id": prediction.get("id") or prediction.get("input", index + 1)}
        if records.groups and records.groups != records.ids:
            id_fields["Group"] = records.groups[index]
        if isinstance(input_spec, ImageSpec):  # Kaggle's submission format
            rows.append({"ImageId": id_fields["Id"], "Label": prediction["label"]})
        elif "times" in prediction:
            series_fields = id_fields if records.ids else {}
            rows += (series_fields | row for row in _make_forecast_rows(prediction))
        elif task.per_step and prediction.keys() & PER_STEP_KEYS:
            step_rows = _make_step_rows(records, index, prediction, preprocessor)
            rows += (id_fields | row for row in step_rows)
        else:
            rows.append(id_fields | _make_sequence_row(task, prediction, preprocessor))
    if task.per_step and records.row_indices:  # the file may interleave the sequences
        file_row_indices = np.concatenate(list(map(np.sort, records.row_indices)))
        rows = [rows[index] for index in np.argsort(file_row_indices)]
    if not rows:
        return [["Id", "Label"]]
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def _make_sequence_row(task: Task, prediction: Prediction, preprocessor: Preprocessor) -> Row:
    if preprocessor.target_names:
        return _make_target_fields(preprocessor, prediction.get("values", prediction.get("value")))
    if "label" not in prediction:
        return {"Label": task.decoder.format_prediction(prediction)}
    return _make_label_fields(prediction["label"], prediction["probability"])


def _make_step_rows(
    records: Records, index: int, prediction: Prediction, preprocessor: Preprocessor
) -> Iterator[Row]:
    """Yield a row for each step of the item at `index`.

    An input row's id or time goes in the column `Id`, or in `Row` if sequences have ids too.
    """
    item = records.items[index]
    row_ids = None
    if records.row_ids and records.row_indices:
        row_ids = records.row_ids[index][np.argsort(records.row_indices[index])]
    for step in range(len(item)):
        row: Row = {"Step": step + 1}
        if isinstance(item, list):
            row["Token"] = item[step]
        if row_ids is not None:
            row["Row" if records.ids else "Id"] = row_ids[step]
        if preprocessor.target_names:
            row |= _make_target_fields(preprocessor, prediction["values"][step])
        else:
            row |= _make_label_fields(prediction["labels"][step], prediction["probabilities"][step])
        yield row


def _make_forecast_rows(forecast: Prediction) -> Iterator[Row]:
    """Yield a row for each future time, with each column's value and any interval bounds."""
    column_suffixes = {"values": "", "low": "_low", "high": "_high"}
    for step, time in enumerate(forecast["times"]):
        yield {"Time": time} | {
            name + suffix: _round_to_float32_digits(forecast[key][step][column_index])
            for column_index, name in enumerate(forecast["columns"])
            for key, suffix in column_suffixes.items()
            if key in forecast
        }


def _make_label_fields(label: str, probability: float | None) -> Row:
    return {"Label": label, "Probability": _round_to_float32_digits(probability)}


def _make_target_fields(preprocessor: Preprocessor, values: Any) -> Row:
    rounded_values = map(_round_to_float32_digits, np.ravel(values))
    return dict(zip(preprocessor.target_names, rounded_values, strict=True))


def _round_to_float32_digits(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.7g}")
