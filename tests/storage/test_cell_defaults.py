"""Runs of format 2 and the presets keep the cell variants that they were trained with."""

import shutil
from pathlib import Path

import pytest

import seqmnist
from seqmnist.config import Config
from seqmnist.config.presets import collect_settings
from seqmnist.engines.cell_loader import load_cell
from seqmnist.experiments.compare.run_summary import read_run_summary
from seqmnist.loading.model_builder import compute_cell_digest
from seqmnist.storage.format_2 import add_former_cell_defaults
from seqmnist.storage.run import Run

FORMAT_2 = Path(__file__).parent / "format-2"


def compute_digest(settings):
    """Return the digest of the equations and initial weights of the cell that `settings` name."""
    return compute_cell_digest(load_cell(Config(**settings)), ())


# The expected digests are those that release 0.2 computes.
@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("cornn", "7bb0429d4b8f"),
        ("ln-lstm", "77cec8bb47ba"),
        ("lmu", "4ea9c5599565"),
        ("lru", "019bdf46aa72"),
        ("mingru", "6da264e08cf3"),
        ("ur-lstm", "2602c85b45ac"),
    ],
)
def test_former_defaults_restore_cell_of_format_2(cell, expected):
    assert compute_digest(add_former_cell_defaults({"cell": cell})) == expected
    assert compute_digest({"cell": cell}) != expected


@pytest.mark.parametrize(
    ("preset", "expected"), [("pixels-best", "c9f935701ae2"), ("permuted-best", "ce0804cebf72")]
)
def test_presets_keep_their_recorded_cells(preset, expected):
    assert compute_digest(collect_settings({}, preset)) == expected


def test_format_2_run_reports_its_variant_before_and_after_resuming(monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_2, "copy"))
    path = Path("frames")
    assert read_run_summary(Run(path)).settings["cell.linear_candidate"] is True
    seqmnist.resume(path, progress=False)
    assert read_run_summary(Run(path)).settings["cell.linear_candidate"] is True
    assert seqmnist.load(path).config.cell_options == {"linear_candidate": "true"}
