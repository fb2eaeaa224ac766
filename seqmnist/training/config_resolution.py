"""Resolving every option. Precedence: default < task < cell < --init-from model < user."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from seqmnist.cells import Cell
from seqmnist.config import OPTIONS, Config, Settings, merge_settings, parse_settings
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.records import Records
from seqmnist.errors import InputError
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.tasks import make_task

# The default learning rates of tasks and cells are tuned for Adam.
_NON_ADAM_LEARNING_RATES = {"sgd": 1.0, "rmsprop": 2e-3}
_JSON_TYPES = (bool, int, float, str, list, type(None))


class ResolvedConfig(NamedTuple):
    config: Config
    preprocessor: Preprocessor  # fitted to the training data under `config`
    defaults: Settings  # the merged settings that have lower precedence than the user's


def apply_fixed_settings(settings: Settings, parent: Checkpoint | None) -> Settings:
    """Return `settings` plus the options that the weights of `parent` depend on.

    An explicit `auto` is dropped where it is the option's default. Raises InputError if `settings`
    contradicts `parent`.
    """
    auto_names = {name for name, option in OPTIONS.items() if option.default == "auto"}
    requested = {
        name: value for name, value in settings.items() if name not in auto_names or value != "auto"
    }
    if not parent:
        return requested
    fixed = _select_inherited_settings(parent.config, "fixed")
    for name, value in fixed.items():
        if requested.get(name, value) not in (value, parent.config.layer_widths):
            raise InputError(
                f"--init-from keeps the model's {OPTIONS[name].flag} ({value}). Omit it."
            )
    return requested | fixed | {"params": 0}


def resolve_config(
    requested: Settings,
    train_records: Records,
    cell: Cell | None,
    parent: Checkpoint | None,
    fit_preprocessor: Callable[[Config], Preprocessor] | None = None,
) -> ResolvedConfig:
    """Complete the user's `requested` settings, and fit the preprocessor to `train_records`.

    `fit_preprocessor` replaces the task's fitting, for a caller that has no real data.
    """
    fit_preprocessor = fit_preprocessor or (
        lambda config: make_task(config).fit_preprocessor(train_records)
    )
    inherited = _select_parent_defaults(parent.config, requested) if parent else {}
    explicit = inherited | requested
    task_defaults = make_task(Config(**explicit)).get_default_settings(train_records, explicit)
    defaults = _merge_defaults(merge_settings(task_defaults), inherited, requested)
    config = _make_config(defaults, requested)
    preprocessor = fit_preprocessor(config)

    # A cell's defaults depend on the sequence length, which the preprocessor determines.
    if cell and (cell_defaults := _get_cell_defaults(cell, preprocessor.typical_length, config)):
        previous_config = config
        cell_defaults = make_task(config).adapt_cell_defaults(cell_defaults)
        defaults = _merge_defaults(
            merge_settings(task_defaults, cell_defaults), inherited, requested
        )
        config = _make_config(defaults, requested)
        changed_names = [
            name
            for name in cell_defaults
            if getattr(previous_config, name) != getattr(config, name)
        ]
        if any(OPTIONS[name].affects_preprocessing for name in changed_names):
            preprocessor = fit_preprocessor(config)
    if parent:
        preprocessor = make_task(config).inherit_preprocessor(parent.preprocessor, preprocessor)
    return ResolvedConfig(config, preprocessor, defaults)


def get_cell_options(cell: Cell) -> dict[str, Any]:
    """Return every option of `cell`, including defaults. Non-JSON values become their repr."""
    values = {field.name: getattr(cell, field.name) for field in dataclasses.fields(cell)}
    values = getattr(cell, "options", values)  # a Keras cell holds its options in one dict
    return {
        name: value if isinstance(value, _JSON_TYPES) else repr(value)
        for name, value in values.items()
    }


def drop_default_cell_options(config: Config, cell: Cell) -> Config:
    """Remove cell options that equal their default, so that equivalent configs compare equal."""
    defaults = {field.name: field.default for field in dataclasses.fields(cell)}
    values = get_cell_options(cell)
    non_default_options = {
        name: values.get(name, text)
        for name, text in config.cell_options.items()
        if name not in defaults or values.get(name) != defaults[name]
    }
    cell_option = OPTIONS["cell_option"].parse(non_default_options)
    return dataclasses.replace(config, cell_option=cell_option)


def _select_inherited_settings(config: Config, inheritance: str) -> Settings:
    return {
        name: value
        for name, value in config.to_settings().items()
        if OPTIONS[name].inheritance == inheritance
    }


def _select_parent_defaults(parent_config: Config, requested: Settings) -> Settings:
    """Return the settings that fine-tuning inherits unless the user overrides them."""
    inherited = _select_inherited_settings(parent_config, "kept")
    if requested.get("optimizer", parent_config.optimizer) != parent_config.optimizer:
        for name in ("lr", "recurrent_lr", "weight_decay"):  # tuned for the parent's optimizer
            del inherited[name]
    return inherited


def _merge_defaults(defaults: Settings, inherited: Settings, requested: Settings) -> Settings:
    """Merge `inherited` over `defaults`, and adapt the defaults that depend on `requested`."""
    defaults = dict(defaults)
    optimizer = (defaults | inherited | requested).get("optimizer")
    if optimizer in _NON_ADAM_LEARNING_RATES and optimizer != defaults.get("optimizer"):
        defaults["lr"] = _NON_ADAM_LEARNING_RATES[optimizer]
        defaults["recurrent_lr"] = 0.0
        defaults["weight_decay"] = 0.0
    if "init" in requested:
        defaults["init_scale"] = 0.1 if requested["init"] == "uniform" else 1.0
    defaults = merge_settings(defaults, inherited)
    if "lr" in requested and defaults.get("recurrent_lr"):  # keep the ratio of the two rates
        defaults["recurrent_lr"] *= requested["lr"] / defaults.get("lr", Config.lr)
    return defaults


def _make_config(defaults: Settings, requested: Settings) -> Config:
    config = Config(**merge_settings(defaults, requested))
    # The round trip resets the options that have no effect to their defaults.
    return Config(**config.to_settings())


def _get_cell_defaults(cell: Cell, sequence_length: int, config: Config) -> Settings:
    try:
        defaults = dict(cell.defaults(sequence_length))
        task_overrides = defaults.pop("tasks", {}).get(config.task, {})
        return parse_settings(defaults | task_overrides)
    except Exception as error:  # user code can raise any exception
        raise InputError(f"the defaults of --cell {config.cell} are invalid: {error}") from error
