"""Streaming inference: a model reads one frame or token at a time, and keeps its state."""

import math
from abc import ABC, abstractmethod
from typing import Any, cast

import numpy as np

from seqmnist.data.datasets.sequence_table import normalize_category
from seqmnist.data.input_spec import ImageSpec, TokenSpec
from seqmnist.data.preprocessing import transforms
from seqmnist.data.preprocessing.array_ops import ArrayOps, NumPyOps
from seqmnist.data.preprocessing.preprocessor import UNKNOWN_TOKEN_ID, Preprocessor
from seqmnist.data.preprocessing.stateful_ops import StatefulOps, make_initial_states
from seqmnist.errors import InputError
from seqmnist.evaluation.evaluator import Evaluator
from seqmnist.tasks.base import Task
from seqmnist.tasks.decoding import Prediction
from seqmnist.tasks.language_model import END_OF_LINE
from seqmnist.tasks.token_task import TokenTask

_TOP_CLASS_COUNT = 3
_MAX_CLASSES_FOR_PYTHON_SORT = 64  # up to here, `sorted` is faster than NumPy's argpartition
_NUMPY_OPS = NumPyOps()
_FRAME_MASK = np.ones((1, 1, 1), np.float32)


def get_streaming_restriction(task: Task, preprocessor: Preprocessor) -> str:
    """Return the reason why the model needs the full sequence, or "" if it can be streamed."""
    if task.config.bidirectional:
        return "--bidirectional also reads backward; train a model with --no-bidirectional"
    if task.streaming_restriction:
        return task.streaming_restriction
    for transform in preprocessor.transforms:
        if transform.needs_full_sequence:
            return f"its transform {type(transform).__name__} needs the full sequence"
    return ""


def create_stream(evaluator: Evaluator) -> Stream:
    """Return the stream for the model's input. The model must have no streaming restriction."""
    match evaluator.preprocessor.input_spec:
        case ImageSpec():
            return ImageStream(evaluator)
        case TokenSpec() if evaluator.task.is_single_sequence:
            return LanguageModelStream(evaluator)
        case TokenSpec():
            return TokenStream(evaluator) if evaluator.task.per_step else TextStream(evaluator)
        case _:
            return FeatureStream(evaluator)


class Stream(ABC):
    """The result of `model.stream()`. Each stream has its own state."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._preprocessor = evaluator.preprocessor
        self._objective = evaluator.objective
        self._stepper = evaluator.engine.create_stepper(self._objective)
        self.reset()

    def reset(self) -> None:
        """Restore the initial state, to start another sequence."""
        self._stepper.reset()
        self._stepper.output[:] = np.nan

    @abstractmethod
    def step(self, item: Any) -> Prediction:
        """Read `item`. Return what `predict` gives at the last step of the sequence so far."""

    @property
    def answer(self) -> np.ndarray:
        """The last step's log probabilities or regression values. NaN before the first step."""
        return self._stepper.output.copy()

    def _make_prediction(self) -> Prediction:
        output = self._stepper.output
        labels = self._preprocessor.labels
        if not labels:
            values = output.tolist()
            return {"value": values[0]} if len(values) == 1 else {"values": values}
        class_ids = _select_top_classes(self._objective.get_decision_scores(output))
        top = {labels[class_id]: math.exp(output.item(class_id)) for class_id in class_ids}
        label = labels[class_ids[0]]
        return {"label": label, "probability": top[label], "top": top}


def _select_top_classes(scores: np.ndarray) -> list[int]:
    """Return the indices of the highest `scores`, in descending order of score."""
    if len(scores) <= _MAX_CLASSES_FOR_PYTHON_SORT:
        get_score = scores.tolist().__getitem__
        return sorted(range(len(scores)), key=get_score, reverse=True)[:_TOP_CLASS_COUNT]
    class_ids = np.sort(np.argpartition(scores, -_TOP_CLASS_COUNT)[-_TOP_CLASS_COUNT:])
    return sorted(class_ids.tolist(), key=scores.item, reverse=True)


class FrameStream(Stream):
    """Reads frames of `width` numbers, applies `frame_transforms`, and groups them into patches."""

    def __init__(
        self,
        evaluator: Evaluator,
        width: int,
        frame_transforms: list[transforms.Transform],
        patch_size: int,
    ) -> None:
        self._width = width
        self._patch_size = patch_size
        self._transforms = [
            transform
            for transform in frame_transforms
            if not isinstance(transform, transforms.Patch)
        ]
        self._initial_transform_states = make_initial_states(self._transforms, width)
        super().__init__(evaluator)

    def reset(self) -> None:
        super().reset()
        self._transform_states = self._initial_transform_states
        self._index_in_patch = 0

    def step(self, item: Any) -> Prediction:
        frame = self._apply_transforms(self._parse_frame(item))
        if self._patch_size == 1:
            self._stepper.inputs[:] = frame
            self._stepper.advance()
        else:
            self._add_to_patch(frame)
        return self._make_prediction()

    @abstractmethod
    def _parse_frame(self, item: Any) -> np.ndarray:
        """Validate `item`, and return it as float32 of shape [1, 1, width]."""

    def _convert_to_array(self, item: Any, dtype: type = np.float32) -> np.ndarray:
        try:
            return np.array(item, dtype).reshape(1, 1, self._width)
        except TypeError, ValueError:
            raise self._make_frame_error(item) from None

    def _make_frame_error(self, item: Any) -> InputError:
        return InputError(f"expected a frame of {self._width} numbers, got {item!r:.60}.")

    def _apply_transforms(self, frame: np.ndarray) -> np.ndarray:
        ops: ArrayOps = _NUMPY_OPS
        if self._transform_states:
            stateful_ops = StatefulOps(ops, self._transform_states)
            self._transform_states = stateful_ops.next_states  # the transforms fill it below
            ops = cast(ArrayOps, stateful_ops)
        steps = transforms.MaskedSequences(frame, _FRAME_MASK)
        for transform in self._transforms:
            steps = transform.apply(ops, steps)
        return steps.values

    def _add_to_patch(self, frame: np.ndarray) -> None:
        """Run the current patch, padded with zeros. Each further frame of it runs it again."""
        stepper = self._stepper
        if self._index_in_patch == 0:
            stepper.inputs[:] = 0
            self._state_before_patch = stepper.get_state()
        else:
            stepper.reset(self._state_before_patch)
        stepper.inputs.reshape(self._patch_size, -1)[self._index_in_patch] = frame
        stepper.advance()
        self._index_in_patch = (self._index_in_patch + 1) % self._patch_size


class ImageStream(FrameStream):
    """Reads the rows or pixels of an image, as integers from 0 to 255."""

    def __init__(self, evaluator: Evaluator) -> None:
        preprocessor = evaluator.preprocessor
        # The precomputed transforms only split an image into steps, which the caller has done.
        _, batch_transforms = transforms.partition_transforms(preprocessor.transforms)
        super().__init__(evaluator, preprocessor.input_width, batch_transforms, patch_size=1)

    def _parse_frame(self, item: Any) -> np.ndarray:
        frame = self._convert_to_array(item)
        if getattr(item, "dtype", None) != np.uint8:
            invalid = frame[frame != frame.round().clip(0, 255)]
            if invalid.size:
                raise InputError(f"expected pixels as integers from 0 to 255, got {invalid[0]:g}.")
        return frame


class FeatureStream(FrameStream):
    """Reads a sequence's frames: lists or arrays in column order, or mappings by column name."""

    def __init__(self, evaluator: Evaluator) -> None:
        preprocessor = evaluator.preprocessor
        patch_size = evaluator.task.config.patch
        self._offsets = np.array(preprocessor.feature_offsets)
        super().__init__(evaluator, preprocessor.feature_count, preprocessor.transforms, patch_size)

    def reset(self) -> None:
        super().reset()
        self._previous_frame = np.full((1, 1, self._width), np.nan, np.float32)

    def _parse_frame(self, item: Any) -> np.ndarray:
        values = self._encode_categories(self._select_columns(item))
        if self._offsets.size:
            values = self._convert_to_array(values, np.float64) - self._offsets
        frame = self._convert_to_array(values)
        if not math.isfinite(np.vdot(frame, frame)):
            frame = self._forward_fill(frame)
        self._previous_frame = frame
        return frame

    def _select_columns(self, item: Any) -> Any:
        """Convert a dict or a DataFrame row to a list in the order of the model's features."""
        names = self._preprocessor.feature_names
        if not (names and hasattr(item, "keys")):
            return item
        if missing_names := [name for name in names if name not in item]:
            raise InputError(f"the frame has no {', '.join(map(repr, missing_names))}.")
        return [item[name] for name in names]

    def _encode_categories(self, values: Any) -> Any:
        """Replace the value of each categorical feature by its index."""
        roles = self._preprocessor.roles
        categories = roles.categories if roles else {}
        if not categories:
            return values
        try:
            return [
                _get_category_index(value, categories[name]) if name in categories else value
                for name, value in zip(self._preprocessor.feature_names, values, strict=True)
            ]
        except TypeError, ValueError:
            raise self._make_frame_error(values) from None

    def _forward_fill(self, frame: np.ndarray) -> np.ndarray:
        """Replace each NaN by the feature's previous value, as the file readers do."""
        frame = np.where(np.isnan(frame), self._previous_frame, frame)
        can_impute = any(
            isinstance(transform, transforms.FillMissing) for transform in self._transforms
        )
        if np.isinf(frame).any() or (np.isnan(frame).any() and not can_impute):
            raise InputError(
                "the frame has an infinite value, or a missing value with no earlier value to "
                f"repeat: {frame.ravel().tolist()!r:.60}."
            )
        return frame


def _get_category_index(value: Any, categories: list[str]) -> float:
    """As in the file readers, a blank value is NaN and an unknown category is -1."""
    category = normalize_category(value)
    if not category:
        return math.nan
    return categories.index(category) if category in categories else -1


class TokenStream(Stream):
    """Reads one token at each step, for tagging."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._task = cast(TokenTask, evaluator.task)
        channels = self._task.get_channels()
        self._channel_token_ids = [
            (channels[name], {token: token_id for token_id, token in enumerate(vocabulary)})
            for name, vocabulary in evaluator.preprocessor.vocabularies.items()
        ]
        super().__init__(evaluator)

    def reset(self) -> None:
        super().reset()
        self._previous_token: str | None = None  # for bigram channels

    def step(self, item: Any) -> Prediction:
        self.read_token(_require_text(item))
        return self._make_prediction()

    def read_token(self, token: str) -> None:
        """Advance by one step, without building a prediction."""
        step_token_ids = [
            token_ids.get(channel.extract_feature(self._previous_token, token), UNKNOWN_TOKEN_ID)
            for channel, token_ids in self._channel_token_ids
        ]
        self._previous_token = token
        self._stepper.set_tokens(np.array(step_token_ids))
        self._stepper.advance()


class LanguageModelStream(TokenStream):
    """Reads text of any length at each step, and predicts the next token."""

    def reset(self) -> None:
        super().reset()
        self.read_token(END_OF_LINE)  # every prompt starts with it

    def step(self, item: Any) -> Prediction:
        for line_index, line in enumerate(_require_text(item).split("\n")):
            if line_index:
                self.read_token(END_OF_LINE)
            for token in self._task.tokenize(line):
                self.read_token(token)
        return self._make_prediction()


class TextStream(TokenStream):
    """Reads text of any length at each step, and classifies all the text so far."""

    def reset(self) -> None:
        super().reset()
        self._text = ""
        self._tokens: list[str] = []

    def step(self, item: Any) -> Prediction:
        config = self._task.config
        text = self._text
        if len(self._tokens) < config.max_length:
            separator = "" if config.tokens == "characters" else " "
            text += separator + _require_text(item)
        if not text.strip():
            return self._task.decoder.make_empty_prediction()
        tokens = list(self._task.tokenize(text))
        if tokens[: len(self._tokens)] != self._tokens:
            # New text can change earlier tokens: the tokenizer treats an all-uppercase text
            # differently from one that also has a lowercase word.
            self.reset()
        for token in tokens[len(self._tokens) :]:
            self.read_token(token)
        self._text = text
        self._tokens = tokens
        return self._make_prediction()


def _require_text(item: Any) -> str:
    if not isinstance(item, str):
        raise InputError(f"this model reads text: expected a string, got {item!r:.60}.")
    return item
