"""The base class of tasks. The model and the training loop are the same for every task."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from seqmnist.config import Config, Settings
from seqmnist.data.batching import BatchSampler, ShuffledSampler
from seqmnist.data.datasets.base import Reader
from seqmnist.data.examples import Batch, Examples
from seqmnist.data.input_spec import ImageSpec
from seqmnist.data.preprocessing import transforms
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.read_spec import ReadSpec
from seqmnist.data.records import Records, SplitLoaders
from seqmnist.model.architecture import InputDimensions
from seqmnist.tasks.decoding import Decoder
from seqmnist.tasks.scoring import Scorer
from seqmnist.tasks.splitting import Splitter
from seqmnist.tasks.targets import TargetEncoder


class Task(ABC):
    """Converts a task's records to batches, and holds a component for each of its other jobs.

    A subclass sets `reader_class` and implements the three abstract methods. The default
    components suit the classification of independent examples: replace only those that do not fit.
    """

    reader_class: type[Reader]
    splitter_class: type[Splitter] = Splitter
    target_encoder_class: type[TargetEncoder] = TargetEncoder
    decoder_class: type[Decoder] = Decoder
    scorer_class: type[Scorer] = Scorer

    per_step = True  # each step has a target; otherwise each sequence has one
    is_single_sequence = False  # the data is one sequence, and the state carries across batches
    streaming_restriction = ""  # the reason, if any, why prediction needs the full sequence

    def __init__(self, config: Config) -> None:
        self.config = config
        self.read_spec: ReadSpec | None = None  # set where a stored run reads its own data
        self.splitter = self.splitter_class(config)
        self.target_encoder = self.target_encoder_class(config, self.per_step)
        self.decoder = self.decoder_class(config)
        self.scorer = self.scorer_class(config)

    # Reading

    def open_source(self, source: str, preprocessor: Preprocessor | None = None) -> SplitLoaders:
        """Open labeled data. `preprocessor`, if given, supplies the training data's schema."""
        return self.reader_class(self.config, preprocessor).open(source, self.read_spec)

    def read_inputs(self, inputs: Sequence[Any], preprocessor: Preprocessor) -> Records:
        """Read the `inputs` of `predict`, which are paths or in-memory items."""
        return self.reader_class(self.config, preprocessor).read_inputs(inputs)

    def make_reference_preprocessor(self, train: Records) -> Preprocessor:
        """Return an unfitted preprocessor with which `open_source` reads data like `train`."""
        return make_schema_preprocessor(train)

    # Fitting

    @abstractmethod
    def get_default_settings(self, train: Records, overrides: Settings) -> Settings:
        """Return option defaults that suit `train` and are consistent with `overrides`."""

    def adapt_cell_defaults(self, cell_defaults: Settings) -> Settings:
        """Return the settings that override the task's defaults, given a cell's `defaults`."""
        return cell_defaults

    @abstractmethod
    def fit_preprocessor(self, train: Records) -> Preprocessor:
        """Fit the classes, vocabularies and transforms to `train`."""

    def inherit_preprocessor(self, parent: Preprocessor, fitted: Preprocessor) -> Preprocessor:
        """Return the preprocessor for fine-tuning: `parent`, with any new classes of `fitted`."""
        keeps_labels = self.is_single_sequence or set(fitted.labels) <= set(parent.labels)
        # If "None" is one of the parent's classes, the reader may have read null as that class.
        mask_labels = parent.mask_labels if "None" in parent.labels else fitted.mask_labels
        return dataclasses.replace(
            parent,
            labels=parent.labels if keeps_labels else fitted.labels,
            mask_labels=mask_labels,
            has_span_tags=fitted.has_span_tags,
            is_refit=False,
        )

    def calibrate_preprocessor(
        self, preprocessor: Preprocessor, val: Records, outputs: np.ndarray
    ) -> Preprocessor:
        """Return `preprocessor` with any state fitted to the final model's `outputs` on `val`."""
        return preprocessor

    def get_input_dimensions(self, preprocessor: Preprocessor) -> InputDimensions:
        sizes = {channel: len(tokens) for channel, tokens in preprocessor.vocabularies.items()}
        return InputDimensions(preprocessor.input_width, sizes, preprocessor.typical_length)

    # Encoding and batching

    @abstractmethod
    def encode(self, records: Records, preprocessor: Preprocessor) -> Examples:
        """Convert `records` to numeric inputs and targets."""

    def encode_inputs(self, records: Records, preprocessor: Preprocessor) -> Examples:
        """Convert the result of `read_inputs` to examples for prediction."""
        return self.encode(records, preprocessor)

    def make_sampler(self, examples: Examples) -> BatchSampler:
        return ShuffledSampler(examples, self.config)

    def preprocess_batch(self, batch: Batch, preprocessor: Preprocessor, step: int | None) -> Batch:
        """Return `batch` as the network's input.

        `step` is the training step, which seeds any augmentation. It is None in evaluation.
        """
        _, batch_transforms = transforms.partition_transforms(preprocessor.transforms)
        is_padded = not isinstance(preprocessor.input_spec, ImageSpec)
        lengths = batch.lengths if is_padded else None
        return batch._replace(
            inputs=transforms.transform_batch(batch_transforms, batch.inputs, lengths),
            lengths=transforms.get_transformed_length(batch_transforms, batch.lengths),
        )

    def make_noise_rng(self, step: int) -> np.random.Generator:
        return np.random.default_rng([self.config.seed, 2, step])

    # Warnings

    def get_data_warnings(self, records: Records, preprocessor: Preprocessor) -> list[str]:
        """Return warnings about how `records` are encoded."""
        return []

    def get_model_warnings(self, preprocessor: Preprocessor) -> list[str]:
        """Return warnings about a trained model."""
        return []

    def get_training_warnings(self, examples: Examples) -> list[str]:
        """Return warnings about how the training `examples` are batched."""
        if not self.per_step or self.is_single_sequence:
            return []
        window = self.config.window
        long_sequence_count = int((examples.lengths > window).sum())
        if not long_sequence_count:
            return []
        return [
            f"{long_sequence_count:,} long sequences are trained in windows of at most {window:,} "
            "steps, so longer dependencies are not learned (see --window)"
        ]


def make_schema_preprocessor(records: Records) -> Preprocessor:
    """Return a preprocessor that holds only the column roles and column names of `records`."""
    return Preprocessor(
        labels=[],
        typical_length=0,
        roles=records.roles,
        feature_names=list(records.feature_names),
        target_names=list(records.target_names),
    )
