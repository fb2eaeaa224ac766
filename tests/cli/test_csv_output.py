"""CSV output preserves ids and labels, and escapes only formulas."""

import csv

import pytest

import seqmnist
from seqmnist.utils.table_formats import render_csv
from tests.helpers import write_file

PLAIN_TEXTS = [
    *["-", "+", "=", "@", "--", "+/-", "->", "-Xk0q", "-a_B-9x", "-LRB-", "+ve", "@name", "@-@"],
    *["-1", "+1", "-007", "-1.5E-3", "-5%", "-1,000", "-(", "a=b(c)", "- item"],
]
FORMULAS = [
    *["=1+1", "=A1", " =A1", "\t=A1", "=name", '=HYPERLINK("a","b")', "@SUM(A1:A2)", "+NOW()"],
    *["-2+3", "+1-555-0100", "-A1", "+$B$2&C3", "-2+3+program|' argument'!A0", "-x+\nNOW()"],
]


def round_trip(text):
    ((field,),) = csv.reader(render_csv([[text]]).splitlines(keepends=True))
    return field


@pytest.mark.parametrize("text", PLAIN_TEXTS)
def test_plain_text_is_unchanged(text):
    assert round_trip(text) == text


@pytest.mark.parametrize("text", FORMULAS)
def test_formula_is_escaped(text):
    assert round_trip(text) == f"'{text}"


def test_predict_output_preserves_signed_ids_and_labels(run_cli):
    ids = [f"-Xk{index}q" for index in range(30)]
    rows = [f"{row_id},the test {index},{'-+'[index % 2]}" for index, row_id in enumerate(ids)]
    path = write_file("tests.csv", "\n".join(["id,text,label", *rows]))
    seqmnist.train(task="text", data=path, hidden=4, steps=1, threads=1, progress=False)
    run_cli("predict", path, "--output", "predictions.csv")
    with open("predictions.csv", newline="") as file:
        predictions = list(csv.DictReader(file))
    assert [row["Id"] for row in predictions] == ids
    assert {row["Label"] for row in predictions} <= {"-", "+"}
