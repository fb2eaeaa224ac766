"""The synthetic problems whose inputs are tokens. Each training step generates a new batch."""

import dataclasses

import numpy as np

from seqmnist.config import Config, Settings
from seqmnist.config.synthetic_problems import get_problem_task, parse_problem_name
from seqmnist.data.batching import BatchSampler
from seqmnist.data.datasets.synthetic_tokens import (
    NO_TARGET,
    open_token_problem,
    parse_token_problem,
)
from seqmnist.data.examples import Batch, Examples
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.preprocessing.vocabulary import UNKNOWN_TOKEN
from seqmnist.data.records import Records, SplitLoaders
from seqmnist.errors import InputError
from seqmnist.tasks.splitting import Splitter
from seqmnist.tasks.synthetic import SYNTHETIC_DEFAULTS, SyntheticSampler
from seqmnist.tasks.tag import TagTask

_PROBLEM_DEFAULTS: dict[str, Settings] = {
    "parity": {"hidden": (32,), "embedding": 32, "forget_bias": 0.0, "lr": 3e-2, "steps": 2000},
    "modular": {
        "hidden": (64,),
        "embedding": 16,
        "forget_bias": 0.0,
        "lr": 3e-2,
        "weight_decay": 0.1,
        "batch_size": 64,
        "steps": 3000,
    },
    "a5": {
        "hidden": (128,),
        "embedding": 32,
        "forget_bias": 0.0,
        "lr": 3e-2,
        "weight_decay": 0.1,
        "batch_size": 192,
        "steps": 2500,
    },
    "mqar": {"hidden": (64,), "embedding": 64, "lr": 2e-2, "weight_decay": 0.1, "steps": 2000},
    "selective-copy": {
        "layers": 2,
        "hidden": (32,),
        "embedding": 32,
        "lr": 4e-2,
        "batch_size": 16,
        "steps": 3000,
    },
}
_BASE_LEARNING_RATE = 1e-2  # the rate that corresponds to a cell's own default
_CURRICULUM_MIN_LENGTH = 4
# The fractions of the training steps between which a problem's sequences grow to their full length.
_CURRICULUM_INTERVALS = {
    "parity": (0.1, 0.4),
    "a5": (0.3, 0.6),
    "mqar": (0.7, 0.95),
    "selective-copy": (0.6, 0.95),
}


class SyntheticTokenTask(TagTask):
    splitter_class = Splitter

    def open_source(self, source: str, preprocessor: Preprocessor | None = None) -> SplitLoaders:
        if get_problem_task(source) == "tag":
            return open_token_problem(source, self.config.train_size)
        return super().open_source(source, preprocessor)

    def get_default_settings(self, train: Records, overrides: Settings) -> Settings:
        settings = SYNTHETIC_DEFAULTS | {
            "window": max(map(len, train.items)),
            "precision": "float32",  # as tuned; rounding errors accumulate in a tracked state
        }
        return settings | _PROBLEM_DEFAULTS[parse_problem_name(self.config.data)]

    def adapt_cell_defaults(self, cell_defaults: Settings) -> Settings:
        """Keep the problem's depth for every cell, and scale the cell's rates by the problem's."""
        problem_defaults = _PROBLEM_DEFAULTS[parse_problem_name(self.config.data)]
        rate_factor = problem_defaults["lr"] / _BASE_LEARNING_RATE
        settings = {name: value for name, value in cell_defaults.items() if name != "layers"}
        for name in settings.keys() & {"lr", "recurrent_lr"}:
            settings[name] = round(settings[name] * rate_factor, 12)  # no 0.0045000000000000005
        return settings

    def fit_preprocessor(self, train: Records) -> Preprocessor:
        """Return the problem's fixed vocabulary and classes, which `TokenSampler` relies on."""
        config = self.config
        if (config.min_count, config.vocab_size) != (Config.min_count, Config.vocab_size):
            raise InputError(
                f"{config.data} has a fixed vocabulary. Omit --min-count and --vocab-size."
            )
        max_length = max(map(len, train.items))
        if config.window < max_length and not config.train_size:
            raise InputError(
                f"--window is {config.window:,}, but {config.data} is trained on full sequences "
                f"of {max_length:,} steps. Omit --window."
            )
        problem, _ = parse_token_problem(config.data)
        if min(config.test_lengths, default=problem.min_length) < problem.min_length:
            raise InputError(
                f"--test-lengths must be at least {problem.min_length} for {config.data}, not "
                f"{min(config.test_lengths)}."
            )
        return dataclasses.replace(
            self.make_reference_preprocessor(train),
            labels=list(map(str, problem.classes)),
            typical_length=min(max_length, config.window),
            vocabularies={"word": [UNKNOWN_TOKEN, *map(str, problem.tokens)]},
        )

    def inherit_preprocessor(self, parent: Preprocessor, fitted: Preprocessor) -> Preprocessor:
        if (parent.vocabularies, parent.labels) != (fitted.vocabularies, fitted.labels):
            raise InputError(
                f"--init-from: the model has other tokens or classes than {self.config.data}. "
                "Give a model of the same problem, at any length."
            )
        return parent

    def make_sampler(self, examples: Examples) -> BatchSampler:
        if self.config.train_size:
            return super().make_sampler(examples)
        return TokenSampler(self.config, step_count=int(examples.lengths.max()))


class TokenSampler(SyntheticSampler):
    def __getitem__(self, step: int) -> Batch:
        config = self._config
        problem, length = parse_token_problem(config.data)
        progress = step / config.get_total_steps(self.steps_per_epoch)
        tokens, targets, lengths = problem.generate_sequences(
            np.random.RandomState([config.seed, 1, step]),
            config.batch_size,
            length,
            is_training=True,
            scale=_compute_curriculum_scale(parse_problem_name(config.data), progress, length),
        )
        token_ids = (tokens[:, None] + 1).astype(np.int32)  # id 0 is UNKNOWN_TOKEN
        examples = Examples(token_ids, lengths, targets, per_step=True, mask=targets != NO_TARGET)
        return examples.make_batch(np.arange(config.batch_size))


def _compute_curriculum_scale(problem_name: str, progress: float, length: int) -> float:
    """Return the factor of `length` after the fraction `progress` of training.

    It grows geometrically to 1. Short sequences cost less, and give less gradient noise.
    """
    if problem_name not in _CURRICULUM_INTERVALS:
        return 1.0
    min_scale = min(_CURRICULUM_MIN_LENGTH / length, 1)
    return float(min_scale ** np.interp(progress, _CURRICULUM_INTERVALS[problem_name], (1, 0)))
