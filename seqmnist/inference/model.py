"""`Model`: a loaded checkpoint that evaluates, predicts, streams and generates."""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seqmnist.config import OPTIONS, parse_settings
from seqmnist.config.data_sources import make_source_absolute
from seqmnist.config.types import make_float_type, make_int_type
from seqmnist.data.datasets.in_memory import is_in_memory, save_in_memory_data
from seqmnist.data.examples import Examples
from seqmnist.data.input_spec import ImageSpec
from seqmnist.data.preprocessing.preprocessor import UNKNOWN_TOKEN_ID
from seqmnist.data.records import Records
from seqmnist.engines import import_engine_class, make_engine
from seqmnist.engines.base import Engine
from seqmnist.errors import InputError
from seqmnist.evaluation.evaluator import DEFAULT_BATCH_SIZE, Evaluator
from seqmnist.evaluation.formatting import render_html_table
from seqmnist.evaluation.label_validation import check_labels, collect_split_warnings
from seqmnist.evaluation.result import EncodedSplit, Evaluation
from seqmnist.inference.model_summary import describe_model, format_layer_rows
from seqmnist.inference.predict import make_reading_task, predict_records, read_inputs
from seqmnist.inference.sampling import sample_token_id
from seqmnist.inference.stream import (
    LanguageModelStream,
    Stream,
    create_stream,
    get_streaming_restriction,
)
from seqmnist.loading.data_splits import SPLIT_NAMES
from seqmnist.loading.evaluation_data import read_evaluation_records
from seqmnist.loading.model_builder import build_architecture, load_checkpoint_cell, make_evaluator
from seqmnist.probe.result import Probe
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.storage.lookup import find_checkpoint
from seqmnist.tasks import make_task
from seqmnist.tasks.decoding import Prediction, get_top_classes
from seqmnist.tasks.language_model import LanguageModelTask
from seqmnist.utils.locks import delay_forks
from seqmnist.utils.resource_limits import count_usable_cpus

MAX_GENERATED_TOKENS = 1_000_000
_PROMPT_BATCH_SIZE = 128  # bounds memory: each prompt's output has V entries


class Model:
    """The result of `seqmnist.load`. It creates its engine on first use."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        engine: str | None = None,
        device: str | None = None,
        cell: str | type | None = None,
        threads: int | None = None,
    ) -> None:
        self.path = find_checkpoint(path)
        overrides = parse_settings(
            {
                "engine": engine or "auto",
                "device": device or "cpu",
                "threads": threads or count_usable_cpus(),
                "cell": cell,
            }
        )
        checkpoint = Checkpoint.load(self.path)
        checkpoint, self.cell = load_checkpoint_cell(checkpoint, overrides.get("cell"))
        self.checkpoint = checkpoint
        self.preprocessor = checkpoint.preprocessor
        self.config = dataclasses.replace(checkpoint.config, **overrides, precision="float32")
        if device:
            OPTIONS["device"].check_requirement(self.config)
        self.task = make_task(self.config)
        fitted_state = checkpoint.fitted_state | checkpoint.calibration
        self.architecture = build_architecture(
            self.config, self.preprocessor, checkpoint.cell_steps, fitted_state
        )
        # Import now, not in the first `predict`: a child that is forked while another thread
        # imports inherits that module's held lock, and deadlocks when it imports the module.
        import_engine_class(self.config, self.architecture)

    @functools.cached_property
    def evaluator(self) -> Evaluator:
        return make_evaluator(self.checkpoint, self.config, self.cell)

    @property
    def engine(self) -> Engine:
        """Its outputs are uncalibrated. The evaluator and streams apply the calibration."""
        return self.evaluator.engine

    def __repr__(self) -> str:
        config = self.config
        return (
            f"<{config.task} model: {config.layers} x {','.join(map(str, config.hidden))} "
            f"{config.cell}, {self.architecture.parameter_count:,} parameters, from {self.path}>"
        )

    def _repr_html_(self) -> str:
        summary = describe_model(self.config, self.preprocessor, self.architecture)
        header, *rows = format_layer_rows(summary)
        return render_html_table(header, rows)

    def evaluate(
        self,
        data: Any = None,
        *,
        split: str | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        **columns: Any,
    ) -> Evaluation:
        """Score `data`: a path, a DataFrame, or (x, y).

        Without `data`, score a `split` of the training run's data: by default test, or else val.
        """
        if split not in (None, *SPLIT_NAMES):
            raise InputError(f"the split must be train, val or test, not {split!r}.")
        batch_size = OPTIONS["batch_size"].parse(batch_size)
        if data is None and columns:
            raise InputError(f"--{min(columns).replace('_', '-')} has an effect only with --data.")
        if is_in_memory(data):
            with tempfile.TemporaryDirectory() as directory:
                path = save_in_memory_data(data, Path(directory))
                return self.evaluate(path, split=split, batch_size=batch_size, **columns)
        reading_task = None
        if data is not None:
            source = make_source_absolute(os.fspath(data))
            reading_task = make_reading_task(
                self.config, self.preprocessor, columns, data=source, val_data="", test_data=""
            )
        with delay_forks():
            records, split, trained_on = read_evaluation_records(
                self.checkpoint, reading_task, split
            )
        examples = self.task.encode(records, self.preprocessor)
        encoded_split = EncodedSplit(records, examples, trained_on)
        check_labels(self.task, encoded_split, self.preprocessor)
        warnings = collect_split_warnings(self.task, encoded_split, self.preprocessor)
        warnings += [f"{warning}." for warning in self.task.get_model_warnings(self.preprocessor)]
        evaluation = self.evaluator.evaluate(encoded_split, batch_size)
        return dataclasses.replace(evaluation, split_name=split, notes=warnings)

    def read_inputs(self, inputs: Any, **columns: Any) -> Records:
        """Read the paths, DataFrames or items that `predict` accepts."""
        reading_task = make_reading_task(self.config, self.preprocessor, columns)
        with delay_forks():  # readers import their libraries on first use
            return read_inputs(reading_task, self.preprocessor, inputs)

    def predict(self, inputs: Any, **columns: Any) -> list[Prediction]:
        """Return one prediction per item, in order. A text model reads only a `Path` as a file."""
        records = inputs if isinstance(inputs, Records) else self.read_inputs(inputs, **columns)
        if self.task.is_single_sequence:
            return self._predict_next_tokens(records)
        return predict_records(self.evaluator, records)

    def encode(self, inputs: Sequence[Any] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `inputs` as an exported model takes them: values [B, T, I] and lengths [B]."""
        preprocessor = self.preprocessor
        if not isinstance(preprocessor.input_spec, ImageSpec):  # the export applies the transforms
            unit_std = [1.0] * len(preprocessor.target_std)
            preprocessor = dataclasses.replace(preprocessor, transforms=[], target_std=unit_std)
        examples = self.task.encode_inputs(self.read_inputs(inputs), preprocessor)
        batch = examples.make_batch(np.arange(len(examples)))
        if preprocessor.feature_offsets:  # the export subtracts them from float64 frames
            return batch.inputs + np.array(preprocessor.feature_offsets), batch.lengths
        return batch.inputs, batch.lengths

    def generate(
        self, prompt: str = "", *, length: int = 100, temperature: float = 1.0, seed: int = 0
    ) -> str:
        """Return `prompt` and `length` sampled tokens. A `temperature` of 0 decodes greedily."""
        if not isinstance(self.task, LanguageModelTask):
            raise InputError(
                f"generate needs a language model, and this model's task is {self.config.task}."
            )
        length = make_int_type(1, MAX_GENERATED_TOKENS).parse_option("--length", length)
        temperature = make_float_type(0, 100).parse_option("--temperature", temperature)
        rng = np.random.default_rng(OPTIONS["seed"].parse(seed))
        vocabulary = self.preprocessor.labels
        stream = LanguageModelStream(self.evaluator)
        stream.step(prompt)
        tokens = []
        for _ in range(length):
            log_probabilities = stream.answer
            log_probabilities[UNKNOWN_TOKEN_ID] = -np.inf
            token = vocabulary[sample_token_id(log_probabilities, temperature, rng)]
            tokens.append(token)
            stream.read_token(token)
        return self.task.detokenize(prompt, tokens)

    def stream(self) -> Stream:
        """Return a stream, whose `step(item)` reads one frame or token and returns a prediction."""
        if reason := get_streaming_restriction(self.task, self.preprocessor):
            raise InputError(f"this model cannot read a stream, because {reason}. Use predict.")
        return create_stream(self.evaluator)

    def probe(
        self, item: Any = None, *, example: int = 1, step: int | None = None, **columns: Any
    ) -> Probe:
        """Record every gate, state and gradient at each step of `item`, or of a test example."""
        from seqmnist.probe.analysis import run_probe  # deferred because it imports LLVM

        if item is None and columns:
            raise InputError(f"--{min(columns).replace('_', '-')} has an effect only on an input.")
        records = None if item is None else self.read_inputs([item], **columns)
        return run_probe(self, records, example, step)

    def _predict_next_tokens(self, records: Records) -> list[Prediction]:
        """Return the most probable tokens after each prompt in `records`."""
        predictions = []
        for start in range(0, len(records), _PROMPT_BATCH_SIZE):
            stop = min(start + _PROMPT_BATCH_SIZE, len(records))
            batch_records = records.take(np.arange(start, stop))
            prompts = self.task.encode_inputs(batch_records, self.preprocessor)
            dummy_targets = np.zeros(len(batch_records), int)
            examples = Examples(prompts.inputs, prompts.lengths, dummy_targets, False)
            log_probabilities = self._last_step_evaluator.predict(examples)
            predictions += get_top_classes(
                log_probabilities, log_probabilities, self.preprocessor.labels
            )
        return predictions

    @functools.cached_property
    def _last_step_evaluator(self) -> Evaluator:
        """A second engine, which applies a language model's head only at the last step.

        The per-step engine would compute V outputs for every token of a prompt.
        """
        architecture = dataclasses.replace(self.architecture, per_step=False)
        engine = make_engine(architecture, self.config, self.checkpoint.weights, self.cell)
        return Evaluator(engine, self.task, self.preprocessor)
