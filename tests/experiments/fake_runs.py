"""Writes run directories with given scores, without training."""

import json
from pathlib import Path

from seqmnist.config import Config, parse_settings
from seqmnist.model.objectives.base import LOSS, Metric
from seqmnist.storage.run import Run
from seqmnist.utils.serialization import serialize_fields

# Contains the special characters of spreadsheets, HTML, Markdown, mathtext, LaTeX and terminals.
HOSTILE_NAME = "=1+<img src=x onerror=alert(1)>|$x_$[red]\\input%\x1b[2J"
METRICS = {
    "accuracy": Metric("accuracy", 1, ".2%"),
    "perplexity": Metric("perplexity", -1, ".1f"),
    "custom_error": Metric("custom error", -1, ".4g"),  # no objective defines this metric
    "loss": LOSS,
}


def write_run(
    name,
    validation_score,
    test_score=0.5,
    metric="accuracy",
    baseline=0.1,
    info=None,
    fingerprint="a",
    **options,
):
    """Write runs/`name`, whose curve reaches `validation_score` in four steps.

    `info` overrides fields of run.json, and `fingerprint` identifies the training data.
    """
    config = Config(**parse_settings(options))
    default_info = {
        "status": "done",
        "headline": metric,
        "parameters": 819_722,
        "train_seconds": 12.0,
        "metrics": {key: serialize_fields(METRICS[key]) for key in (metric, "loss")},
        "fingerprints": {"train": fingerprint},
        "cell_digest": config.cell,
        "cell_options": {},
        "val": {metric: validation_score, "count": 5000, "baseline": baseline},
        "test": {metric: test_score, "baseline": baseline},
    }
    run = Run.create(Path("runs"), name, config, default_info | (info or {}))
    lines = [f"step,epoch,seconds,train_loss,val_loss,val_count,val_{metric}"]
    for step in range(1, 5):
        score = validation_score * (step / 4) ** METRICS[metric].direction
        lines.append(f"{step},{step},{step},{1 / step},{0.5 + step / 10},5000,{score}")
    (run.path / "metrics.csv").write_text("\n".join(lines) + "\n")
    return run


def write_seed_group(name, mean, std=0.001, test_score=0.5, **arguments):
    """Write three seeds whose validation scores have the given `mean` and `std`."""
    for seed, offset in enumerate((0, std, -std)):
        write_run(f"{name}{seed}", mean + offset, test_score, seed=seed, threads=seed, **arguments)


def write_three_groups():
    """Write a best group, a tie and a worse group. Their test scores rank differently."""
    write_seed_group("big", 0.99, test_score=0.90, hidden=256)
    write_seed_group("near", 0.9895, test_score=0.99, hidden=128)
    write_seed_group("small", 0.95, test_score=0.95, hidden=64)


def write_bimodal_groups():
    """Write five cells whose solved counts are typical of a 50% chance per seed."""
    solved_counts = {"lstm": 3, "gru": 2, "lem": 1, "janet": 1, "rnn": 0}
    for cell, solved_count in solved_counts.items():
        for seed in range(3):
            score = (0.99 if seed < solved_count else 0.1) + seed / 1000
            write_run(f"{cell}{seed}", score, cell=cell, seed=seed)


def write_cell_comparison():
    """Write two problems. The GRU ties on MNIST and is best on adding, where the RNN fails."""
    write_seed_group("lstm", 0.99, test_score=0.97, cell="lstm")
    write_seed_group("gru", 0.9895, test_score=0.98, cell="gru")
    write_seed_group("gru-untuned", 0.5, test_score=0.999, cell="gru", lr=1)
    adding = {"task": "frames", "data": "adding:50", "fingerprint": "b", "metric": "custom_error"}
    for cell, error in (("lstm", 0.02), ("gru", 0.004), ("rnn", 0.17)):
        write_seed_group(f"add-{cell}", error, 0.0001, error, baseline=0.167, cell=cell, **adding)


def get_groups(run_cli, *arguments):
    """Return the groups that `compare --json` prints."""
    return json.loads(run_cli("compare", "runs", "--json", *arguments).stdout)["groups"]
