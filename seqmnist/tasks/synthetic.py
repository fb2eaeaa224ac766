"""The adding and copying problems. Each training step generates a new batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from seqmnist.config import Config, Settings
from seqmnist.data import leakage
from seqmnist.data.batching import BatchSampler
from seqmnist.data.datasets import synthetic
from seqmnist.data.examples import Batch, Examples
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.preprocessing.transforms import Transform
from seqmnist.data.records import Records
from seqmnist.errors import InputError
from seqmnist.tasks.frames import FramesSplitter, FramesTask
from seqmnist.tasks.regression import RegressionTask

type BatchGenerator = Callable[[np.random.Generator, int, int], tuple[np.ndarray, np.ndarray]]
"""Maps (rng, batch size, sequence length) to (inputs, targets)."""

SYNTHETIC_DEFAULTS: Settings = {
    "layers": 1,
    "dropout": 0.0,
    "label_smoothing": 0.0,
    "class_weights": "none",
}


class SyntheticSplitter(FramesSplitter):
    def compute_content_hashes(self, records: Records) -> leakage.ContentHashes:
        """Generated sequences are independent, so only exact copies are duplicates."""
        return leakage.hash_items(records.items)


class SyntheticTask(FramesTask):
    splitter_class = SyntheticSplitter
    generate_batch: BatchGenerator
    tuned_settings: ClassVar[Settings]  # with which an LSTM solves the problem

    def get_default_settings(self, train: Records, overrides: Settings) -> Settings:
        frame_settings = {
            "per_sequence": train.per_sequence,
            "target": "numbers" if train.target_names else "classes",
            "standardize": False,
            "window": len(train.items[0]),
        }
        return SYNTHETIC_DEFAULTS | frame_settings | self.tuned_settings

    def make_sampler(self, examples: Examples) -> BatchSampler:
        if self.config.train_size:
            return super().make_sampler(examples)
        step_count = int(examples.transformed_lengths[0])
        return FrameSampler(self.generate_batch, self.config, step_count)

    def _fit_transforms(self, train: Records) -> list[Transform]:
        """Return only per-batch transforms, because generated batches do not pass `encode`."""
        if self.config.standardize_each:
            raise InputError("--standardize-each is for recordings, not generated data.")
        return super()._fit_transforms(train)[1:]  # the first one fills missing values


class AddingTask(SyntheticTask, RegressionTask):
    generate_batch = staticmethod(synthetic.generate_adding_batch)
    tuned_settings: ClassVar[Settings] = {
        "hidden": (64,),
        "init_scale": 3.0,
        "lr": 1e-2,
        "steps": 1000,
    }


class CopyingTask(SyntheticTask):
    generate_batch = staticmethod(synthetic.generate_copying_batch)
    tuned_settings: ClassVar[Settings] = {
        "hidden": (128,),
        "init_scale": 4.0,
        "lr": 3e-2,
        "steps": 5000,
    }

    def encode(self, records: Records, preprocessor: Preprocessor) -> Examples:
        """Mask the blank targets, which need no memory, as `FrameSampler` does."""
        examples = super().encode(records, preprocessor)
        if records.labels is None:
            return examples
        return examples.with_mask(examples.targets != synthetic.BLANK)


class SyntheticSampler(ABC):
    """Generates each step's batch from the seed and the step."""

    steps_per_epoch = 100  # examples never repeat, so this only sets the validation interval

    def __init__(self, config: Config, step_count: int) -> None:
        self._config = config
        self.max_batch_shape = (config.batch_size, step_count)

    @abstractmethod
    def __getitem__(self, step: int) -> Batch: ...

    def carries_state(self, step: int) -> bool:
        return False


class FrameSampler(SyntheticSampler):
    def __init__(self, generate_batch: BatchGenerator, config: Config, step_count: int) -> None:
        super().__init__(config, step_count)
        self._generate_batch = generate_batch

    def __getitem__(self, step: int) -> Batch:
        config = self._config
        rng = np.random.default_rng([config.seed, 1, step])
        inputs, targets = self._generate_batch(
            rng, config.batch_size, synthetic.parse_sequence_length(config.data)
        )
        lengths = np.full(len(inputs), inputs.shape[1], np.int32)
        if config.per_sequence:
            return Batch.from_targets(inputs, lengths, targets)
        targets = targets.ravel()
        return Batch.from_targets(inputs, lengths, targets, mask=targets != synthetic.BLANK)
