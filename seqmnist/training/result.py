"""The return value of `seqmnist.train` and `seqmnist.resume`."""

from typing import Any

from seqmnist.errors import InputError
from seqmnist.evaluation.formatting import (
    format_length_label,
    format_length_scores,
    format_scores,
    render_scores_html,
)
from seqmnist.model.objectives.base import Metric, Scores
from seqmnist.storage.run import MetricsRow, Run
from seqmnist.training.loss_plot import render_loss_plot
from seqmnist.utils.serialization import deserialize_fields

_FIELDS = ("status", "steps", "parameters", "train_seconds", "engine", "precision", "val", "test")


class TrainingResult(dict[str, Any]):
    """The dict that `train --json` prints. `history` has the rows of metrics.csv."""

    history: list[MetricsRow]
    primary_metric: str
    metric_specs: dict[str, Metric]
    needs_cell_code: bool  # the cell could not be compiled, so loading the model imports its code

    @staticmethod
    def from_run(run: Run, history: list[MetricsRow] | None = None) -> TrainingResult:
        """Read the result from run.json. `history` defaults to the rows of metrics.csv."""
        info = run.read_info()
        try:
            result = TrainingResult(run=str(run.path), **{name: info[name] for name in _FIELDS})
            if "test_by_length" in info:
                result["test_by_length"] = info["test_by_length"]
            result.primary_metric = info["headline"]
            result.metric_specs = {
                name: Metric(**deserialize_fields(Metric, fields))
                for name, fields in info["metrics"].items()
            }
            result.format_lines()  # so that corrupt scores raise here, not when they are printed
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{run.path / 'run.json'} is damaged ({error!r}).") from error
        result.history = run.read_metrics() if history is None else history
        result.needs_cell_code = bool(info.get("obstacle"))
        return result

    def format_lines(self) -> list[str]:
        """Return the summary that `train` prints. It leads with the test score, if there is one."""
        metrics = self.primary_metric, self.metric_specs
        if self["test"]:
            lines = format_scores("Test", self["test"], *metrics)
            lines += format_length_scores(self.get("test_by_length", {}), *metrics)
            lines += format_scores("Validation", self["val"], *metrics)[:1]
        else:
            lines = format_scores("Validation", self["val"], *metrics)
            lines.append("Test        no test data; see --test-data")
        return [*lines, self._format_duration()]

    def _format_duration(self) -> str:
        return f"Trained for {self['steps']:,} steps in {self['train_seconds']:.1f} s."

    def __repr__(self) -> str:
        """Omit the per-class scores, since there may be thousands of classes."""
        abbreviated_scores = {
            split: _drop_per_class(self[split]) for split in ("val", "test") if self.get(split)
        }
        if test_by_length := self.get("test_by_length"):
            abbreviated_scores["test_by_length"] = {
                length: _drop_per_class(scores) for length, scores in test_by_length.items()
            }
        return repr(dict(self) | abbreviated_scores)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        scores = {"validation": self["val"], "test": self["test"]}
        for length, length_scores in self.get("test_by_length", {}).items():
            scores[format_length_label(length)] = length_scores
        title = f"{self['run']}: {self['parameters']:,} parameters. {self._format_duration()}"
        table = render_scores_html(title, scores, self.primary_metric, self.metric_specs)
        return table + render_loss_plot(self.history)


def _drop_per_class(scores: Scores) -> Scores:
    return {name: value for name, value in scores.items() if name != "per_class"}
