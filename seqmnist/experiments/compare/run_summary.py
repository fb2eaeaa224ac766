"""The data of one run that a comparison needs, read from its directory."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqmnist.config import OPTIONS, Settings
from seqmnist.config.synthetic_problems import parse_problem_name
from seqmnist.errors import InputError
from seqmnist.evaluation.formatting import format_length_label
from seqmnist.experiments.option_keys import (
    CELL_OPTION_PREFIX,
    OptionKey,
    format_options,
    make_hashable,
)
from seqmnist.model.objectives.base import Metric
from seqmnist.storage.run import MetricsRow, Run
from seqmnist.utils.serialization import deserialize_fields


@dataclass(frozen=True)
class NamedMetric(Metric):
    name: str  # its key in run.json, and its column in metrics.csv after train_ or val_

    @property
    def is_percentage(self) -> bool:
        return self.format_spec.endswith("%")

    @property
    def perfect_score(self) -> float:
        """The score at zero error."""
        return 1.0 if self.direction > 0 else 0.0


@dataclass(frozen=True)
class Problem:
    """What a run was trained and scored on. Runs are ranked together only if this is equal."""

    train_fingerprint: str
    evaluation_fingerprints: str  # of the validation and test data
    benchmark_options: tuple[tuple[str, Any], ...]  # the options whose role is "benchmark"
    metric_name: str
    scale: str  # such as the vocabulary that a perplexity is measured over
    is_imported: bool  # an imported model may have been trained on the validation data


@dataclass(frozen=True)
class RunSummary:
    path: Path
    settings: Settings  # resolved values, with cell options as cell.KEY
    non_default_names: set[str]  # keys of `settings`
    cell_version: str  # the digest of the cell's equations; empty if it was not recorded
    problem: Problem
    metrics: dict[str, NamedMetric]
    status: str
    error: str
    created: str
    scores: dict[str, float]  # the primary metric by split; empty until the run is done
    baselines: dict[str, float]  # the baseline's scores, by split
    test_lengths: tuple[int, ...]  # each is a further split, named by `format_length_label`
    validation_count: int
    parameter_count: int
    state_size: int | None  # floats for each sequence; None if it was not recorded
    seconds: float
    log_rows: list[MetricsRow]  # of metrics.csv

    @property
    def primary_metric(self) -> NamedMetric:
        return self.metrics[self.problem.metric_name]

    @functools.cached_property
    def hyperparameters(self) -> Settings:
        """The settings that distinguish groups of runs on the same problem."""
        return {
            name: value
            for name, value in self.settings.items()
            if name not in OPTIONS or OPTIONS[name].role == "setting"
        }

    def format_problem_name(self, detailed: bool) -> str:
        """Name the data, sequence order and non-default sizes; if `detailed`, task and scale."""
        options = dict(self.problem.benchmark_options)
        task = options.pop("task")
        sequence = options.pop("sequence", None)
        data_name = Path(self.settings["data"]).name
        parts = [data_name]
        if sequence:
            parts.append(sequence)
        elif detailed and ":" not in data_name:
            parts.append(task)
        # String and boolean options, such as --target numbers, follow from the data and metric.
        parts += format_options(
            {
                name: value
                for name, value in options.items()
                if name in self.non_default_names and not isinstance(value, str | bool)
            }
        )
        if detailed or parse_problem_name(data_name):
            parts.append(self.problem.scale)
        if self.problem.is_imported:
            parts.append("imported (may have trained on the validation data)")
        return ", ".join(filter(None, parts))


def read_run_summary(run: Run) -> RunSummary:
    """Read `run`. Raises InputError if one of its files is damaged."""
    try:
        return _parse_run(run)
    except InputError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{run.path / 'run.json'} is damaged ({error!r}).") from error


def _parse_run(run: Run) -> RunSummary:
    info = run.read_info()
    config = run.read_config()
    log_rows = run.read_metrics()
    status = run.get_status(info)
    metric_name = info["headline"]

    required_columns = {"step", "epoch", "seconds", "val_count", f"val_{metric_name}"}
    for row in log_rows:
        if missing_columns := sorted(required_columns - row.keys()):
            raise InputError(
                f"{run.path / 'metrics.csv'} is damaged (no column {', '.join(missing_columns)})."
            )
    metrics = {
        name: NamedMetric(**deserialize_fields(Metric, fields), name=name)
        for name, fields in info["metrics"].items()
    }
    metrics[metric_name].format_value(
        0.0
    )  # an invalid format string raises here, not during rendering

    settings = config.to_settings()
    settings.pop("cell_option", None)
    non_default_names = {name for name, value in settings.items() if value != OPTIONS[name].default}
    non_default_names |= {CELL_OPTION_PREFIX + key for key in config.cell_options}
    # run.json lacks the options that a migration has added to the config.
    for key, text in config.cell_options.items():
        settings[CELL_OPTION_PREFIX + key] = OptionKey(CELL_OPTION_PREFIX + key).parse(text)
    settings |= {
        CELL_OPTION_PREFIX + key: make_hashable(value)
        for key, value in info["cell_options"].items()
    }
    for name in ("engine", "precision", "imported"):
        if name in info:
            settings[name] = str(info[name])

    results: dict[str, Any] = {}
    if status == "done":
        results["val"] = info["val"]
        if info["test"]:
            results["test"] = info["test"]
    test_by_length = info.get("test_by_length", {}) if results else {}
    results |= {format_length_label(length): scores for length, scores in test_by_length.items()}

    return RunSummary(
        path=run.path,
        settings=settings,
        non_default_names=non_default_names,
        cell_version=str(info.get("cell_digest") or ""),
        problem=_parse_problem(info, settings),
        metrics=metrics,
        status=status,
        error=str(info.get("error", "")),
        created=str(info["created"]),
        scores={split: float(result[metric_name]) for split, result in results.items()},
        baselines={
            split: float(result["baseline"])
            for split, result in results.items()
            if result.get("baseline") is not None
        },
        test_lengths=tuple(map(int, test_by_length)),
        validation_count=int(results["val"]["count"]) if results else 0,
        parameter_count=int(info["parameters"]),
        state_size=int(info["state_size"]) if "state_size" in info else None,
        seconds=max(float(info["train_seconds"]), log_rows[-1]["seconds"] if log_rows else 0),
        log_rows=log_rows,
    )


def _parse_problem(info: dict[str, Any], settings: Settings) -> Problem:
    fingerprints = info["fingerprints"]
    return Problem(
        train_fingerprint=str(fingerprints.get("train")),
        evaluation_fingerprints=str([fingerprints.get(split) for split in ("val", "test")]),
        benchmark_options=tuple(
            (name, settings[name])
            for name, option in OPTIONS.items()
            if option.role == "benchmark" and name in settings
        ),
        metric_name=info["headline"],
        scale=str(info.get("scale") or ""),
        is_imported="imported" in info,
    )
