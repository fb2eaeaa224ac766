"""A summary of the model and data that some settings would train, without training."""

from typing import Any

from seqmnist.config import Config, Settings
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.records import Records
from seqmnist.data.summary import describe_data, describe_roles
from seqmnist.engines.cell_loader import load_cell
from seqmnist.inference.model_summary import describe_model
from seqmnist.loading.model_builder import build_architecture, choose_hidden_width
from seqmnist.tasks import make_task
from seqmnist.tasks.token_task import TokenTask
from seqmnist.training.config_resolution import resolve_config
from seqmnist.training.plan import make_plan

_PLACEHOLDER_TEXT_LENGTH = 20


def inspect_settings(settings: Settings, class_count: int) -> dict[str, Any]:
    """Return the result of `describe_model`, with the plan's `notes` and any `data` summary.

    `class_count` is used only for a token task without --data.
    """
    task = make_task(Config(**settings))
    if isinstance(task, TokenTask) and "data" not in settings:
        return _inspect_token_model(task, settings, class_count)
    plan = make_plan(settings)
    summary = describe_model(plan.config, plan.preprocessor, plan.architecture)
    summary["notes"] = plan.warnings
    if "data" in settings:
        split_records = {name: split.records for name, split in plan.splits.items()}
        step_count = sum(int(split.examples.lengths.sum()) for split in plan.splits.values())
        summary["data"] = describe_data(split_records, step_count, plan.preprocessor) | {
            "splits": {name: len(records) for name, records in split_records.items()},
            "roles": describe_roles(split_records["train"]),
        }
    return summary


def _inspect_token_model(task: TokenTask, settings: Settings, class_count: int) -> dict[str, Any]:
    """Describe the model as if each vocabulary had --vocab-size tokens."""

    def make_placeholder_preprocessor(config: Config) -> Preprocessor:
        tokens = [""] * config.vocab_size
        labels = tokens if task.is_single_sequence else [""] * class_count
        vocabularies = dict.fromkeys(type(task)(config).get_channels(), tokens)
        return Preprocessor(labels, _PLACEHOLDER_TEXT_LENGTH, vocabularies=vocabularies)

    cell = load_cell(task.config)
    config, preprocessor, _ = resolve_config(
        settings, Records("", ["a b"]), cell, None, fit_preprocessor=make_placeholder_preprocessor
    )
    if config.params:
        config = choose_hidden_width(config, preprocessor, cell)
    return describe_model(config, preprocessor, build_architecture(config, preprocessor, cell))
