"""The metadata of one training option."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from seqmnist.config.types import OptionType
from seqmnist.errors import IneffectiveOptionError


class Requirement(NamedTuple):
    """A condition on the other options, without which an option has no effect."""

    description: str  # completes the message "--flag has an effect only ..."
    is_met: Callable[[Any], bool]  # takes a Config


@dataclass(frozen=True)
class Option:
    """An option's type, default and metadata. Other modules select options by these fields.

    `role` tells `compare` how to treat two runs that differ in this option:
        setting     a hyperparameter: they form separate groups in one ranking
        benchmark   they solve different problems, and are never ranked together
        data        ignored, since the data is identified by its fingerprints
        incidental  ignored

    `inheritance` tells `--init-from` how to treat the checkpoint's value:
        fixed   inherit it and reject overrides, since the weights depend on it
        kept    inherit it unless the user overrides it
        never   resolve it as for a new run
    """

    name: str
    default: Any
    value_type: OptionType
    help: str
    help_group: str  # its heading in --help
    tasks: tuple[str, ...] = ()  # the tasks that it applies to; empty for all tasks
    requirement: Requirement | None = None
    role: Literal["setting", "benchmark", "data", "incidental"] = "setting"
    inheritance: Literal["fixed", "kept", "never"] = "kept"
    affects_reading: bool = False  # it changes which records are read from disk
    affects_preprocessing: bool = False  # it changes the fitted state, such as the vocabulary
    changeable_on_resume: bool = False
    is_common: bool = False  # it is listed first in --help

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def applies_to(self, task: str) -> bool:
        return not self.tasks or task in self.tasks

    def has_effect(self, config: Any) -> bool:
        """Return whether the option applies to `config`, a `Config`, and its requirement is met."""
        if not self.applies_to(config.task):
            return False
        return self.requirement is None or self.requirement.is_met(config)

    def check_requirement(self, config: Any) -> None:
        """Raise `IneffectiveOptionError` unless `config` meets the option's requirement."""
        if self.requirement and not self.requirement.is_met(config):
            raise IneffectiveOptionError(
                f"{self.flag} has an effect only {self.requirement.description}.", self.name
            )

    def parse(self, value: Any) -> Any:
        """Convert and validate `value`. Raise `InputError` if it is invalid."""
        return self.value_type.parse_option(self.flag, value)
