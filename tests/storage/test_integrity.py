"""`compare` lists a run as unreadable if its config.toml or run.json was changed."""

import json
import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parent
MODIFICATIONS = {
    "edited option": ("config.toml", lambda text: text.replace("\nlayers = ", "\nlayers = 1")),
    "truncated config": ("config.toml", lambda text: text[: text.index("\nlayers = ")]),
    "empty config": ("config.toml", lambda text: ""),
    "edited fingerprint": ("run.json", lambda text: text.replace('"train": "', '"train": "0')),
    "truncated info": ("run.json", lambda text: text[:-20]),
}


@pytest.fixture(params=[1, 2, 3])
def run_directory(request, get_trained_run):
    """A copy of a run in each format."""
    if request.param == 3:
        return shutil.copytree(get_trained_run("text")["run"], Path("runs/copy"))
    return shutil.copytree(FIXTURES / f"format-{request.param}/text", Path("runs/copy"))


def get_unreadable_runs(run_cli, get_trained_run):
    return json.loads(run_cli("compare", "runs", get_trained_run("text")["run"], "--json").stdout)[
        "unreadable"
    ]


@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_modified_run_is_unreadable(run_cli, get_trained_run, run_directory, modification):
    name, modify = MODIFICATIONS[modification]
    path = run_directory / name
    path.write_text(modify(path.read_text("utf-8")), "utf-8")
    assert name in str(get_unreadable_runs(run_cli, get_trained_run))


def test_copied_run_with_other_line_endings_is_readable(run_cli, get_trained_run, run_directory):
    for path in (run_directory / "config.toml", run_directory / "run.json"):
        path.write_text(path.read_text("utf-8"), "utf-8", newline="\r\n")
    assert not get_unreadable_runs(run_cli, get_trained_run)


def test_run_without_checkpoints_is_readable(run_cli, get_trained_run, run_directory):
    for path in run_directory.glob("*.safetensors"):
        path.unlink()
    assert not get_unreadable_runs(run_cli, get_trained_run)


def test_edited_score_is_detected(run_cli, get_trained_run):
    path = shutil.copytree(get_trained_run("text")["run"], Path("runs/copy")) / "run.json"
    info = json.loads(path.read_text())
    info["val"]["accuracy"] = 0.999
    path.write_text(json.dumps(info))
    assert "checksum" in str(get_unreadable_runs(run_cli, get_trained_run))


def test_config_of_another_run_is_detected(run_cli, get_trained_run):
    shutil.copytree(get_trained_run("text")["run"], "runs/copy")
    shutil.copy(Path(get_trained_run("frames")["run"], "config.toml"), "runs/copy")
    assert "checksum" in str(get_unreadable_runs(run_cli, get_trained_run))
