"""Training with --init-from."""

import pytest

import seqmnist
from seqmnist.config.presets import collect_settings
from seqmnist.training.plan import make_plan
from tests.helpers import EXAMPLE_FILES, make_task_options, write_file


def test_fine_tuning_inherits_options_unless_overridden(get_trained_run, data_directory):
    parent = get_trained_run("text", steps=2, lr=0.0123, dropout=0.37, batch_size=5)
    options = {"init_from": parent["run"], "data": data_directory / "reviews.csv"}
    config = make_plan(collect_settings(options | {"batch_size": 9})).config
    assert config.lr == 0.0123
    assert config.dropout == 0.37
    assert config.batch_size == 9
    assert config.steps == 0
    assert make_plan(collect_settings(options | {"optimizer": "sgd"})).config.lr == 1


@pytest.mark.parametrize("task", EXAMPLE_FILES)
def test_fine_tuning_starts_from_parent_weights(get_trained_run, data_directory, task):
    parent = get_trained_run(task)
    data_path = data_directory / EXAMPLE_FILES[task]
    child = seqmnist.train(
        init_from=parent["run"], data=data_path, steps=1, lr=1e-9, progress=False
    )
    assert child["val"]["loss"] == pytest.approx(parent["val"]["loss"], rel=1e-4)


def test_fine_tuning_accepts_new_labels_but_not_new_width_or_runs_directory(
    get_trained_run, data_directory
):
    reviews = (data_directory / "reviews.csv").read_text()
    relabeled_reviews = reviews.replace("good,", "yes,").replace("bad,", "no,")
    options = {
        "init_from": get_trained_run("text")["run"],
        "data": write_file("new.csv", relabeled_reviews),
        "steps": 40,
    }
    result = seqmnist.train(**options)
    assert seqmnist.load(result["run"]).preprocessor.labels == ["no", "yes"]
    with pytest.raises(seqmnist.InputError, match="--hidden"):
        seqmnist.train(hidden=99, **options)
    with pytest.raises(seqmnist.InputError, match="needs one run"):
        seqmnist.train(**options | {"init_from": "runs"})


def test_overlap_with_parent_training_data_is_counted_and_stored(data_directory):
    header, *rows = (data_directory / "reviews.csv").read_text().splitlines(keepends=True)
    test_rows = rows[90:100] + rows[200:220]
    parent_path = write_file("parent.csv", "".join([header, *rows[:100]]))
    child_path = write_file("child.csv", "".join([header, *rows[100:200]]))
    test_path = write_file("test.csv", "".join([header, *test_rows]))
    parent_options = make_task_options("text", data_directory) | {"data": parent_path, "steps": 1}
    parent = seqmnist.train(**parent_options)
    options = {"init_from": parent["run"], "data": child_path, "test_data": test_path, "steps": 30}
    child = seqmnist.train(**options)
    expected = child["test"]["without_trained_on"]
    assert child["test"]["trained_on"] == 10
    assert expected["count"] == 20

    parent_path.unlink()
    warnings = make_plan(collect_settings(options)).warnings
    assert any("cannot be counted" in warning for warning in warnings)

    # The stored overlap mask does not depend on the order of the rows.
    write_file(test_path, "".join([header, *reversed(test_rows)]))
    actual = seqmnist.load(child["run"]).evaluate().metrics["without_trained_on"]
    assert actual["loss"] == pytest.approx(expected["loss"])
