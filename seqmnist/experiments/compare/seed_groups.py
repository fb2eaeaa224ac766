"""Groups of runs that differ only in seed."""

import functools
import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from seqmnist.config import Settings
from seqmnist.evaluation.formatting import format_length_label
from seqmnist.experiments.compare.run_summary import RunSummary
from seqmnist.experiments.compare.statistics import MeanDifference

# Fractions of the baseline's validation error.
MAX_SOLVED_ERROR = 0.25
_MIN_UNTRAINED_ERROR = 0.75


@dataclass(frozen=True)
class SeedGroup:
    runs: list[RunSummary]
    distinguishing_options: Settings  # its values of the options that vary in its ranking
    difference: MeanDifference | None = None  # from the best group
    verdict: str = "undecided"
    solved_count: int | None = None  # set only if the scores of its ranking are bimodal

    @property
    def first_run(self) -> RunSummary:
        return self.runs[0]

    @functools.cached_property
    def seed_runs(self) -> list[RunSummary]:
        """One run per seed, in seed order: its earliest finished run, or else its earliest."""
        runs_by_seed: dict[int, RunSummary] = {}
        for run in sorted(self.runs, key=lambda run: (run.status != "done", run.created)):
            runs_by_seed.setdefault(run.settings["seed"], run)
        return [runs_by_seed[seed] for seed in sorted(runs_by_seed)]

    @functools.cached_property
    def finished_runs(self) -> list[RunSummary]:
        return [run for run in self.seed_runs if run.status == "done"]

    @property
    def failed_count(self) -> int:
        return sum(run.status == "failed" for run in self.seed_runs)

    @property
    def status(self) -> str:
        """The status shared by all seeds, or else the count of each status other than done."""
        counts = Counter(run.status for run in self.seed_runs)
        if len(counts) == 1:
            return next(iter(counts))
        return ", ".join(f"{count} {name}" for name, count in counts.items() if name != "done")

    @property
    def mean_seconds(self) -> float:
        return statistics.fmean(run.seconds for run in self.finished_runs or self.runs)

    @property
    def test_lengths(self) -> list[int]:
        """The lengths at which at least one finished seed was tested, in ascending order."""
        return sorted({length for run in self.finished_runs for length in run.test_lengths})

    def get_scores(self, split: str) -> list[float]:
        return [run.scores[split] for run in self.finished_runs if split in run.scores]

    def compute_mean(self, split: str) -> float | None:
        scores = self.get_scores(split)
        return statistics.fmean(scores) if scores else None

    def compute_std(self, split: str) -> float | None:
        scores = self.get_scores(split)
        return statistics.stdev(scores) if len(scores) > 1 else None

    def get_baseline(self, split: str) -> float | None:
        """Return the baseline's score, or None if no run recorded it, as in format 1."""
        baselines = (run.baselines[split] for run in self.finished_runs if split in run.baselines)
        return next(baselines, None)

    @functools.cached_property
    def _relative_errors(self) -> list[float]:
        """Each finished seed's validation error over the baseline's; empty without a baseline."""
        baseline = self.get_baseline("val")
        perfect_score = self.first_run.primary_metric.perfect_score
        if baseline is None or baseline == perfect_score:
            return []
        baseline_error = baseline - perfect_score
        return [(score - perfect_score) / baseline_error for score in self.get_scores("val")]

    @property
    def is_bimodal(self) -> bool:
        """Whether one seed solved the task while another stayed near the baseline."""
        has_untrained_seed = any(error >= _MIN_UNTRAINED_ERROR for error in self._relative_errors)
        return has_untrained_seed and bool(self.count_solved_seeds())

    def count_solved_seeds(self) -> int | None:
        """Count the seeds with an error of at most `MAX_SOLVED_ERROR`; None without a baseline."""
        if not self._relative_errors:
            return None
        return sum(error <= MAX_SOLVED_ERROR for error in self._relative_errors)

    def get_curves(self, column: str) -> list[list[float]]:
        """Return a column of metrics.csv per finished seed, truncated to the shortest log.

        Without a finished seed, the first seed is used. The result is empty if a log lacks
        `column`.
        """
        logs = [run.log_rows for run in self.finished_runs or self.seed_runs[:1]]
        point_count = min(map(len, logs))
        if not point_count or any(column not in row for rows in logs for row in rows):
            return []
        return [[row[column] for row in rows[:point_count]] for rows in logs]

    def get_full_validation_mask(self) -> np.ndarray:
        """Return, per curve point, whether it used all validation data rather than a sample."""
        counts = np.array(next(iter(self.get_curves("val_count")), []))
        return counts == counts.max(initial=0)

    def get_comparable_mask(self) -> np.ndarray:
        """Return the points that a validation curve joins: full or sampled, whichever are more.

        A sample's score has a constant offset from the full score, so a mixed line would jump.
        """
        is_full = self.get_full_validation_mask()
        return is_full if 2 * is_full.sum() >= len(is_full) else ~is_full

    def describe_excluded_runs(self) -> list[str]:
        """Return a line for each run that is not part of the mean, with the reason."""
        included_paths = {run.path for run in self.finished_runs}
        lines = []
        for run in self.runs:
            if run.path in included_paths:
                continue
            reason = run.status
            if run.status == "done":
                reason = f"a repeat of seed {run.settings['seed']}, not counted"
            elif run.status == "failed":
                reason = f"failed: {run.error.split('. ')[0]}"
            if len(self.runs) > 1:
                lines.append(f"{run.path.name}: {reason}")
            elif run.status == "failed":
                lines.append(reason)
        return lines

    def as_json(self) -> dict[str, Any]:
        difference = self.difference
        interval = None
        if difference and difference.margin:
            interval = [difference.value - difference.margin, difference.value + difference.margin]
        return {
            "runs": [str(run.path) for run in self.runs],
            "options": self.distinguishing_options,
            "n": len(self.finished_runs),
            "failed": self.failed_count,
            "status": self.status,
            "parameters": self.first_run.parameter_count,
            "state_size": self.first_run.state_size,
            "mean": self.compute_mean("val"),
            "std": self.compute_std("val"),
            "baseline": self.get_baseline("val"),
            "test_mean": self.compute_mean("test"),
            "test_std": self.compute_std("test"),
            "test_baseline": self.get_baseline("test"),
            "difference": difference.value if difference else None,
            "interval": interval,
            "p": difference.p_value if difference else None,
            "verdict": self.verdict,
            "seconds": self.mean_seconds,
            "solved": self.solved_count,
            **self._serialize_length_scores(),
        }

    def _serialize_length_scores(self) -> dict[str, Any]:
        """Return {"test_by_length": ...}, or an empty dict if there are no test lengths."""
        test_by_length = {}
        for length in self.test_lengths:
            split = format_length_label(length)
            test_by_length[str(length)] = {
                "mean": self.compute_mean(split),
                "std": self.compute_std(split),
                "baseline": self.get_baseline(split),
                "n": len(self.get_scores(split)),
            }
        return {"test_by_length": test_by_length} if test_by_length else {}
