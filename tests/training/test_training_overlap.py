"""`eval --data` counts the examples that a model or any of its ancestors was trained on."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import seqmnist


def write_texts(path, indices):
    rows = [f"word{index} token{index} text,{'ab'[index % 2]}" for index in indices]
    Path(path).write_text("\n".join(["text,label", *rows]))


@pytest.fixture
def fine_tuned_model():
    """The third of three generations. `other.csv` has 10 texts of each, and 10 new ones."""
    options = {"task": "text", "hidden": 4, "embedding": 4}
    for generation in range(3):
        name = f"generation{generation}"
        write_texts(f"{name}.csv", range(100 * generation, 100 * generation + 40))
        result = seqmnist.train(
            data=f"{name}.csv", name=name, steps=2, threads=1, progress=False, **options
        )
        options = {"init_from": result["run"]}
    write_texts("other.csv", (100 * np.arange(4)[:, None] + np.arange(10)).ravel())
    return seqmnist.load(result["run"])


def test_eval_counts_training_examples_of_every_ancestor(fine_tuned_model):
    evaluation = fine_tuned_model.evaluate("other.csv")
    assert evaluation.metrics["trained_on"] == 30
    assert evaluation.metrics["without_trained_on"]["count"] == 10


def test_eval_reports_missing_training_data(fine_tuned_model):
    Path("generation2.csv").unlink()
    evaluation = fine_tuned_model.evaluate("other.csv")
    assert evaluation.metrics["trained_on"] == 20
    assert any("generation2.csv is missing" in note for note in evaluation.notes)


def test_eval_reports_missing_ancestor(fine_tuned_model):
    shutil.rmtree("runs/generation0")
    evaluation = fine_tuned_model.evaluate("other.csv")
    assert evaluation.metrics["trained_on"] == 20
    assert any("may be undercounted" in note for note in evaluation.notes)
