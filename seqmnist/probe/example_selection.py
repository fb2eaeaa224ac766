"""Selects and encodes the sequence to probe."""

import dataclasses
from typing import cast

import numpy as np

from seqmnist.config.types import make_int_type
from seqmnist.data.examples import Examples
from seqmnist.data.input_spec import ForecastWindowSpec, ImageSpec, TokenSpec
from seqmnist.data.preprocessing.transforms import partition_transforms, transform_batch
from seqmnist.data.records import Records
from seqmnist.errors import InputError
from seqmnist.loading.evaluation_data import read_evaluation_records
from seqmnist.probe.data import ProbedModel, ProbeExample
from seqmnist.tasks.token_task import TokenTask

_PASSAGE_LENGTH = 200  # tokens in one test example of a language model
_MAX_PER_STEP_LENGTH = 2000  # a test sequence with per-step targets is truncated to this


def select_example(
    model: ProbedModel, input_records: Records | None, example_number: int
) -> ProbeExample:
    """Return the example with the 1-based index `example_number`.

    It comes from `input_records`, or from the model's test or validation split if that is None.
    """
    is_labeled = input_records is None
    if input_records is None:
        records, split, _ = read_evaluation_records(model.checkpoint, None, None)
        split_name = "validation" if split == "val" else split
        source = f"{split_name} example {example_number}"
    else:
        records = input_records
        source = "the input" if len(records) == 1 else f"input {example_number}"

    if model.task.is_single_sequence:
        select = _select_passage
    elif isinstance(model.preprocessor.input_spec, ForecastWindowSpec):
        select = _select_forecast_window
    else:
        select = _select_record
    example = select(model, records, example_number, source, is_labeled)
    return example if is_labeled else dataclasses.replace(example, input_path=records.source)


def _select_passage(
    model: ProbedModel, records: Records, example_number: int, source: str, is_labeled: bool
) -> ProbeExample:
    """Select a language model's prompt, or a passage of its test text."""
    passages = _encode_records(model, records, is_labeled)
    if is_labeled:
        passages = passages.split_into_windows(_PASSAGE_LENGTH)
    index = _parse_example_index(example_number, len(passages))
    batch = passages.make_batch(np.array([index]))
    tokens = [model.preprocessor.labels[token_id] for token_id in batch.inputs[0, :, 0]]
    return ProbeExample(source, batch, is_labeled, tokens=tokens)


def _select_forecast_window(
    model: ProbedModel, records: Records, example_number: int, source: str, is_labeled: bool
) -> ProbeExample:
    """Select a window. Consecutive windows cycle through the target columns."""
    preprocessor = model.preprocessor
    windows = _encode_records(model, records, is_labeled)
    index = _parse_example_index(example_number, len(windows))
    column_index = index % len(preprocessor.target_names)
    return ProbeExample(
        source=f"{source} ({preprocessor.target_names[column_index]})",
        batch=windows.make_batch(np.array([index])),
        is_labeled=is_labeled,
        target_scale=preprocessor.target_std[column_index],
    )


def _select_record(
    model: ProbedModel, records: Records, example_number: int, source: str, is_labeled: bool
) -> ProbeExample:
    """Select one image, text or feature sequence."""
    index = _parse_example_index(example_number, len(records))
    item = records.items[index]
    if len(item.strip() if isinstance(item, str) else item) == 0:
        raise InputError(f"{source} is empty, and probe needs at least one step.")
    selected_records = records.take(np.array([index]))
    examples = _encode_records(model, selected_records, is_labeled)
    if is_labeled and examples.per_step and examples.lengths[0] > _MAX_PER_STEP_LENGTH:
        batch = examples.make_span_batch(np.array([0]), _MAX_PER_STEP_LENGTH)
        source = f"the start of {source}"
    else:
        batch = examples.make_batch(np.array([0]))
    if selected_records.file_names:
        source = selected_records.file_names[0]

    match model.preprocessor.input_spec:
        case TokenSpec():
            tokens = list(cast(TokenTask, model.task).tokenize(item))
            return ProbeExample(source, batch, is_labeled, tokens=tokens[: batch.lengths[0]])
        case ImageSpec():
            pixel_indices = _compute_pixel_indices(model, item)
            return ProbeExample(source, batch, is_labeled, image=item, pixel_indices=pixel_indices)
        case _:
            return ProbeExample(source, batch, is_labeled)


def _compute_pixel_indices(model: ProbedModel, image: np.ndarray) -> np.ndarray:
    """Return the row-major indices [steps, pixels per step] of the pixels that each step reads."""
    height, width, _ = image.shape
    layout_transforms = partition_transforms(model.preprocessor.transforms)[0]
    indices = np.arange(height * width)[None, :, None]
    return transform_batch(layout_transforms, indices)[0]


def _encode_records(model: ProbedModel, records: Records, is_labeled: bool) -> Examples:
    encode = model.task.encode if is_labeled else model.task.encode_inputs
    return encode(records, model.preprocessor)


def _parse_example_index(example_number: int, example_count: int) -> int:
    """Validate the 1-based `example_number`, and return it as a 0-based index."""
    if example_count == 0:
        raise InputError("the input is empty, and probe needs at least one step.")
    return int(make_int_type(1, example_count).parse_option("--example", example_number)) - 1
