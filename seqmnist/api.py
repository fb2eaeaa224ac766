"""The public Python API. Imports are deferred to each call, to keep `import seqmnist` fast."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seqmnist.experiments.compare.comparison import Comparison
    from seqmnist.inference.model import Model
    from seqmnist.training.callbacks import Callback
    from seqmnist.training.result import TrainingResult

type StrPath = str | PathLike[str]


def train(
    *,
    preset: str | None = None,
    config: StrPath | None = None,
    runs_dir: StrPath = "runs",
    name: str | None = None,
    progress: bool = True,
    **options: Any,
) -> TrainingResult:
    """Train a model in `runs_dir`/`name`, and return the fields of `seqmnist train --json`.

    `options` are the command's flags, with underscores: `train(layers=2, hidden=256)`.
    They override the TOML file `config`, which overrides `preset`.
    `data`, `val_data` and `test_data` may also be `(x, y)` or a DataFrame, and `cell` a class.
    Invalid input raises `InputError`; a run that fails raises `SeqmnistError`.
    """
    from seqmnist.config.presets import collect_settings
    from seqmnist.training import trainer

    settings = collect_settings(_save_in_memory_sources(options, Path(runs_dir)), preset, config)
    return trainer.start_run(settings, Path(runs_dir), name, _make_callback(progress))


def resume(run: StrPath, *, progress: bool = True, **options: Any) -> TrainingResult:
    """Continue the stopped `run` from its last checkpoint, and return a result as `train` does.

    `options` may give the new location of the data, or change `engine`, `device`, `precision` or
    `threads`.
    """
    from seqmnist.config.presets import collect_settings
    from seqmnist.training import trainer

    run_directory = Path(run)
    settings = collect_settings(_save_in_memory_sources(options, run_directory.parent))
    return trainer.resume_run(run_directory, settings, _make_callback(progress))


def load(
    checkpoint: StrPath | None = None,
    *,
    engine: str | None = None,
    device: str | None = None,
    cell: str | type | None = None,
    threads: int | None = None,
) -> Model:
    """Load a model for inference from `checkpoint`, a run or a file; by default the newest run.

    `cell` allows importing a custom cell, if the checkpoint requires its code.
    """
    from seqmnist.inference.model import Model

    return Model(checkpoint, engine=engine, device=device, cell=cell, threads=threads)


def compare(
    *paths: StrPath,
    each: bool = False,
    where: dict[str, Any] | None = None,
    sort_by: str | None = None,
    pivot: str | None = None,
) -> Comparison:
    """Group the runs under `paths` (or `runs/`) by their options, and rank them on validation.

    `each` lists individual runs instead of groups. `where` filters runs by {option: value}.
    `sort_by` and `pivot` take the same keys as the flags of `seqmnist compare`.
    """
    from seqmnist.experiments.compare.comparison import compare_paths

    conditions = list((where or {}).items())
    directories = [Path(path) for path in paths or ["runs"]]
    return compare_paths(directories, each, conditions, sort_by, pivot)


def sweep(
    *,
    grid: dict[str, Any] | None = None,
    tune: dict[str, Any] | None = None,
    trials: int | None = None,
    seeds: int = 3,
    jobs: int | None = None,
    scheduler: str | None = None,
    runs_dir: StrPath = "runs",
    name: str | None = None,
    progress: bool = True,
    **options: Any,
) -> Comparison:
    """Train a grid of settings on several seeds, optionally tuning each, and compare them.

    `sweep(grid={"cell": ["lstm", "gru"]}, tune={"lr": (1e-4, 1e-2)}, params=50_000)`
    `options` are those of `train`. A run that fails does not stop the others: see `.failures`.
    """
    from seqmnist.experiments.sweep.runner import run_sweep

    return run_sweep(
        _save_in_memory_sources(options, Path(runs_dir)),
        grid or {},
        tune or {},
        trials=trials,
        seeds=seeds,
        jobs=jobs,
        scheduler=scheduler,
        runs_dir=Path(runs_dir),
        name=name,
        progress=progress,
    )


def _save_in_memory_sources(options: dict[str, Any], runs_dir: Path) -> dict[str, Any]:
    """Return `options` with each array or DataFrame replaced by a file under `runs_dir`/.data.

    This makes a run on in-memory data resumable, like a run on files.
    """
    from seqmnist.config.data_sources import DATA_SOURCE_OPTIONS
    from seqmnist.data.datasets.in_memory import is_in_memory, save_in_memory_data

    saved_paths = {
        name: save_in_memory_data(value, runs_dir / ".data")
        for name, value in options.items()
        if name in DATA_SOURCE_OPTIONS and is_in_memory(value)
    }
    return options | saved_paths


def _make_callback(progress: bool) -> Callback:
    from seqmnist.training.callbacks import Callback
    from seqmnist.training.progress import ProgressCallback

    return ProgressCallback() if progress else Callback()
