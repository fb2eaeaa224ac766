"""Rejecting options that the user set explicitly, but that would have no effect on the run."""

from seqmnist.cells import Cell
from seqmnist.config import OPTIONS, Config, Settings
from seqmnist.config.presets import RequestedSettings, check_option_applies
from seqmnist.engines import ENGINE_SPECS
from seqmnist.errors import IneffectiveOptionError
from seqmnist.model.architecture import Architecture


def reject_ineffective_options(
    settings: Settings,
    defaults: Settings,
    config: Config,
    architecture: Architecture,
    cell: Cell | None,
) -> None:
    """Raise IneffectiveOptionError for the first explicit option that has no effect on `config`.

    An option is explicit if it is a flag, or if the user's config file sets it to a value other
    than its default. `defaults` holds those that replace the option's own default.
    """
    if not isinstance(settings, RequestedSettings):
        return
    defaults = {name: option.default for name, option in OPTIONS.items()} | defaults
    non_default_file_names = {
        name
        for name in settings.file_option_names
        if settings.get(name, defaults[name]) != defaults[name]
    }
    for name in sorted((settings.flag_option_names | non_default_file_names) & settings.keys()):
        check_option_applies(name, config.task)
        option = OPTIONS[name]
        option.check_requirement(config)
        if reason := _find_model_specific_reason(name, config, architecture, cell):
            raise IneffectiveOptionError(f"{option.flag} has no effect {reason}.", name)


def _find_model_specific_reason(
    name: str, config: Config, architecture: Architecture, cell: Cell | None
) -> str | None:
    """Return why the cell, the architecture or the engine ignores option `name`, if it does."""
    match name:
        case "init" | "init_scale" | "forget_bias":
            if config.init == "uniform" and name != "forget_bias":
                return None  # it also initializes the readout
            if config.init_from:
                return "with --init-from, which starts from stored weights"
            if cell and name not in cell.get_initializer_options():
                return f"on --cell {config.cell}, whose initial weights do not depend on it"
        case "recurrent_lr" if config.recurrent_lr and not architecture.recurrent_weight_names:
            return f"on --cell {config.cell}, which has no recurrent weights"
        case "residual" if config.residual:
            direction_count = len(architecture.layers[0])
            steps = architecture.cell_steps
            if all(step.inputs != direction_count * step.output.width for step in steps):
                return "here, because no layer has equal input and output widths. Add a layer"
        case "precision" if config.precision not in ("auto", "float32"):
            if not ENGINE_SPECS[config.engine].supports_mixed_precision:
                return f"on --engine {config.engine}, which computes in float32"
    return None
