"""The Cell interface for a Keras cell class and its options."""

import contextlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from seqmnist.cells import Cell
from seqmnist.cells.initializers import InitializerContext
from seqmnist.compiler.step import Step
from seqmnist.errors import IneffectiveOptionError
from seqmnist.integrations.keras.built_cell import BuiltCell
from seqmnist.integrations.keras.verification import trace_cell
from seqmnist.integrations.tensorflow.keras_import import keras
from seqmnist.utils.locks import ForkSafeLock

from keras.src.random import seed_generator  # isort: skip  (must follow the guarded import)

_seed_lock = ForkSafeLock()


@dataclass
class KerasCell(Cell):
    """`factory(H, **options)` must return a Keras cell. `factory` is a class or a function."""

    factory: Callable[..., Any]
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._step_cache: dict[tuple[int, int], Step] = {}
        self._check_option_names()

    def _check_option_names(self) -> None:
        """Raise NoEffect for an option that `factory` rejects. `build` reports any other error."""
        try:
            with _use_seed(0):
                self.factory(8, **self.options)
        except Exception as error:  # the user's code may raise any type
            if "keyword argument" not in str(error):  # in both Python's and Keras's message
                return
            for key in self.options:
                if repr(key) in str(error):
                    name = getattr(self.factory, "__name__", "the cell")
                    raise IneffectiveOptionError(
                        f"{name} has no option {key!r}.", f"cell.{key}"
                    ) from error

    def build(self, I: int, H: int, seed: int = 0) -> BuiltCell:
        """Instantiate the Keras cell, with initial weights that depend only on `seed`."""
        with _use_seed(seed):
            cell = self.factory(H, **self.options)
            if not isinstance(cell, keras.layers.Layer) or isinstance(cell, keras.layers.RNN):
                raise TypeError(
                    "expected a seqmnist.Cell or a cell for keras.layers.RNN, got "
                    f"{type(cell).__name__}"
                )
            for layer in cell._flatten_layers():
                _reseed_initializers(layer)
            return BuiltCell(cell, I)

    def trace(self, I: int, H: int, T: int) -> Step:
        if (I, H) not in self._step_cache:
            self._step_cache[I, H] = trace_cell(self.build(I, H))
        return self._step_cache[I, H]

    def initialize_weights(
        self, I: int, H: int, T: int, context: InitializerContext
    ) -> dict[str, np.ndarray]:
        built_cell = self.build(I, H, seed=int(context.rng.integers(2**31)))
        return {
            str(index): np.array(weight.numpy()) for index, weight in enumerate(built_cell.weights)
        }

    def get_initializer_options(self) -> set[str]:
        return set()


@contextlib.contextmanager
def _use_seed(seed: int) -> Iterator[None]:
    """Seed every generator that an initializer may use, and restore Python's and NumPy's after.

    Keras takes its seeds from Python's global generator, which other threads also advance (those of
    a Dask worker do). So Keras gets a private generator within the block.
    """
    with _seed_lock:
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        global_generator = seed_generator.python_random
        seed_generator.python_random = random.Random(seed)
        try:
            keras.utils.set_random_seed(seed)
            yield
        finally:
            seed_generator.python_random = global_generator
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _reseed_initializers(layer: Any) -> None:
    """Reseed unseeded initializers. One that is a default argument got its seed at import time."""
    for attribute in vars(layer).values():
        if isinstance(attribute, keras.Initializer) and getattr(attribute, "_init_seed", 0) is None:
            attribute.seed = seed_generator.make_default_seed()
