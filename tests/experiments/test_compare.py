import csv
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from rich.cells import cell_len

import seqmnist
from seqmnist.config import OPTIONS, Config, parse_settings
from seqmnist.errors import InputError
from tests.experiments.fake_runs import (
    HOSTILE_NAME,
    get_groups,
    write_bimodal_groups,
    write_run,
    write_seed_group,
    write_three_groups,
)
from tests.helpers import CLI_COMMAND, write_file

# These cannot change a result, or only through the data, whose fingerprints are compared.
POOLED_OPTIONS = {
    "seed", "threads", "tensorboard", "data", "val_data", "test_data", "encoding", "label_column",
    "text_column", "id_column", "time_column", "group_column", "ignore_column", "feature_column",
    "rows", "decimal", "delimiter", "quote", "date_format", "na_value", "label_variants",
    "keep_value", "test_lengths",
}  # fmt: skip


@pytest.fixture
def three_groups():
    write_three_groups()


def test_seeds_are_grouped_and_ranked_on_validation(run_cli, three_groups):
    groups = get_groups(run_cli)
    assert [(group["options"], group["n"], group["verdict"]) for group in groups] == [
        ({"hidden": [256]}, 3, "best"),
        ({"hidden": [128]}, 3, "undecided"),
        ({"hidden": [64]}, 3, "worse"),
    ]
    assert groups[0]["mean"] == pytest.approx(0.99)
    assert groups[0]["std"] == pytest.approx(0.001)
    assert groups[0]["test_mean"] == pytest.approx(0.9)
    assert "99.00±0.10" in run_cli("compare").stdout
    assert len(get_groups(run_cli, "--each")) == 9


def test_cell_comparison_shows_recorded_state_sizes(run_cli):
    write_run("matrix", 0.9, cell="gla", info={"state_size": 12_288})
    write_run("vector", 0.8, cell="gru", info={"state_size": 128})
    write_run("unrecorded", 0.7, cell="lstm")
    groups = get_groups(run_cli, "--sort-by", "state")
    assert [group["state_size"] for group in groups] == [None, 128, 12_288]
    assert "12,288" in run_cli("compare").stdout


def test_repeated_seed_is_counted_once(run_cli, three_groups):
    shutil.copytree("runs/big0", "runs/copy")
    assert get_groups(run_cli, "runs/big1")[0]["n"] == 3
    assert "a repeat of seed 0" in run_cli("compare").stdout


def test_group_with_failed_seeds_ranks_last(run_cli, three_groups):
    write_run("finished", 0.999, lr=1)
    write_run("diverged", 0.1, info={"status": "failed"}, lr=1, seed=1)
    last_group = get_groups(run_cli)[-1]
    assert last_group["n"] == 1
    assert last_group["failed"] == 1
    assert last_group["verdict"] == "undecided"
    assert "1 failed" in run_cli("compare").stdout


def test_bimodal_groups_are_undecided_and_count_solved_seeds(run_cli):
    write_bimodal_groups()
    groups = get_groups(run_cli)
    assert [group["verdict"] for group in groups] == ["best"] + ["undecided"] * 4
    assert [group["solved"] for group in groups] == [3, 2, 1, 1, 0]
    records = csv.DictReader(run_cli("compare", "--csv").stdout.splitlines())
    assert [record["solved"] for record in records] == ["3", "2", "1", "1", "0"]
    records = csv.DictReader(run_cli("compare", "--csv", "--pivot", "cell").stdout.splitlines())
    assert [record["mnist, rows: solved"] for record in records] == ["2", "1", "1", "3", "0"]


@pytest.mark.parametrize("pivot_flags", [[], ["--pivot", "cell"]])
@pytest.mark.parametrize("format_flags", [[], ["--md"], ["--latex"], ["--html", "page.html"]])
def test_every_table_format_shows_solved_seeds(run_cli, pivot_flags, format_flags):
    write_bimodal_groups()
    output = run_cli("compare", *pivot_flags, *format_flags).stdout
    if "--html" in format_flags:
        output = Path("page.html").read_text("utf-8")
    for expected in ("solved", "3/3", "2/3", "1/3", "0/3"):
        assert expected in output


def test_solved_seeds_are_counted_for_an_error_metric(run_cli):
    for seed, error in enumerate((0.0001, 0.03, 0.06, 0.17)):
        write_run(f"run{seed}", error, metric="custom_error", baseline=0.167, seed=seed)
    assert get_groups(run_cli)[0]["solved"] == 2


def test_two_seeds_are_undecided_with_a_note(run_cli):
    for seed in range(2):
        write_run(f"solved{seed}", 0.99 + seed / 1000, seed=seed)
        write_run(f"untrained{seed}", 0.1 + seed / 1000, seed=seed, lr=1)
    assert [group["verdict"] for group in get_groups(run_cli)] == ["best", "undecided"]
    assert "Use three or more" in run_cli("compare").stdout


@pytest.mark.parametrize("pivot_flags", [[], ["--pivot", "cell"]])
@pytest.mark.parametrize("format_flags", [[], ["--md"], ["--latex"]])
def test_a_best_group_of_one_seed_is_explained_in_every_format(run_cli, pivot_flags, format_flags):
    write_run("lstm", 0.97, cell="lstm")
    write_seed_group("rnn", 0.71, cell="rnn")
    assert "One seed cannot tell" in run_cli("compare", *pivot_flags, *format_flags).stdout


def test_unimodal_groups_have_no_solved_count(run_cli, three_groups):
    write_seed_group("untrained", 0.1, lr=1)
    assert [group["solved"] for group in get_groups(run_cli)] == [None] * 4
    assert "solved" not in run_cli("compare").stdout


def test_different_problems_get_separate_tables(run_cli):
    problems = [
        {},
        {"fingerprint": "b"},
        {"sequence": "pixels"},
        {"sequence": "permuted"},
        {"sequence": "permuted", "permutation": 1},
        {"task": "text"},
        {"task": "lm", "metric": "perplexity"},
    ]
    for index, options in enumerate(problems):
        write_run(f"run{index}", 0.9, **options)
    assert len({group["table"] for group in get_groups(run_cli)}) == 7


def test_lower_perplexity_ranks_first(run_cli):
    write_run("a", 120, task="lm", metric="perplexity")
    write_run("b", 100, task="lm", metric="perplexity", lr=1)
    assert [group["mean"] for group in get_groups(run_cli)] == [100, 120]


def test_single_seeds_are_undecided_and_the_suggested_command_adds_seeds(run_cli, get_trained_run):
    for hidden in (8, 12):
        shutil.copytree(get_trained_run("text", steps=3, hidden=hidden)["run"], f"runs/{hidden}")
    assert [group["verdict"] for group in get_groups(run_cli)] == ["best", "undecided"]
    command = run_cli("compare").stdout.split("To add seeds:\n")[1].splitlines()[0]
    run_cli(*shlex.split(command)[1:])
    assert sorted(group["n"] for group in get_groups(run_cli)) == [1, 5]


def test_killed_and_unreadable_runs_are_listed_within_100_columns(run_cli, three_groups):
    options = {"lr": 1, "dropout": 0.1, "optimizer": "sgd", "batch_size": 7, "dense": 3, "clip": 4}
    write_run("很长的名字" * 6, 0.9, **options)
    write_run("no-process", 0.9, info={"status": "running"}, layers=5)
    write_file("runs/truncated/run.json", "{")
    write_file(write_run("no-fields", 0.9).path / "run.json", '{"format": 1, "status": "done"}')
    write_file(write_run("no-columns", 0.9).path / "metrics.csv", "a,b\n1,2\n")
    output = run_cli("compare").stdout
    assert max(map(cell_len, output.splitlines())) <= 100
    assert "killed" in output
    for name in ("truncated", "no-fields", "no-columns"):
        assert f"{name}: unreadable" in output
    assert "optimizer=sgd" in output
    assert "beta2" not in output


def test_sort_by_orders_groups_by_an_option(run_cli, three_groups):
    groups = get_groups(run_cli, "--sort-by", "hidden")
    assert [group["options"]["hidden"] for group in groups] == [[64], [128], [256]]


def test_where_filters_runs(run_cli, three_groups):
    assert [group["n"] for group in get_groups(run_cli, "--where", "hidden=64")] == [3]
    assert seqmnist.compare("runs", where={"seed": 1}).groups[0]["runs"] == ["runs/big1"]
    assert "Did you mean hidden" in run_cli("compare", "--where", "hiden=1", exit_code=2).stderr
    assert "matches" in run_cli("compare", "--where", "hidden=1", exit_code=2).stderr


def test_run_names_are_escaped_in_every_format(run_cli, monkeypatch):
    write_run(HOSTILE_NAME, 0.9)
    write_run("plain", 0.8, hidden=8)
    monkeypatch.chdir("runs")
    outputs = {
        flag: run_cli("compare", ".", *flag.split()).stdout
        for flag in ("", "--md", "--latex", "--csv")
    }
    assert not any("\x1b" in output for output in outputs.values())
    assert "\x1b" not in str(seqmnist.compare("."))
    assert "[red]" in outputs[""]
    assert r"&lt;img src=x onerror=alert(1)&gt;\|\$x\_\$\[red\]" in outputs["--md"]
    assert r"\$x\_\${[}red{]}\textbackslash{}input\%" in outputs["--latex"]
    assert next(csv.DictReader(outputs["--csv"].splitlines()))["runs"].startswith("'=1+")


def find_settings_pair(option):
    """Return two valid settings that differ only in `option`, and in which it has an effect."""
    values = [*option.value_type.metavar.split("|"), "true", "false", "7", "0.25", "14x56", "gru"]
    prerequisites = [{}, {"sequence": "permuted"}, {"schedule": "step"}, {"per_sequence": True}]
    prerequisites += [{"data": "adding:9"}, {"engine": "torch"}]
    for task in option.tasks or ("image",):
        for prerequisite in prerequisites:
            base = prerequisite | {"task": task}
            for value in values:
                modified = base | {option.name: value}
                try:
                    base_value = Config(**parse_settings(base)).to_settings().get(option.name)
                    modified_value = (
                        Config(**parse_settings(modified)).to_settings().get(option.name)
                    )
                except InputError:
                    continue
                if modified_value not in (None, base_value):
                    return base, modified
    raise AssertionError(f"found no other value for {option.flag}")


@pytest.mark.parametrize("name", sorted(OPTIONS.keys() - {"cell_option"}))
def test_runs_are_pooled_only_if_the_differing_option_cannot_change_results(name):
    base, modified = find_settings_pair(OPTIONS[name])
    write_run("a", 0.9, **base)
    write_run("b", 0.8, **{"seed": 1} | modified)
    groups = seqmnist.compare("runs").groups
    assert [group["n"] for group in groups] == ([2] if name in POOLED_OPTIONS else [1, 1])
    if len({group["table"] for group in groups}) < len(groups):
        assert name in groups[1]["options"]


def test_cell_options_group_and_filter_by_parsed_value(run_cli):
    for name, dt in (("a", 1.0), ("b", 0.1)):
        write_seed_group(name, 0.9 + dt / 100, cell="lem", info={"cell_options": {"dt": dt}})
    write_seed_group("c", 0.5)
    assert [group["options"] for group in get_groups(run_cli)] == [
        {"cell": "lem", "cell.dt": 1.0},
        {"cell": "lem", "cell.dt": 0.1},
        {"cell": "lstm"},
    ]
    filtered_groups = get_groups(run_cli, "--where", "cell.dt=1")
    assert [group["mean"] for group in filtered_groups] == [pytest.approx(0.91)]


def test_train_sizes_share_a_table_if_the_validation_data_is_equal(run_cli):
    for name, size, fingerprint in (("full", 0, "v"), ("subset", 50, "v"), ("other", 60, "w")):
        info = {"fingerprints": {"train": name, "val": fingerprint}}
        write_run(name, 0.9, train_size=size, info=info)
    assert [(group["table"], group["options"]) for group in get_groups(run_cli)] == [
        ("mnist, rows", {"train_size": 0}),
        ("mnist, rows", {"train_size": 50}),
        ("mnist, rows, train_size=60", {}),
    ]


def test_cell_versions_are_not_pooled(run_cli):
    write_run("old", 0.9, cell="my:Cell", info={"cell_digest": "aaaaaaaa"})
    write_run("new", 0.2, cell="my:Cell", seed=1, info={"cell_digest": "bbbbbbbb"})
    options = [group["options"] for group in get_groups(run_cli)]
    assert options == [{"version": "aaaaaa"}, {"version": "bbbbbb"}]
    assert [group["mean"] for group in get_groups(run_cli, "--where", "version=bbbbbb")] == [0.2]


def test_precision_is_shown_only_when_it_differs(run_cli):
    write_seed_group("a", 0.9, info={"precision": "float32"})
    assert "float32" not in run_cli("compare").stdout
    write_seed_group("b", 0.8, info={"precision": "bfloat16"})
    assert [group["options"]["precision"] for group in get_groups(run_cli)] == [
        "float32",
        "bfloat16",
    ]
    assert "bfloat16" in run_cli("compare", "--pivot", "precision").stdout


def test_ranking_uses_the_stored_metric_direction_and_baseline(run_cli):
    write_seed_group("a", 0.2, metric="custom_error", baseline=0.167, lr=1)
    write_seed_group("b", 0.02, metric="custom_error", baseline=0.167, lr=2)
    groups = get_groups(run_cli)
    verdicts = [(group["options"]["lr"], group["verdict"]) for group in groups]
    assert verdicts == [(2, "best"), (1, "worse")]
    assert groups[0]["baseline"] == 0.167
    output = run_cli("compare").stdout
    assert "0.0200±0.0010" in output
    assert "0.1670" in output
    assert "No better than the baseline: lr=1." in output


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_output_in_a_legacy_encoding_has_no_escape_sequences(three_groups, encoding):
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    output = subprocess.check_output([*CLI_COMMAND, "compare"], env=environment)
    assert b"99.00" in output
    assert b"\\" not in output


def test_repr_and_notebook_html_are_truncated():
    for index in range(60):
        write_run(f"r{index}", 0.5 + index / 200, hidden=index + 1)
    comparison = seqmnist.compare("runs")
    assert len(repr(comparison)) < 3000
    assert "r0 " in str(comparison)
    html = comparison._repr_html_()
    assert html.count("<tr>") < 20
    assert "r59" in html
    assert "<img" in html
    assert len(html) < 40_000
