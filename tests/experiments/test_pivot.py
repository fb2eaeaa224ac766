import csv
import json
from pathlib import Path

import pytest
from rich.cells import cell_len

from tests.experiments.fake_runs import write_cell_comparison, write_seed_group


@pytest.fixture
def render_pivot(run_cli):
    write_cell_comparison()
    return lambda *arguments: run_cli("compare", "--pivot", "cell", *arguments).stdout


def test_columns_are_ranked_independently_on_validation(render_pivot):
    pivot = json.loads(render_pivot("--json"))["pivot"]
    assert [column["name"] for column in pivot["columns"]] == ["adding:50", "mnist, rows"]
    verdicts = {
        row["value"]: [result["verdict"] if result else None for result in row["results"]]
        for row in pivot["rows"]
    }
    assert verdicts == {
        "gru": ["best", "undecided"],
        "lstm": ["worse", "best"],
        "rnn": ["worse", None],
    }
    gru_result = pivot["rows"][0]["results"][1]
    assert gru_result["settings_tried"] == 2
    assert gru_result["test_mean"] == pytest.approx(0.98)  # the other setting scores 0.999


@pytest.mark.parametrize(
    ("flags", "best", "undecided", "worse"),
    [
        ([], "99.00±0.10 *", "98.95±0.10 ~", "20.00±0.10   "),
        (["--md"], "**99.00 ± 0.10**", " *98.95 ± 0.10* ", "| 20.00 ± 0.10 |"),
        (["--latex"], r"\textbf{99.00 $\pm$ 0.10}", r"\underline{98.95 ", "& 20.00 $"),
        (["--html", "a.html"], "<b>99.00 ± 0.10</b>", "<u>98.95 ± 0.10</u>", '">20.00 ±'),
    ],
)
def test_every_format_shows_verdicts_costs_and_notes(render_pivot, flags, best, undecided, worse):
    output = render_pivot(*flags)
    if "--html" in flags:
        output = Path("a.html").read_text("utf-8")
    notes = ("best on validation of 2 settings", "rnn on adding:50: no better than the baseline")
    for expected in (best, undecided, worse, "819,722 / 12.0s", "1000", *notes):
        assert expected in output


def test_csv_has_a_row_per_option_value(render_pivot):
    rows = list(csv.DictReader(render_pivot("--csv").splitlines()))
    assert [(row["cell"], row["mnist, rows: verdict"]) for row in rows] == [
        ("gru", "undecided"),
        ("lstm", "best"),
        ("rnn", ""),
    ]
    assert float(rows[0]["adding:50: mean"]) == pytest.approx(0.004)


def test_non_default_boolean_cell_option_gets_its_own_row(run_cli):
    write_seed_group("plain", 0.5, cell="deltanet")
    write_seed_group("heads", 0.6, cell="deltanet", cell_option=["heads=2"])
    write_seed_group("negative", 0.99, cell="deltanet", cell_option=["negative_eigenvalues=true"])
    rows = json.loads(run_cli("compare", "--pivot", "cell", "--json").stdout)["pivot"]["rows"]
    means = {row["value"]: row["results"][0]["mean"] for row in rows}
    assert means == pytest.approx({"deltanet": 0.6, "deltanet negative_eigenvalues=true": 0.99})


def test_row_with_a_different_precision_gets_one_note(run_cli):
    for fingerprint in ("a", "b"):
        for cell, precision in (("lstm", "bfloat16"), ("gru", "bfloat16"), ("rnn", "float32")):
            info = {"precision": precision}
            write_seed_group(cell + fingerprint, 0.9, cell=cell, fingerprint=fingerprint, info=info)
    output = run_cli("compare", "--pivot", "cell").stdout
    assert output.count("float32") == 1
    assert "rnn: trained in float32, not bfloat16." in output


def test_only_the_cell_column_precedes_results_when_many_options_differ(run_cli):
    write_seed_group("a", 0.9)
    write_seed_group("b", 0.8, cell="gru")
    write_seed_group("c", 0.7, cell="rnn", lr=1, clip=2, layers=3, dense=4, batch_size=5)
    assert "| cell | parameters | n | val |" in run_cli("compare", "--md").stdout


def test_many_columns_are_paginated_to_the_terminal_width(render_pivot):
    for index in range(8):
        write_seed_group(f"more{index}-", 0.9, data=f"corpus-{index}.csv", fingerprint=str(index))
    output = render_pivot()
    assert max(map(cell_len, output.splitlines())) <= 100
    for index in range(8):
        assert f"corpus-{index}.csv" in output
