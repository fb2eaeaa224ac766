"""Formats scores, option values and durations for the ranking and pivot tables."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from seqmnist.experiments.compare.rankings import Ranking
from seqmnist.experiments.compare.seed_groups import MAX_SOLVED_ERROR, SeedGroup
from seqmnist.experiments.option_keys import format_value
from seqmnist.utils.table_formats import TableEntry

BASELINE_LABEL = "baseline"
SOLVED_NOTE = (
    "Scores are bimodal, so a mean is not a typical run. solved: the seeds whose validation error "
    f"is at most {MAX_SOLVED_ERROR:.0%} of the baseline's."
)
_TOO_FEW_SEEDS_NOTES = {  # by seed count
    1: "One seed cannot tell a difference from noise, so even a large difference is undecided.",
    2: "Two seeds are rarely enough for a verdict. Use three or more.",
}


@dataclass(frozen=True)
class ScoreFormat:
    """The scale and precision shared by a ranking's scores, so that decimal points align."""

    unit: str
    multiplier: float
    decimals: int

    def format_score(
        self,
        score: float | None,
        deviation: float | None = None,
        signed: bool = False,
        verdict: str = "",
    ) -> TableEntry:
        """Return the entry "`score` ± `deviation`", which is empty if `score` is None."""
        if score is None:
            return TableEntry()
        sign = "+" if signed else ""
        text = f"{score * self.multiplier:{sign}.{self.decimals}f}"
        if deviation is not None:
            text += f" ± {deviation * self.multiplier:.{self.decimals}f}"
        return TableEntry(text, score, verdict)

    def format_mean(self, group: SeedGroup, split: str, verdict: str = "") -> TableEntry:
        mean = group.compute_mean(split)
        return self.format_score(mean, group.compute_std(split), verdict=verdict)


def select_score_format(ranking: Ranking) -> ScoreFormat:
    metric = ranking.metric
    digit_count = int(re.sub(r"\D", "", metric.format_spec) or 4)
    if metric.is_percentage:
        return ScoreFormat(f"{metric.label}, %", 100, digit_count)
    if metric.format_spec.endswith("f"):
        return ScoreFormat(metric.label, 1, digit_count)

    # `digit_count` counts significant digits. The smallest mean sets the decimals for all.
    means = [group.compute_mean("val") for group in ranking.groups]
    smallest_mean = min((abs(mean) for mean in means if mean and math.isfinite(mean)), default=1)
    exponent = math.floor(math.log10(smallest_mean))
    if -2 <= exponent <= 5:
        decimals = min(digit_count, 4) - 1 - exponent
        return ScoreFormat(metric.label, 1, max(0, min(4, decimals)))
    scale_exponent = -3 * ((exponent + 1) // 3)  # a multiple of 3
    unit = f"{metric.label} × 1e{scale_exponent}".replace("1e3", "1000")
    return ScoreFormat(unit, 10.0**scale_exponent, 2 - exponent - scale_exponent)


def format_option_entry(value: Any) -> TableEntry:
    """Return the entry for an option's value. A tuple of numbers sorts by its first element."""
    first_value = value[0] if isinstance(value, tuple) and value else value
    is_number = isinstance(first_value, int | float) and not isinstance(first_value, bool)
    return TableEntry(format_value(value), float(first_value) if is_number else None)


def format_solved_entry(group: SeedGroup | None) -> TableEntry:
    """Return the entry "k/n", which is empty if `group` has no solved count."""
    if group is None or group.solved_count is None:
        return TableEntry()
    seed_count = len(group.finished_runs)
    return TableEntry(f"{group.solved_count}/{seed_count}", group.solved_count / seed_count)


def describe_too_few_seeds(rankings: Iterable[Ranking]) -> list[str]:
    """Return notes on the undecided verdicts where the group or the best has one or two seeds."""
    seed_counts = set()
    for ranking in rankings:
        best_groups = [group for group in ranking.groups if group.verdict == "best"]
        for group in ranking.groups:
            if group.difference and group.verdict == "undecided":
                seed_counts.add(min(len(member.finished_runs) for member in (group, *best_groups)))
    return [note for count, note in _TOO_FEW_SEEDS_NOTES.items() if count in seed_counts]


def describe_missing_length_seeds(ranking: Ranking) -> list[str]:
    """Return a note for each mean at a test length that covers only some of its group's seeds."""
    return [
        f"{ranking.format_group_name(group)}: {split} is from {seed_count} of "
        f"{len(group.finished_runs)} seeds."
        for group in ranking.groups
        for split in ranking.length_splits.values()
        if 0 < (seed_count := len(group.get_scores(split))) < len(group.finished_runs)
    ]


def format_duration(seconds: float) -> str:
    return f"{seconds:.1f}s" if seconds < 100 else f"{seconds / 60:.1f}m"
