"""A stored run reads its own data from its `ReadSpec`, without inference."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from seqmnist import InputError
from seqmnist.config.presets import collect_settings
from seqmnist.data.read_spec import ReadSpec
from seqmnist.data.records import FileSpec
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.training.data_loading import read_checkpoint_splits
from seqmnist.training.plan import make_plan
from tests.data.reader_helpers import CASES_DIRECTORY, write_csv
from tests.helpers import read_records, write_file

TEXT_COLUMNS = {"text": [f"text number {index}" for index in range(40)], "label": list("ab") * 20}
INFERENCE_MODULE = re.compile(
    r"seqmnist\.data\.(datasets|schema|timeseries|formats\.(directories|line_format))\b"
)
INFERENCE_FUNCTION = re.compile(
    r"_?infer_\w+|open_files|find_class_directories|is_fasttext|parse_if_delimited"
)


def write_text_splits():
    write_csv(TEXT_COLUMNS, "data/train.csv", sep=";")
    write_csv(dict(reversed(TEXT_COLUMNS.items())), "data/test.csv")
    return {"task": "text", "data": Path("data").absolute()}


def write_yearly_files():
    for year in (2030, 2031):
        dates = np.datetime64(f"{year}-01-01") + np.arange(365)
        write_csv({"date": dates, "sales": np.sin(np.arange(365) + year)}, f"data/{year}.csv")
    return {"task": "forecast", "data": "data", "horizon": 4}


def write_shuffled_pixels():
    rng = np.random.default_rng(0)
    pixels = {f"pixel{index}": rng.integers(256, size=40) for index in rng.permutation(16)}
    return {"data": write_csv({"label": [0, 1] * 20} | pixels)}


def write_tagged_words():
    columns = {"sentence": np.arange(80) // 2, "word": list(map(str, range(80)))}
    return {"task": "tag", "data": write_csv(columns | {"tag": list("NV") * 40})}


def write_frames():
    columns = {"recording": np.arange(200) // 10, "x": np.sin(np.arange(200))}
    return {"task": "frames", "data": write_csv(columns | {"label": list("aabb") * 50})}


def write_fasttext():
    lines = map("__label__{1} {0}\n".format, *TEXT_COLUMNS.values(), strict=True)
    return {"task": "text", "data": write_file("a.txt", "".join(lines))}


def write_planar_images():
    rng = np.random.default_rng(0)
    images = rng.uniform(0, 0.9, (60, 3, 1)) + rng.uniform(0, 0.1, (60, 3, 16))
    x = images.reshape(60, -1)
    y = np.arange(60) % 2
    np.savez("a.npz", x_train=x[:40], y_train=y[:40], x_test=x[40:], y_test=y[40:])
    return {"data": "a.npz"}


def write_series_array():
    phases = np.random.default_rng(0).uniform(0, 6, (40, 1))
    np.savez("a.npz", x=np.sin(phases + 0.3 * np.arange(20)), y=np.arange(40) % 2)
    return {"task": "frames", "data": "a.npz"}


def disable_inference(monkeypatch):
    def fail(*arguments):
        pytest.fail("inference was called")

    monkeypatch.setattr(FileSpec, "resolve", lambda file, name, *_: file.parameters[name])
    for module_name in filter(INFERENCE_MODULE.match, list(sys.modules)):
        for name in filter(INFERENCE_FUNCTION.fullmatch, dir(sys.modules[module_name])):
            monkeypatch.setattr(sys.modules[module_name], name, fail)


def assert_read_without_inference(options, monkeypatch):
    checkpoint = make_stored_checkpoint(options)
    disable_inference(monkeypatch)
    splits = read_checkpoint_splits(checkpoint, list(checkpoint.fingerprints))  # verifies them
    assert splits.records.keys() == checkpoint.fingerprints.keys()


def make_stored_checkpoint(options):
    plan = make_plan(collect_settings({"hidden": 4, **options}))
    plan.make_checkpoint({}, step=0).save(Path("model.safetensors"))
    stored = Checkpoint.load(Path("model.safetensors"))
    assert stored.read_spec == plan.dataset.read_spec
    return plan.make_checkpoint({}, step=0)  # with the full data path, which the file omits


@pytest.mark.parametrize(
    "write_data",
    [
        write_text_splits,
        write_yearly_files,
        write_shuffled_pixels,
        write_tagged_words,
        write_frames,
        write_fasttext,
        write_planar_images,
        write_series_array,
    ],
)
def test_stored_run_reads_its_data_without_inference(write_data, monkeypatch):
    assert_read_without_inference(write_data(), monkeypatch)


@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("text", "class_files"),
        ("text", "class_folders"),
        ("text", "label_space_text.txt"),
        ("tag", "tab_blank.conll"),
        ("tag", "word_slash_tag.txt"),
        ("segment", "big5.txt"),
        ("segment", "char_per_line.bmes"),
        ("frames", "frames_seq_restarts.csv"),
        ("frames", "signals"),
        ("forecast", "series_per_row.csv"),
        ("forecast", "two_weekend_sessions.csv"),
    ],
)
def test_stored_run_reads_each_layout_without_inference(task, name, monkeypatch):
    options = {"task": task, "data": CASES_DIRECTORY / name}
    horizon = {"horizon": 4} if task == "forecast" else {}
    assert_read_without_inference(options | horizon, monkeypatch)


def test_read_spec_lists_class_directories_and_not_their_files():
    options = {"task": "text", "data": CASES_DIRECTORY / "class_folders"}
    assert make_stored_checkpoint(options).read_spec.format_summary() == "train: neg, pos"


def test_class_directory_with_several_splits_is_read_by_split():
    for label in ("neg", "pos"):
        for split in ("train", "test"):
            write_file(f"d/{label}/{split}/1.txt", f"{label} {split}")
    assert read_records("text", "d", "train").items == ["neg train", "pos train"]


def test_read_spec_names_files_relative_to_the_source():
    read_spec = make_stored_checkpoint(write_text_splits()).read_spec
    assert str(Path.cwd()) not in json.dumps(read_spec.to_json())
    assert read_spec.format_summary() == (
        "train: train.csv (utf-8, delimiter ';', header); "
        "test: test.csv (utf-8, delimiter ',', header)"
    )


def test_resaved_file_is_accepted_only_if_its_examples_are_unchanged():
    checkpoint = make_stored_checkpoint(write_text_splits())
    write_csv(TEXT_COLUMNS, "data/train.csv", sep="\t")
    assert read_checkpoint_splits(checkpoint, ["train"]).records["train"]
    write_csv(TEXT_COLUMNS | {"label": list("ba") * 20}, "data/train.csv")
    with pytest.raises(InputError, match="has changed since this model was trained"):
        read_checkpoint_splits(checkpoint, ["train"])


def test_stored_file_name_outside_the_source_is_rejected():
    with pytest.raises(ValueError, match="within the data directory"):
        ReadSpec.from_json({"train": [{"name": "../a.csv"}]})
