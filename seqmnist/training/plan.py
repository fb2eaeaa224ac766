"""Turning the user's settings into a `TrainingPlan`. Nothing is compiled or written to disk."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqmnist.cells import Cell
from seqmnist.compiler.step import Arrays
from seqmnist.config import Config, Settings
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.engines import ENGINE_SPECS, choose_engine
from seqmnist.engines.cell_loader import load_cell
from seqmnist.errors import InputError, import_optional_dependency
from seqmnist.evaluation.label_validation import check_labels, collect_split_warnings
from seqmnist.evaluation.result import EncodedSplit
from seqmnist.loading.model_builder import (
    build_architecture,
    choose_hidden_width,
    compute_cell_digest,
    load_checkpoint_cell,
)
from seqmnist.model.architecture import Architecture
from seqmnist.model.initialization import initialize_model_weights
from seqmnist.model.memory_estimate import check_evaluation_memory, check_training_memory
from seqmnist.model.objectives.base import FittedState
from seqmnist.storage.checkpoint import Checkpoint, check_storable
from seqmnist.storage.lookup import find_checkpoint
from seqmnist.storage.version import FORMAT_VERSION
from seqmnist.tasks import make_task
from seqmnist.tasks.base import Task
from seqmnist.training.config_resolution import (
    apply_fixed_settings,
    drop_default_cell_options,
    get_cell_options,
    resolve_config,
)
from seqmnist.training.data_loading import (
    DatasetSplits,
    read_checkpoint_splits,
    read_dataset_splits,
)
from seqmnist.training.option_validation import reject_ineffective_options
from seqmnist.utils.resource_limits import count_usable_cpus


@dataclass(frozen=True)
class TrainingPlan:
    """The resolved config, the model's architecture and the encoded data of one run."""

    config: Config
    preprocessor: Preprocessor
    architecture: Architecture
    fitted_state: FittedState  # the objective's state, fitted to the training data
    cell: Cell | None  # None if the traced steps come from a checkpoint
    splits: dict[str, EncodedSplit]  # train, val, and test if there is test data
    dataset: DatasetSplits
    parent: Checkpoint | None = None  # the --init-from model
    data_format: int = FORMAT_VERSION  # see Checkpoint.data_format

    @property
    def fingerprints(self) -> dict[str, str]:
        return self.dataset.fingerprints

    @functools.cached_property
    def task(self) -> Task:
        return make_task(self.config)

    @property
    def primary_metric(self) -> str:
        task_metric = self.task.scorer.get_primary_metric(self.preprocessor)
        return self.architecture.objective.select_primary_metric(task_metric)

    @functools.cached_property
    def cell_digest(self) -> str:
        return compute_cell_digest(self.cell, self.architecture.cell_steps)

    @property
    def cell_options(self) -> dict[str, Any]:
        return get_cell_options(self.cell) if self.cell else self.config.cell_options

    @functools.cached_property
    def warnings(self) -> list[str]:
        """The messages to show before training starts."""
        warnings: list[str] = []
        for split in self.splits.values():
            warnings += collect_split_warnings(self.task, split, self.preprocessor)
        for warning in self.task.get_training_warnings(self.splits["train"].examples):
            warnings.append(f"{warning}.")
        if operation := self.architecture.unsupported_operation:
            warnings.append(
                f"--cell {self.config.cell} uses {operation}, which cannot be compiled. It runs on "
                "the keras engine, which is several times slower."
            )
        if self.config.class_weights == "balanced":
            label = self.architecture.objective.metric_specs[self.primary_metric].label
            warnings.append(
                f"rare classes are upweighted, and {label} selects the model. See --class-weights."
            )
        return warnings

    def check_resource_limits(self) -> None:
        """Raise InputError if a checkpoint would be too large, or the run would exceed memory."""
        check_storable(self.preprocessor)
        batch_shape = self.task.make_sampler(self.splits["train"].examples).max_batch_shape
        recomputes_activations = ENGINE_SPECS[self.config.engine].recomputes_activations
        check_training_memory(self.architecture, self.config, batch_shape, recomputes_activations)
        for name, split in self.splits.items():
            if name != "train" and not self.task.is_single_sequence:
                check_evaluation_memory(self.architecture, split.examples)

    def initialize_weights(self) -> Arrays:
        """Return random weights, or the parent's with a new readout if the labels differ."""
        if not self.parent:
            assert self.cell
            return initialize_model_weights(self.architecture, self.cell, self.config)
        weights = dict(self.parent.weights)
        if self.parent.preprocessor.labels != self.preprocessor.labels:
            head_only = dataclasses.replace(self.architecture, layers=(), embedding_shapes={})
            for name, value in initialize_model_weights(head_only, Cell(), self.config).items():
                if name.startswith("readout/"):
                    weights[name] = value
        return weights

    def make_checkpoint(self, weights: Arrays, step: int) -> Checkpoint:
        return Checkpoint(
            config=self.config,
            preprocessor=self.preprocessor,
            cell_steps=self.architecture.cell_steps,
            weights=weights,
            fingerprints=self.fingerprints,
            step=step,
            fitted_state=self.fitted_state,
            split_assignment=self.dataset.split_assignment,
            data_format=self.data_format,
            read_spec=self.dataset.read_spec,
            overlap_masks=self._sorted_overlap_masks,
        )

    @functools.cached_property
    def _sorted_overlap_masks(self) -> Arrays:
        return self.dataset.sort_overlap_masks_by_content(self.task)


def load_dataset_splits(settings: Settings) -> DatasetSplits:
    """Load the --init-from checkpoint, if any, and read the data that `settings` names."""
    parent = None
    if parent_source := settings.get("init_from"):
        parent_path = find_checkpoint(parent_source)
        # A directory of runs resolves to its newest run, which changes over time.
        if Path(parent_source) not in (parent_path, parent_path.parent):
            raise InputError(
                f"--init-from needs one run, such as {parent_path.parent}, but {parent_source} is "
                "a directory of runs."
            )
        parent = Checkpoint.load(parent_path)
    task = make_task(Config(**apply_fixed_settings(settings, parent)))
    return read_dataset_splits(task, parent)


def make_plan(settings: Settings, dataset: DatasetSplits | None = None) -> TrainingPlan:
    """Resolve every option, trace the cell and encode the data, which is read unless given."""
    if settings.get("tensorboard"):
        import_optional_dependency("tensorboard")
    # The cell is loaded before the data, so that a misspelled name is reported immediately.
    cell = None if settings.get("init_from") else _load_requested_cell(settings)
    dataset = dataset or load_dataset_splits(settings)
    parent = dataset.parent
    if parent:
        parent, cell = load_checkpoint_cell(parent, settings.get("cell"))

    config, preprocessor, defaults = resolve_config(
        apply_fixed_settings(settings, parent), dataset.records["train"], cell, parent
    )
    if parent:
        architecture = build_architecture(config, preprocessor, parent.cell_steps)
    else:
        assert cell
        config = drop_default_cell_options(config, cell)
        if config.params:
            config = choose_hidden_width(config, preprocessor, cell)
        architecture = build_architecture(config, preprocessor, cell)
    config = _resolve_engine_and_threads(config, architecture)
    reject_ineffective_options(settings, defaults, config, architecture, cell)

    splits = _encode_splits(config, preprocessor, dataset)
    cell_steps = architecture.cell_steps
    fitted_state = architecture.objective.fit(splits["train"].examples)
    if config.class_weights == "auto":
        objective = build_architecture(config, preprocessor, cell_steps, fitted_state).objective
        task_metric = make_task(config).scorer.get_primary_metric(preprocessor)
        class_weights = "balanced" if objective.needs_balancing(task_metric) else "none"
        config = dataclasses.replace(config, class_weights=class_weights)
    if config.class_weights == "balanced":
        fitted_state |= {"balanced": True, "corrects_prior": True}
    return TrainingPlan(
        config=config,
        preprocessor=preprocessor,
        architecture=build_architecture(config, preprocessor, cell_steps, fitted_state),
        fitted_state=fitted_state,
        cell=cell,
        splits=splits,
        dataset=dataset,
        parent=parent,
    )


def restore_plan(
    checkpoint: Checkpoint, cell: Cell | None, dataset: DatasetSplits | None = None
) -> TrainingPlan:
    """Return the plan that `checkpoint` was trained with. The data is read unless given."""
    dataset = dataset or read_checkpoint_splits(checkpoint, list(checkpoint.fingerprints))
    architecture = build_architecture(
        checkpoint.config, checkpoint.preprocessor, checkpoint.cell_steps, checkpoint.fitted_state
    )
    config = _resolve_engine_and_threads(checkpoint.config, architecture)
    return TrainingPlan(
        config=config,
        preprocessor=checkpoint.preprocessor,
        architecture=architecture,
        fitted_state=checkpoint.fitted_state,
        cell=cell,
        splits=_encode_splits(config, checkpoint.preprocessor, dataset),
        dataset=dataset,
        data_format=checkpoint.data_format,
    )


def _load_requested_cell(settings: Settings) -> Cell:
    cell_settings = {name: settings[name] for name in ("cell", "cell_option") if name in settings}
    return load_cell(Config(**cell_settings))


def _resolve_engine_and_threads(config: Config, architecture: Architecture) -> Config:
    return dataclasses.replace(
        config,
        engine=choose_engine(config, architecture),
        threads=config.threads or count_usable_cpus(),
    )


def _encode_splits(
    config: Config, preprocessor: Preprocessor, dataset: DatasetSplits
) -> dict[str, EncodedSplit]:
    task = make_task(config)
    splits = {}
    for name, records in dataset.records.items():
        examples = task.encode(records, preprocessor)
        splits[name] = EncodedSplit(records, examples, dataset.overlap_masks.get(name))
        check_labels(task, splits[name], preprocessor)
    return splits
