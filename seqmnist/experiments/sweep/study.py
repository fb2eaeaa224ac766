"""Tunes one grid point: trains its trials as runs on disk, and records their scores.

Trials are stored in the sweep's hidden `.search` directory, which `compare` and `--checkpoint`
skip. They have no test split, and use a seed that no compared run uses.
"""

import json
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from seqmnist.config import Settings
from seqmnist.errors import InputError, SeqmnistError
from seqmnist.experiments.option_keys import format_options
from seqmnist.experiments.sweep.executors import Executor, Job, collect_result
from seqmnist.experiments.sweep.grid import GridPoint, PointResolver, format_directory_name
from seqmnist.experiments.sweep.search_space import Axis
from seqmnist.experiments.sweep.tuning import (
    FAILED_SCORE,
    Score,
    Trial,
    find_best_trial,
    run_search,
)
from seqmnist.storage.run import Run
from seqmnist.utils.atomic_write import replace_file

_SEED_OFFSET = 1_000_000  # larger than any --seeds
_BASELINE_ERROR_RATIO = 0.9  # a trial beats the baseline if its error is below this multiple

type Record = dict[str, Any]
"""An entry of scores.json. Its keys are `score`, `loss` and `baseline`, or only `error`."""


class Study:
    """The search over `axes` for one grid point."""

    def __init__(
        self,
        point: GridPoint,
        axes: list[Axis],
        resolver: PointResolver,
        sweep_directory: Path,
        executor: Executor,
        thread_count: int,
        log: Callable[[str], None],
    ) -> None:
        self._point = point
        self._axes = axes
        self._resolver = resolver
        self._executor = executor
        self._thread_count = thread_count
        self._log = log
        self.name = " ".join(format_options(point.hyperparameters)) or "the search"
        self.seed = (point.settings.get("seed", 0) + _SEED_OFFSET) % 2**31
        # The digest separates the scores of different options, data and cell versions.
        name_parts = point.hyperparameters | {"id": point.digest, "seed": self.seed}
        self._directory = sweep_directory / ".search" / format_directory_name(name_parts)
        self._scores_path = self._directory / "scores.json"
        self._records: dict[str, dict[str, Record]] = {}  # by trial name, then str(step_fraction)
        self._trials: list[Trial] = []

    def optimize(self, trial_count: int) -> GridPoint:
        """Run `trial_count` trials, reusing recorded scores, and return the best trial's point."""
        self._records = self._load_records()
        self._trials = run_search(self._axes, trial_count, self.seed, self._evaluate_trials)
        best_trial = find_best_trial(self._trials)
        if best_trial is None:
            last_name = format_directory_name(self._trials[-1].hyperparameters)
            records = self._records[last_name].values()
            cause = next((record["error"] for record in records if "error" in record), "")
            raise SeqmnistError(f"none of its trials finished. The last error: {cause}")
        return self._resolve_trial(best_trial.hyperparameters)

    def to_json(self) -> dict[str, Any]:
        """Return this study's entry of `searches` in the output of `sweep --json`."""
        best_trial = find_best_trial(self._trials)
        return {
            "point": self._point.hyperparameters,
            "winner": best_trial.hyperparameters if best_trial else None,
            "folder": str(self._directory),
            "trials": [self._describe_trial(trial) for trial in self._trials],
        }

    def format_summary(self) -> str:
        """Return one line that names the best trial. `optimize` must have succeeded."""
        description = self.to_json()
        best = description["winner"]
        statuses = Counter(trial["status"] for trial in description["trials"])
        counts = ", ".join(f"{count} {status}" for status, count in sorted(statuses.items()))
        values = " ".join(format_options(best))
        line = f"{self.name}: {values} is the best of {statuses.total()} trials ({counts})."
        for axis in self._axes:
            if axis.is_near_bound(best):
                name = axis.keys[0].name
                line += f" Its {name} is near an end of the range; a wider one may do better."
        return line

    def _describe_trial(self, trial: Trial) -> dict[str, Any]:
        step_fraction = max(trial.scores)
        record = self._get_record(trial.hyperparameters, step_fraction)
        status = "done" if trial.completed else "stopped"
        return {
            "options": trial.hyperparameters,
            "status": "failed" if "error" in record else status,
            "share": step_fraction,
            "val": record.get("score"),
        }

    def _resolve_trial(self, hyperparameters: Settings) -> GridPoint:
        return self._resolver.resolve_point(self._point.hyperparameters | hyperparameters)

    def _evaluate_trials(self, batch: list[Settings], step_fraction: float) -> list[Score]:
        self._train_unrecorded_trials(batch, step_fraction)
        records = [self._get_record(hyperparameters, step_fraction) for hyperparameters in batch]
        return [self._compute_score(record) for record in records]

    def _train_unrecorded_trials(self, batch: list[Settings], step_fraction: float) -> None:
        runs_by_future = {}
        batch_by_name = {format_directory_name(values): values for values in batch}
        for name, hyperparameters in batch_by_name.items():
            if str(step_fraction) in self._records.get(name, {}):
                continue
            try:
                point = self._resolve_trial(hyperparameters)
            except InputError as error:  # the values are valid separately, but not together
                self._save_record(name, step_fraction, {"error": str(error)})
                continue
            settings = point.settings | {"seed": self.seed, "threads": self._thread_count}
            job = Job(settings, Run(self._directory / name), step_fraction)
            future = self._executor.submit(job, self._resolver.drop_test_split(point.dataset))
            runs_by_future[future] = job.run
        worker_errors = []
        for future, run in runs_by_future.items():
            result = collect_result(future, run)
            if result.diverged:
                first_sentence = result.error.split(". ")[0]
                self._save_record(run.path.name, step_fraction, {"error": first_sentence})
            elif result.error:  # not caused by the hyperparameters, so a rerun must retry it
                worker_errors.append(f"{run.path.name}: {result.error}")
            else:
                metrics = result.validation_metrics
                record = {
                    "score": metrics[self._point.metric.name],
                    "loss": metrics["loss"],
                    "baseline": metrics.get("baseline"),
                }
                self._save_record(run.path.name, step_fraction, record)
        if worker_errors:
            raise SeqmnistError(worker_errors[0])

    def _get_record(self, hyperparameters: Settings, step_fraction: float) -> Record:
        return self._records[format_directory_name(hyperparameters)][str(step_fraction)]

    def _save_record(self, trial_name: str, step_fraction: float, record: Record) -> None:
        self._records.setdefault(trial_name, {})[str(step_fraction)] = record
        self._directory.mkdir(parents=True, exist_ok=True)
        replace_file(self._scores_path, json.dumps(self._records, indent=1))
        metric = self._point.metric
        outcome = record.get("error") or f"{metric.label} {metric.format_value(record['score'])}"
        self._log(f"  {self.name}, {trial_name}, {step_fraction:.0%} trained: {outcome}")

    def _load_records(self) -> dict[str, dict[str, Record]]:
        if not self._scores_path.exists():
            return {}
        try:
            return json.loads(self._scores_path.read_bytes())
        except ValueError as error:
            raise InputError(
                f"{self._scores_path} is damaged. Delete {self._directory} to start this search "
                "again."
            ) from error

    def _compute_score(self, record: Record) -> Score:
        if "error" in record or not math.isfinite(record["score"]):
            return FAILED_SCORE
        perfect = self._point.metric.perfect_score
        baseline = record["baseline"]
        error = abs(perfect - record["score"])
        beats_baseline = baseline is None or error < _BASELINE_ERROR_RATIO * abs(perfect - baseline)
        return Score(error, record["loss"], beats_baseline)
