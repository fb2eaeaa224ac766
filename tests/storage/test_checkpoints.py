import functools
import importlib
import json
import random
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import seqmnist
from seqmnist.config.presets import collect_settings
from seqmnist.data import splits
from seqmnist.storage import checkpoint
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.storage.run import Run
from seqmnist.training import trainer
from seqmnist.training.callbacks import Callback
from tests.helpers import format_cli_flags, make_task_options, write_file
from tests.storage import checkpoint_tampering


def test_checkpoint_predicts_outside_its_run(get_trained_run):
    run = get_trained_run("text")["run"]
    shutil.copy(Path(run) / "best.safetensors", "alone")
    assert seqmnist.load("alone").predict("a dull film") == seqmnist.load(run).predict(
        "a dull film"
    )


def test_truncation_and_bit_flips_are_detected(get_trained_run):
    content = (Path(get_trained_run("frames")["run"]) / "last.safetensors").read_bytes()
    rng = random.Random(0)
    for _ in range(300):
        offset = rng.randrange(rng.choice([len(content), 6000]))
        flipped = (
            content[:offset]
            + bytes([content[offset] ^ 1 << rng.randrange(8)])
            + content[offset + 1 :]
        )
        for damaged in (content[:offset], flipped):
            with pytest.raises(seqmnist.InputError, match="damaged|Upgrade"):
                Checkpoint.load(write_file("bad", damaged))


def test_newer_format_is_rejected(get_trained_run, monkeypatch, run_cli):
    run = Path(shutil.copytree(get_trained_run("text")["run"], "runs/new"))
    best = Checkpoint.load(run / "best.safetensors")
    monkeypatch.setattr(checkpoint, "FORMAT_VERSION", 99)
    best.save(run / "best.safetensors")
    (run / "run.json").write_text(json.dumps({"format": 99}))
    for command in (["eval"], ["train", "--resume", run]):
        assert "is in format 99" in run_cli(*command, exit_code=2).stderr


def test_foreign_safetensors_file_is_rejected():
    safetensors.numpy.save_file({"w": np.ones(2)}, "other.safetensors")
    with pytest.raises(seqmnist.InputError, match="not written by seqmnist"):
        seqmnist.load("other.safetensors")


CELL_SOURCE = """
from seqmnist.cells import *

class Mine(Cell):
    def weights(self, I, H, T):
        return {"kernel": orthogonal(I, H), "gain": constant(1.0)}

    def step(self, w, x, h):
        return tanh(concat(x, h) @ w.kernel) * w.gain
"""


def test_checkpoint_does_not_import_custom_cell(run_cli, data_directory, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(Path.cwd())
    settings = collect_settings(
        make_task_options("text", data_directory) | {"cell": "mine:Mine", "steps": 20}
    )
    versions = {
        "a": CELL_SOURCE,
        "b": CELL_SOURCE.replace("tanh", "sigmoid"),
        "c": CELL_SOURCE.replace("1.0", "0.5"),
    }
    for name, source in versions.items():
        write_file("mine.py", source)
        importlib.invalidate_caches()
        trainer.start_run(settings, Path("runs"), name, Callback(), pause_at=0.5)
        del sys.modules["mine"]
    assert len({Run(Path("runs", name)).read_info()["cell_digest"] for name in versions}) == 3
    write_file("mine.py", "raise SystemExit('imported')")
    result = seqmnist.resume("runs/a")
    for cell_flags in ([], ["--cell", "mine:Mine"]):
        stdout = run_cli("eval", "--checkpoint", "runs/a", "--json", *cell_flags).stdout
        assert json.loads(stdout) == result["val"]
    run_cli(
        "train", "--init-from", "runs/a", "--data", data_directory / "reviews.csv", "--steps", 1
    )
    assert (
        "not gru" in run_cli("eval", "--checkpoint", "runs/a", "--cell", "gru", exit_code=2).stderr
    )


UNTRACEABLE_CELL_SOURCE = """
import keras

class Sorted(keras.layers.SimpleRNNCell):
    def call(self, x, states, training=False):
        h = keras.ops.sort(super().call(x, states)[0], axis=1)
        return h, [h]
"""


def test_untraceable_cell_is_reported_and_requires_cell_flag(run_cli, data_directory, monkeypatch):
    monkeypatch.syspath_prepend(write_file("odd.py", UNTRACEABLE_CELL_SOURCE).parent.resolve())
    options = make_task_options("image", data_directory) | {
        "cell": "odd:Sorted",
        "layers": 1,
        "steps": 1,
    }
    training = run_cli("train", *format_cli_flags(options))
    assert re.search(
        r"Note: --cell odd:Sorted uses \w+.*, which cannot be compiled", training.stderr
    )
    assert "add --cell odd:Sorted" in run_cli("eval", exit_code=2).stderr
    evaluation = run_cli(*training.stdout.splitlines()[-1].split()[2:])
    assert evaluation.stdout.splitlines()[0] in training.stdout


def test_tampered_equations_are_rejected_or_harmless(get_trained_run):
    """The checksum is recomputed, as it might be in an untrusted file."""
    path = Path(get_trained_run("frames")["run"]) / "best.safetensors"
    change = functools.partial(checkpoint_tampering.replace_random_number, rng=random.Random(0))
    rejected_count = 0
    for _ in range(60):
        try:
            seqmnist.load(
                checkpoint_tampering.write_tampered_checkpoint(path, change), threads=1
            ).evaluate()
        except seqmnist.InputError:
            rejected_count += 1
    assert rejected_count > 30


@pytest.mark.parametrize("fault", checkpoint_tampering.INVALID_GRAPH_CHANGES)
def test_invalid_or_oversized_equations_are_rejected(get_trained_run, fault):
    path = Path(get_trained_run("frames")["run"]) / "best.safetensors"
    with pytest.raises(seqmnist.InputError, match="forged is damaged"):
        Checkpoint.load(
            Path(
                checkpoint_tampering.write_tampered_checkpoint(
                    path, checkpoint_tampering.INVALID_GRAPH_CHANGES[fault]
                )
            )
        )


def test_validation_split_survives_changed_split_rules(get_trained_run, monkeypatch):
    result = get_trained_run("text")
    monkeypatch.setattr(splits, "_get_validation_size", lambda records: len(records) // 2)
    assert seqmnist.load(result["run"]).evaluate().metrics == result["val"]


def test_resume_reports_damaged_run_json(get_trained_run, run_cli):
    info = Path(shutil.copytree(get_trained_run("text")["run"], "a"), "run.json")
    info.write_text(info.read_text().replace('"headline"', '"headlime"'))
    assert "run.json is damaged" in run_cli("train", "--resume", "a", exit_code=2).stderr


def test_oversized_vocabulary_is_rejected_before_training(run_cli, data_directory, monkeypatch):
    monkeypatch.setattr(checkpoint, "_MAX_DESCRIPTION_BYTES", 500)
    assert (
        "--vocab-size"
        in run_cli(
            "train", *format_cli_flags(make_task_options("text", data_directory)), exit_code=2
        ).stderr
    )
    assert not Path("runs").exists()
