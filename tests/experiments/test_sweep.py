import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import seqmnist
from seqmnist.experiments.sweep import runner
from seqmnist.experiments.sweep.search_space import expand_grid, parse_axes
from seqmnist.storage.run import Run
from tests.helpers import (
    CLI_COMMAND,
    format_cli_flags,
    make_task_options,
    read_weight_bytes,
    wait_until,
    write_file,
)


def expand_specs(*specs, sample_count=None):
    axes, _ = parse_axes([spec.split("=") for spec in specs], {})
    return expand_grid(axes, sample_count, seed=0, runs_per_point=1)


def run_small_sweep(run_cli, data, *arguments):
    """Run `seqmnist sweep` with a tiny model, and return the groups of its comparison."""
    model = ["--data", data / "digits.csv", "--layers", 1, "--steps", 5, "--seeds", 1]
    result = run_cli("sweep", *model, "--name", "s", "--jobs", 1, "--json", *arguments)
    return json.loads(result.stdout)["groups"]


def test_grid_is_cartesian_product_and_preserves_lists_and_pairs():
    assert expand_specs("cell+hidden=lstm+[32,8],my:Cell+38", "cell.dt=1e+1,0.5") == [
        {"cell": cell, "hidden": hidden, "cell.dt": dt}
        for cell, hidden in (("lstm", (32, 8)), ("my:Cell", (38,)))
        for dt in (10, 0.5)
    ]


def test_random_search_samples_distinct_points_deterministically():
    samples = expand_specs("lr=1e-4..1e-1", "hidden=8..64", sample_count=40)
    assert samples == expand_specs("lr=1e-4..1e-1", "hidden=8..64", sample_count=40)
    values = sorted({(point["lr"], point["hidden"]) for point in samples})
    rates = [rate for rate, _ in values]
    assert len(values) == 40
    assert rates[0] >= 1e-4
    assert rates[20] < 0.02  # the median of a log-uniform sample


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--grid hidden=8,0", "--hidden must be"),
        ("--grid layers=1,32 --hidden 8192", "parameters"),
        ("--grid lr=1..2", "--trials"),
        ("--grid seed=1", "--seeds"),
        ("--grid x", "KEY=VALUE"),
        ("--grid embedding=3", "belongs to --task"),
        ("--grid decay=0.1,0.2", "only with --schedule step"),
        ("--grid cell=lstm,rnn --grid cell.dt=1,2", "no option 'dt'"),
        ("--grid cell+hidden=lstm+8,gru", "2 parts"),
        ("--grid hidden=8,16 --params 2000", "not both"),
        ("--tune cell.dt=0.1..1", "no option 'dt'"),
        ("--tune dropout=0..1", "--dropout must be"),
        ("--tune sequence=rows,pixels", "Put it in --grid"),
        ("--tune lr=0.1..1 --grid lr=1,2", "twice"),
    ],
)
def test_invalid_sweep_is_rejected_before_any_run(run_cli, data_directory, arguments, cause):
    result = run_cli(
        "sweep", "--data", data_directory / "digits.csv", *arguments.split(), exit_code=2
    )
    assert cause in result.stderr
    assert not os.listdir()


def test_option_is_dropped_from_points_that_it_does_not_affect(run_cli, data_directory):
    arguments = ("--grid", "cell=lstm,lem", "--grid", "cell.dt=0.2,0.7", "--forget-bias", 2)
    groups = run_small_sweep(run_cli, data_directory, "--hidden", 8, *arguments)
    assert {(group["options"]["cell"], group["options"].get("cell.dt")) for group in groups} == {
        ("lstm", None),
        ("lem", 0.2),
        ("lem", 0.7),
    }
    assert len(os.listdir("runs/s")) == 3
    assert Run(Path("runs/s/cell=lstm-seed=0")).read_config().forget_bias == 2


def test_grid_over_datasets_gives_pivot_table_with_equal_parameter_counts(run_cli, data_directory):
    axes = {
        "data": [data_directory / "digits.csv", "adding:6"],
        "sequence": "rows,columns",
        "cell": "lstm,gru",
    }
    seqmnist.sweep(grid=axes, params=2000, layers=1, steps=5, seeds=1, jobs=1, progress=False)
    table = seqmnist.compare(pivot="cell").as_json()["pivot"]
    assert {column["name"]: column["metric"] for column in table["columns"]} == {
        "digits.csv, rows": "accuracy",
        "digits.csv, columns": "accuracy",
        "adding:6": "mse",
    }
    sizes = [result["parameters"] for row in table["rows"] for result in row["results"]]
    assert sizes == pytest.approx([2000] * 6, rel=0.06)


CELL_TEMPLATE = """
from seqmnist.cells import *

class CustomCell(Cell):
    def weights(self, I, H, T):
        return {"kernel": orthogonal(I, H)}

    def step(self, w, x, h):
        return %s(concat(x, h) @ w.kernel)
"""
ALLOCATE_IN_WORKER = """
import multiprocessing
import time

if multiprocessing.current_process().name != "MainProcess":
    time.sleep(1)
    allocation = b"x" * 350_000_000
"""


def test_resumed_sweep_separates_versions_of_an_edited_cell(run_cli, data_directory):
    for activation, seeds in (("tanh", 1), ("sigmoid", 2)):
        write_file("edited.py", CELL_TEMPLATE % activation)
        sys.modules.pop("edited", None)
        (group,) = run_small_sweep(
            run_cli, data_directory, "--cell", "edited:CustomCell", "--hidden", 8, "--seeds", seeds
        )
        assert group["n"] == seeds
    groups = seqmnist.compare().groups
    assert sorted(group["n"] for group in groups) == [1, 2]
    assert len({group["options"]["version"] for group in groups}) == 2


def test_worker_with_large_memory_use_runs_its_next_job(run_cli, data_directory):
    # loky's own pools would restart a worker whose memory grows this much.
    write_file("large.py", CELL_TEMPLATE % "tanh" + ALLOCATE_IN_WORKER)
    (group,) = run_small_sweep(
        run_cli, data_directory, "--cell", "large:CustomCell", "--hidden", 8, "--seeds", 3
    )
    assert group["n"] == 3


def test_script_without_main_guard_sweeps_its_own_cell(data_directory):
    call = f"""
import seqmnist
print("started")
options = dict(data={str(data_directory / "digits.csv")!r}, hidden=8, steps=5, seeds=1, jobs=1)
comparison = seqmnist.sweep(grid={{"cell": ["lstm", CustomCell]}}, **options)
print([group["n"] for group in comparison.groups])
"""
    script = write_file("script.py", CELL_TEMPLATE % "tanh" + call)
    output = subprocess.check_output([sys.executable, script], text=True)
    assert output.splitlines() == ["started", "[1, 1]"]


@pytest.mark.parametrize(
    ("gpu", "options", "workers"),
    [
        (True, {"engine": "keras"}, 1),
        (True, {"engine": "keras", "tune": {"lr": (1e-3, 1e-1)}}, 1),
        (True, {"grid": {"engine": "fused,keras"}}, 1),
        (True, {"engine": "keras", "jobs": 3}, 3),
        (True, {}, 6),  # the default engine is fused, which runs on the CPU
        (False, {"engine": "keras"}, 6),
    ],
)
def test_worker_count_defaults_to_one_on_a_gpu(data_directory, monkeypatch, gpu, options, workers):
    class ExecutorCreated(Exception):
        pass

    def make_executor(worker_count):
        raise ExecutorCreated(worker_count)

    monkeypatch.setattr(runner, "count_usable_cpus", lambda: 6)
    monkeypatch.setattr(runner, "ProcessExecutor", make_executor)
    monkeypatch.setattr("seqmnist.engines.has_gpu", lambda: gpu)
    with pytest.raises(ExecutorCreated, match=f"^{workers}$"):
        seqmnist.sweep(data=data_directory / "digits.csv", hidden=8, seeds=8, **options)


def test_sweep_matches_train_survives_failures_and_skips_finished_runs(
    run_cli, data_directory, get_trained_run
):
    options = format_cli_flags(
        make_task_options("text", data_directory) | {"steps": 20, "optimizer": "sgd", "clip": 0}
    )
    command = ("sweep", *options, "--seeds", 2, "--name", "s", "--jobs", 2, "--json")
    result = run_cli(*command, "--grid", "lr=1e8,0.5", exit_code=1)
    groups = json.loads(result.stdout)["groups"]
    assert [(group["n"], group["failed"]) for group in groups] == [(2, 0), (0, 2)]
    single_run = get_trained_run("text", steps=20, optimizer="sgd", clip=0, lr=0.5, seed=1)
    assert read_weight_bytes("runs/s/lr=0.5-seed=1") == read_weight_bytes(single_run["run"])
    assert "2 runs, 2 already done" in run_cli(*command, "--grid", "lr=0.5").stderr
    assert (
        "other --dense" in run_cli(*command, "--grid", "lr=0.5", "--dense", 3, exit_code=2).stderr
    )


def test_sweep_resumes_after_sigterm_and_worker_crash(run_cli, data_directory, get_trained_run):
    options = make_task_options("lm", data_directory) | {"steps": 600, "name": "s", "jobs": 1}
    arguments = ["sweep", *format_cli_flags(options)]
    process = psutil.Popen([*CLI_COMMAND, *arguments], stderr=subprocess.PIPE, text=True)
    wait_until(Path("runs/s/seed=0/best.safetensors").exists)
    max(process.children(), key=lambda child: child.memory_info().rss).kill()
    wait_until(Path("runs/s/seed=1/best.safetensors").exists)
    process.send_signal(signal.SIGTERM)
    stderr = process.communicate()[1]
    assert process.returncode == 130
    assert "its worker process died" in stderr
    assert "Traceback" not in stderr
    assert json.loads(run_cli(*arguments, "--json").stdout)["groups"][0]["n"] == 3
    assert read_weight_bytes("runs/s/seed=0") == read_weight_bytes(
        get_trained_run("lm", steps=600)["run"]
    )


def test_dask_sweep_matches_local_sweep_despite_worker_crash(data_directory, tmp_path):
    dask = [sys.executable, "-m", "dask"]
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    processes = []

    def start_process(name, *command):
        (tmp_path / name).mkdir()
        env = os.environ | {"TMPDIR": str(tmp_path / name)}
        with (tmp_path / f"{name}.log").open("w") as log:
            processes.append(subprocess.Popen(command, cwd=name, env=env, stdout=log, stderr=log))
        return processes[-1]

    try:
        scheduler_file = tmp_path / "scheduler.json"
        start_process(
            "scheduler",
            *dask,
            "scheduler",
            *local,
            "--port",
            "0",
            "--scheduler-file",
            scheduler_file,
        )
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        address = json.loads(scheduler_file.read_text())["address"]
        workers = [
            start_process(name, *dask, "worker", address, *local, "--nthreads", "1", "--no-nanny")
            for name in "ab"
        ]
        options = make_task_options("lm", data_directory) | {
            "data": shutil.copy(data_directory / "story.txt", tmp_path)
        }
        options |= {"steps": 300, "seeds": 2, "trials": 4, "name": "s"}
        arguments = [*format_cli_flags(options), "--tune", "lr=1e-3..1e-1", "--scheduler", address]
        caller = start_process("caller", *CLI_COMMAND, "sweep", *arguments)
        wait_until(
            lambda: any(Path("a").glob("*/trial/last.safetensors")) or caller.poll() is not None
        )
        workers[0].kill()
        os.remove(options["data"])  # the workers never read it
        assert caller.wait(200) == 0, Path("caller.log").read_text()
    finally:
        for process in processes:
            process.kill()
            process.wait()
    log = Path("caller.log").read_text()
    assert [log.count(f"seed={seed}: validation") for seed in range(2)] == [1, 1]
    options["data"] = data_directory / "story.txt"
    local_sweep = seqmnist.sweep(tune={"lr": (1e-3, 1e-1)}, jobs=1, progress=False, **options)
    (cluster_group,) = seqmnist.compare("caller/runs").groups
    assert list(map(read_weight_bytes, cluster_group["runs"])) == list(
        map(read_weight_bytes, local_sweep.groups[0]["runs"])
    )
