"""Parsing files into tables, with an inferred, given or stored `TableSpec`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from seqmnist import InputError
from seqmnist.config import Config
from seqmnist.data.formats.file_io import read_text
from seqmnist.data.formats.table_formats import read_number_table
from seqmnist.data.formats.table_spec import DATETIME, NUMBER, STRING, TableSpec
from tests.data.reader_helpers import CASES_DIRECTORY
from tests.helpers import read_records, write_file


def read_table(content, **options):
    spec = TableSpec.from_config(Config(task="forecast", **options))
    return read_number_table(write_file("a.csv", content), spec, ("label",))


def parse_times(table):
    return table.parse_datetimes(table.get_column(0), "", exact=True)[0]


@pytest.mark.parametrize(
    ("name", "text_count"),
    [("semicolons_in_every_text.csv", 30), ("single_quoted.csv", 40), ("nested_classes", 12)],
)
def test_text_case_has_two_classes(name, text_count):
    records = read_records("text", CASES_DIRECTORY / name)
    assert len(records) == text_count
    assert len(set(records.labels)) == 2


def test_devel_file_is_validation_split():
    source = CASES_DIRECTORY / "devel_split"
    counts = [len(read_records("tag", source, split)) for split in ("train", "val", "test")]
    assert counts == [20, 6, 6]


def test_workbook_with_csv_suffix_is_named_in_error():
    with pytest.raises(InputError, match="not text but a workbook"):
        read_records("forecast", CASES_DIRECTORY / "workbook_named.csv", horizon=4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("station_hour_stamp.txt", pd.date_range("2031-01-01", periods=200, freq="h")),
        ("french_months_newest_first.csv", pd.date_range(end="2026-12", periods=72, freq="MS")),
    ],
)
def test_time_column_is_parsed_and_sorted(name, expected):
    records = read_records("forecast", CASES_DIRECTORY / name, horizon=4)
    np.testing.assert_array_equal(records.times[0], expected)


def test_magnitude_suffix_scales_number():
    records = read_records("forecast", CASES_DIRECTORY / "volume_k_m.csv", horizon=4)
    volumes = records.items[0][:, records.feature_names.index("Vol.")]
    assert len(volumes) == 90
    assert volumes[-2:].tolist() == [561_820, 2_210_000]


def test_ambiguous_delimiter_requires_option():
    content = "label,b;c\n" + "d,e;f\n" * 3
    with pytest.raises(InputError, match="Give --delimiter"):
        read_table(content)
    assert read_table(content, delimiter=",").header == ["label", "b;c"]


def test_quote_option_disables_quoting():
    content = 'label,x\n"a" b,1\nc,2\n'
    with pytest.raises(InputError, match="line 2: a quote is not closed.*--quote"):
        read_table(content)
    assert list(read_table(content, quote="none").get_column(0)) == ['"a" b', "c"]


def test_date_format_option_resolves_day_and_month():
    content = "date,x\n01/02/2031,1\n03/04/2031,2\n"
    with pytest.raises(InputError, match="Give --date-format"):
        parse_times(read_table(content))
    times = parse_times(read_table(content, date_format="%d/%m/%Y"))
    np.testing.assert_array_equal(times, pd.to_datetime(["2031-02-01", "2031-04-03"]))
    with pytest.raises(InputError, match="line 2: .* does not match --date-format"):
        parse_times(read_table(content, date_format="%Y-%m-%d"))


def test_na_value_matches_text_and_equal_numbers():
    table = read_table("x\n1.5\n-200.0\noff\n2.5\n3.5\n", na_value=("-200", "off"))
    values = table.parse_numbers([0], allow_missing=True)[:, 0]
    np.testing.assert_array_equal(values, [1.5, np.nan, np.nan, 2.5, 3.5])


def test_stored_spec_replaces_inference():
    table = read_table("Report\n\ndate;x;kind\n01/02/2031;1,5;a\n13/02/2031;2,5;b\n")
    assert table.column_types == (DATETIME, NUMBER, STRING)
    table.parse_numbers([1])
    parse_times(table)
    spec = TableSpec.from_json(json.loads(json.dumps(table.spec.to_json())))
    assert spec == table.spec
    ambiguous = "Report\n1;2;3\n01/02/2031;1,500;a\n03/04/2031;2,500;b\n"
    table = read_number_table(write_file("b.csv", ambiguous), spec, ())
    assert table.parse_numbers([1])[:, 0].tolist() == [1.5, 2.5]
    assert parse_times(table)[0] == np.datetime64("2031-02-01")


def test_pandas_extension_columns_keep_their_values():
    frame = pd.DataFrame({"month": pd.period_range("2025-01", periods=2, freq="M"), "x": [1, 7]})
    frame.to_parquet("a.parquet")
    assert read_number_table(Path("a.parquet"), TableSpec(), ()).get_row(0) == ["2025-01", "1"]
    frame = frame.assign(bin=pd.cut(frame.x, [0, 5, 9]), sparse=pd.arrays.SparseArray([0.0, 0.5]))
    table = read_number_table(frame, TableSpec(), ())
    assert table.get_row(1) == ["2025-02", "7", "(5, 9]", "0.5"]
    assert table.data.column(1).type == "int64"


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1250", "Příliš žluťoučký kůň úpěl ďábelské ódy a film byl opravdu skvělý"),
        ("iso8859-2", "Ten film był naprawdę świetny, aktorzy są wspaniali i gorąco go polecam"),
        ("cp1253", "Η ταινία ήταν πολύ καλή και οι ηθοποιοί εξαιρετικοί"),
        ("cp1254", "Bu film gerçekten çok güzeldi, oyuncuların başarısı değerliydi"),
        ("cp1256", "كان الفيلم رائعا جدا والممثلون ممتازون"),
        ("koi8-r", "Этот фильм был очень хорошим, актеры играли прекрасно"),
        ("euc-jp", "この映画はとても面白かったです。俳優も素晴らしい"),
    ],
    ids=lambda value: value if value.isascii() else "",
)
def test_legacy_encoding_is_detected(encoding, line):
    path = write_file("a.txt", f"{line}\n".encode(encoding) * 10)
    assert read_text(path, TableSpec()).lines[0] == line


@pytest.mark.parametrize("field", ["£1250.00", '"£1,250.00"'])
def test_pound_sign_in_windows_1252_table_is_read(field):
    table = read_table(("date,price\n" + f"2031-01-01,{field}\n" * 60).encode("cp1252"))
    assert table.parse_numbers([1]).tolist() == [[1250]] * 60
