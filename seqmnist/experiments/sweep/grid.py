"""Resolves hyperparameter values into validated grid points, and names their run directories."""

import dataclasses
import hashlib
import re
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqmnist.config import OPTIONS, Settings, merge_settings, parse_settings
from seqmnist.config.data_sources import DATA_SOURCE_OPTIONS, make_source_absolute
from seqmnist.config.presets import collect_settings
from seqmnist.config.toml_files import read_settings
from seqmnist.engines import uses_gpu
from seqmnist.errors import IneffectiveOptionError, InputError
from seqmnist.experiments.compare.run_summary import NamedMetric
from seqmnist.experiments.option_keys import CELL_OPTION_PREFIX, format_options
from seqmnist.storage.format_1 import upgrade_settings
from seqmnist.storage.run import Run
from seqmnist.training.data_loading import DatasetSplits
from seqmnist.training.plan import load_dataset_splits, make_plan

_MACHINE_DEPENDENT_OPTIONS = ("engine", "precision")  # when their value is "auto"


@dataclass(frozen=True)
class GridPoint:
    """One validated configuration of a sweep."""

    hyperparameters: Settings  # the swept values, without `unused_options`
    unused_options: dict[
        str, IneffectiveOptionError
    ]  # the options with no effect on it, each with the reason
    settings: Settings  # everything passed to training
    resolved_settings: Settings  # every option that affects results, as its runs store it
    cell_options: Settings  # keyed by cell.KEY
    cell_digest: str
    metric: NamedMetric
    dataset: DatasetSplits
    notes: list[str]
    uses_gpu: bool

    @property
    def digest(self) -> str:
        """A hash of the settings, cell and data. It is part of a study's directory name."""
        fingerprints = [self.dataset.fingerprints[split] for split in ("train", "val")]
        settings = sorted(self.resolved_settings.items())
        return compute_digest((settings, self.cell_digest, fingerprints))

    def locate_run(self, sweep_directory: Path, seed: int) -> Run:
        """Return this point's run for `seed`, which may not exist yet.

        If the existing run has another version of the cell, the new one gets a separate directory.
        Raises InputError if the existing run has other options or data.
        """
        run = Run(sweep_directory / format_directory_name(self.hyperparameters | {"seed": seed}))
        if run.exists():
            self._validate_existing_run(run)
            if run.read_info().get("cell_digest") not in (self.cell_digest, None):
                versioned = self.hyperparameters | {"version": self.cell_digest[:6], "seed": seed}
                run = Run(sweep_directory / format_directory_name(versioned))
        return run

    def _validate_existing_run(self, run: Run) -> None:
        actual = run.read_config().to_settings()
        expected = self.resolved_settings
        if not run.read_info()["cell_digest"]:  # format 1, which predates some options
            newer_options = upgrade_settings({}).keys() - self.settings.keys()
            expected = {name: expected[name] for name in expected if name not in newer_options}
        changed_flags = [
            OPTIONS[name].flag for name, value in expected.items() if actual.get(name) != value
        ]
        if changed_flags or run.read_info()["fingerprints"] != self.dataset.fingerprints:
            raise InputError(
                f"{run.path} was trained with other {', '.join(changed_flags) or 'data'}. "
                "Give this sweep another --name."
            )


class PointResolver:
    """Resolves the grid points of one sweep, and loads each dataset once. It is thread-safe."""

    def __init__(self, options: dict[str, Any], check_memory: bool) -> None:
        """`options` are those of `train`. With `check_memory`, each run must fit this machine."""
        self._preset = options.get("preset")
        self._config_path = options.get("config")
        self._options = parse_settings(
            {name: value for name, value in options.items() if name not in ("preset", "config")}
        )
        # Split into cell.KEY options, because each may apply to only some of the swept cells.
        for assignment in self._options.pop("cell_option", ()):
            key, _, value = assignment.partition("=")
            self._options[CELL_OPTION_PREFIX + key] = value
        self._check_memory = check_memory
        self._datasets: dict[
            str, DatasetSplits
        ] = {}  # by the repr of the options that affect loading
        self._datasets_without_test: dict[int, DatasetSplits] = {}  # by id(dataset)
        self._lock = threading.Lock()

    def get_fixed_settings(self) -> Settings:
        """Return the settings common to all points, with absolute paths."""
        paths = {
            name: make_source_absolute(value)
            for name, value in self._options.items()
            if name in DATA_SOURCE_OPTIONS
        }
        preset = {"preset": self._preset.lower()} if self._preset else {}
        file_settings = read_settings(Path(self._config_path)) if self._config_path else {}
        return preset | merge_settings(file_settings, self._options, paths)

    def resolve_point(self, hyperparameters: Settings) -> GridPoint:
        """Validate the fixed options with `hyperparameters` applied.

        An option with no effect on this point is dropped, since it may apply to other points.
        """
        requested = merge_settings(self._options, hyperparameters)
        if all((self._options | hyperparameters).get(name) for name in ("hidden", "params")):
            raise InputError("--params determines the width. Give hidden or params, not both.")
        unused_options: dict[str, IneffectiveOptionError] = {}
        while True:
            try:
                with self._lock:
                    return self._build_point(hyperparameters, requested, unused_options)
            except InputError as error:
                if not isinstance(error, IneffectiveOptionError) or error.option not in requested:
                    label = " ".join(format_options(hyperparameters))
                    raise InputError(f"{label}: {error}" if label else str(error)) from error
                del requested[error.option]
                unused_options[error.option] = error

    def drop_test_split(self, dataset: DatasetSplits) -> DatasetSplits:
        """Return `dataset` without test data. It is cached, so each worker receives it once."""
        records = {split: dataset.records[split] for split in dataset.records if split != "test"}
        fingerprints = {split: dataset.fingerprints[split] for split in records}
        copy = dataclasses.replace(
            dataset, records=records, fingerprints=fingerprints, refit_records=None
        )
        return self._datasets_without_test.setdefault(id(dataset), copy)

    def _load_dataset(self, settings: Settings) -> DatasetSplits:
        cache_key = repr(
            [settings.get(name) for name, option in OPTIONS.items() if option.affects_reading]
        )
        if cache_key not in self._datasets:
            self._datasets[cache_key] = load_dataset_splits(settings)
        return self._datasets[cache_key]

    def _build_point(
        self,
        hyperparameters: Settings,
        requested: Settings,
        unused_options: dict[str, IneffectiveOptionError],
    ) -> GridPoint:
        settings = collect_settings(requested, self._preset, self._config_path)
        dataset = self._load_dataset(settings)
        plan = make_plan(settings, dataset)
        if self._check_memory:
            plan.check_resource_limits()
        metric = plan.architecture.objective.metric_specs[plan.primary_metric]
        resolved_settings = {
            name: value
            for name, value in plan.config.to_settings().items()
            if OPTIONS[name].role in ("setting", "benchmark")
            and (name not in _MACHINE_DEPENDENT_OPTIONS or settings.get(name, "auto") != "auto")
        }
        return GridPoint(
            hyperparameters={
                name: value for name, value in hyperparameters.items() if name not in unused_options
            },
            unused_options=unused_options,
            settings=settings,
            resolved_settings=resolved_settings,
            cell_options={
                CELL_OPTION_PREFIX + key: value for key, value in plan.cell_options.items()
            },
            cell_digest=plan.cell_digest,
            metric=NamedMetric(**vars(metric), name=plan.primary_metric),
            dataset=dataset,
            notes=plan.warnings,
            uses_gpu=uses_gpu(plan.config),
        )


def reject_unused_options(points: list[GridPoint]) -> None:
    """Raise InputError if an option has no effect on any of `points`."""
    for name, error in points[0].unused_options.items():
        if all(name in point.unused_options for point in points):
            raise InputError(f"{error} It has no effect anywhere in this sweep.")


def format_directory_name(values: Settings) -> str:
    """Return `KEY=VALUE-KEY=VALUE`. If it must be sanitized or truncated, a hash is appended."""
    name = "-".join(format_options(values))
    sanitized = re.sub(r"[^\w=.,-]", "_", name)[-100:].lstrip(".-")
    return name if sanitized == name else f"{sanitized}-{compute_digest(name)}"


def compute_digest(value: object) -> str:
    """Return six hexadecimal digits of the SHA-256 of `repr(value)`."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:6]
