"""Building a model, from a config and a cell or from a checkpoint."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np

from seqmnist.cells import BUILTIN_CELLS, Cell
from seqmnist.cells.initializers import InitializerContext
from seqmnist.compiler.serialization import compute_step_digest
from seqmnist.compiler.step import Step
from seqmnist.config import Config
from seqmnist.config.types import MAX_WIDTH
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.engines import make_engine
from seqmnist.engines.cell_loader import load_cell
from seqmnist.errors import InputError
from seqmnist.evaluation.evaluator import Evaluator
from seqmnist.model.architecture import Architecture, trace_layers
from seqmnist.model.objectives.base import FittedState, Objective
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.tasks import make_task
from seqmnist.utils.serialization import deserialize_fields

_DIGEST_DIMENSIONS = (3, 16, 50)  # I, H, T
_INITIAL_SEARCH_WIDTH = 16
_MAX_WIDTH_ATTEMPTS = 32  # consecutive widths to try, for a cell that rejects some widths


def build_architecture(
    config: Config,
    preprocessor: Preprocessor,
    cell_or_steps: Cell | Sequence[Step],
    fitted_state: FittedState | None = None,
) -> Architecture:
    """Build the architecture from a cell, which is traced, or from each layer's traced step."""
    task = make_task(config)
    input_dimensions = task.get_input_dimensions(preprocessor)
    if isinstance(cell_or_steps, Cell):
        steps: Sequence[Step] = trace_layers(cell_or_steps, config, input_dimensions)
    else:
        steps = cell_or_steps
    objective = _apply_fitted_state(
        task.target_encoder.make_objective(preprocessor), fitted_state or {}
    )
    return Architecture.build(config, input_dimensions, steps, objective, task.per_step)


def make_evaluator(checkpoint: Checkpoint, config: Config, cell: Cell | None) -> Evaluator:
    """Return an evaluator of `checkpoint` that calibrates outside its float32 engine.

    The engine's outputs equal those of validation during training, so training can calibrate the
    outputs that it already has and get exactly the scores of `eval`.
    """
    config = dataclasses.replace(config, precision="float32")
    architecture = build_architecture(
        config, checkpoint.preprocessor, checkpoint.cell_steps, checkpoint.fitted_state
    )
    engine = make_engine(architecture, config, checkpoint.weights, cell)
    calibration = _apply_fitted_state(architecture.objective, checkpoint.calibration)
    return Evaluator(engine, make_task(config), checkpoint.preprocessor, calibration)


def _apply_fitted_state(objective: Objective, fitted_state: FittedState) -> Objective:
    fields = deserialize_fields(type(objective), fitted_state)
    return dataclasses.replace(objective, **fields)  # type: ignore[type-var]


def load_checkpoint_cell(
    checkpoint: Checkpoint, requested_cell: str | None
) -> tuple[Checkpoint, Cell | None]:
    """Return `checkpoint` with its traced steps, and its cell if the steps do not suffice.

    The cell's code is needed if it could not be compiled, or if format 1 stored no steps.
    `requested_cell` is the user's --cell.
    """
    steps = checkpoint.cell_steps
    needs_code = not steps or any(step.unsupported_operation for step in steps)
    check_cell_allowed(checkpoint.config, requested_cell, needs_code)
    if not needs_code:
        return checkpoint, None
    # The user's value may carry a class that no import can find, though the names are equal.
    cell_name = requested_cell or checkpoint.config.cell
    cell = load_cell(dataclasses.replace(checkpoint.config, cell=cell_name))
    if not steps:
        checkpoint = checkpoint.add_equations(cell)
    return checkpoint, cell


def check_cell_allowed(stored_config: Config, requested_cell: str | None, needs_code: bool) -> None:
    """Raise InputError if `requested_cell` differs from the stored cell, or is needed but absent.

    A stored file can name arbitrary code, so only the user's --cell may cause it to be imported.
    """
    stored_cell = stored_config.cell
    if needs_code and requested_cell is None and stored_cell not in BUILTIN_CELLS:
        raise InputError(
            f"this model uses the cell {stored_cell}. Loading it would run that code. To allow it, "
            f"add --cell {stored_cell}"
        )
    if requested_cell is not None and requested_cell != stored_cell:
        raise InputError(f"this model uses --cell {stored_cell}, not {requested_cell}.")


def compute_cell_digest(cell: Cell | None, steps: Sequence[Step]) -> str:
    """Return a hash that distinguishes versions of a cell, independent of the model's size.

    It covers the traced step and the initial weights at `_DIGEST_DIMENSIONS`. If `cell` is None or
    cannot be built at that size, it covers the model's `steps`.
    """
    parts = [compute_step_digest(step) for step in steps]
    if cell:
        with contextlib.suppress(Exception):  # user code can raise any exception
            context = InitializerContext(np.random.default_rng(0))
            weights = cell.initialize_weights(*_DIGEST_DIMENSIONS, context)
            weight_sums = [f"{np.abs(value).sum():.3g}" for value in weights.values()]
            parts = [compute_step_digest(cell.trace(*_DIGEST_DIMENSIONS)), *weight_sums]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:12]


def choose_hidden_width(config: Config, preprocessor: Preprocessor, cell: Cell) -> Config:
    """Return `config` with the hidden width whose parameter count is closest to `config.params`."""
    ties_embedding_width = config.tie_embeddings and not config.dense
    parameter_counts: dict[int, int] = {}  # by width

    def replace_width(width: int) -> Config:
        embedding = width if ties_embedding_width else config.embedding
        return dataclasses.replace(config, hidden=(width,), embedding=embedding)

    def count_parameters(min_width: int) -> float:
        """Count at the first valid width from `min_width`. Some cells need even widths, say."""
        for width in range(min_width, min(min_width + _MAX_WIDTH_ATTEMPTS, MAX_WIDTH + 1)):
            try:
                architecture = build_architecture(replace_width(width), preprocessor, cell)
            except InputError:
                continue
            parameter_counts[width] = architecture.parameter_count
            return architecture.parameter_count
        return np.inf

    # Exponential search, then bisection.
    low = 0
    high = _INITIAL_SEARCH_WIDTH
    while high < MAX_WIDTH and count_parameters(high) < config.params:
        low = high
        high *= 2
    while high - low > 1:
        middle = (low + high) // 2
        if count_parameters(middle) < config.params:
            low = middle
        else:
            high = middle
    if not parameter_counts:  # no width is valid: raise the cell's own error
        build_architecture(replace_width(_INITIAL_SEARCH_WIDTH), preprocessor, cell)

    best_width = min(
        parameter_counts, key=lambda width: abs(parameter_counts[width] - config.params)
    )
    best_count = parameter_counts[best_width]
    if not 0.5 <= best_count / config.params <= 2:
        raise InputError(
            f"no width gives about {config.params:,} parameters. The closest is --hidden "
            f"{best_width}, with {best_count:,}. Embeddings and the readout count too."
        )
    return replace_width(best_width)
