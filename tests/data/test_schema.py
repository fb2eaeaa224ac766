"""Whole-file invariants of schema inference: labels, text columns, time order and sentinels."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

from seqmnist import InputError
from seqmnist.config.presets import collect_settings
from seqmnist.data.preprocessing.vocabulary import encode_labels, make_labels
from seqmnist.data.timeseries import frequency
from seqmnist.training.plan import make_plan
from tests.data.reader_helpers import CASES_DIRECTORY, FakeTrainedModel, write_csv
from tests.helpers import read_records, write_file

TEXTS = [f"sample text number {index}" for index in range(40)]
WAVE = 12 + 6 * np.sin(np.arange(120) / 3.1).round(2)
DATES = pd.date_range("2031-01-01", periods=120)


def make_text_plan(path, **options):
    return make_plan(collect_settings({"task": "text", "data": path, "hidden": 4, **options}))


def read_series(path, **options):
    return read_records("forecast", path, horizon=4, **options)


@pytest.mark.parametrize(
    "classes",
    [["10", "10,000", "500", "1,000"], ["1", "1.000", "1.1", "1.10"], ["0.0", "1.0"], ["01", "1"]],
)
def test_labels_are_kept_as_written(classes):
    labels = classes * (40 // len(classes))
    records = read_records("text", write_csv({"text": TEXTS, "label": labels}))
    assert records.labels == labels
    assert sorted(make_labels(labels, "")) == sorted(classes)


def test_integer_labels_match_their_decimal_spelling():
    assert encode_labels(["1", "0", "1,000"], ["0.0", "1.0"]).tolist()[:2] == [1, 0]
    assert encode_labels(["1,000"], ["0", "1"])[0] not in (0, 1)


def test_format_2_model_reads_decimal_labels_as_integers():
    path = write_csv({"text": TEXTS, "label": ["0.0", "1.0"] * 20})
    model = FakeTrainedModel("text", path)
    roles = dataclasses.replace(model.preprocessor.roles, has_verbatim_labels=False)
    model.preprocessor = dataclasses.replace(model.preprocessor, roles=roles)
    assert model.read_evaluation_data(path).labels == ["0", "1"] * 20


def test_frequent_label_variants_require_an_option():
    path = CASES_DIRECTORY / "case.csv"
    with pytest.raises(InputError, match="could be one class or two. Give --label-variants"):
        make_text_plan(path)
    assert make_text_plan(path, label_variants="keep").preprocessor.labels == ["CO", "Co", "Fe"]
    assert len(make_text_plan(path, label_variants="merge").preprocessor.labels) == 2


@pytest.mark.parametrize("variant", ["Spam", "spam."])
def test_rare_label_variant_is_merged_with_a_warning(variant):
    labels = [variant] + ["ham", "spam", "spam"] * 13
    plan = make_text_plan(write_csv({"text": TEXTS, "label": labels}))
    assert plan.preprocessor.labels == ["ham", "spam"]
    assert f"{variant!r} into 'spam'" in "".join(plan.warnings)


def test_metadata_columns_are_not_joined_to_the_text():
    records = read_records("text", CASES_DIRECTORY / "text_and_location.csv")
    assert records.roles.get_columns("text") == ["text"]
    columns = {"review_title": TEXTS, "review_text": TEXTS, "label": list("ab") * 20}
    records = read_records("text", write_csv(columns | {"user_description": TEXTS}))
    assert records.roles.get_columns("text") == ["review_title", "review_text"]
    with pytest.raises(InputError, match="Give --text-column"):
        read_records("text", write_csv(columns | {"review_outcome": TEXTS}))


@pytest.mark.parametrize(
    ("task", "name", "message"),
    [
        ("text", "seq2seq.tsv", "the targets are sequences"),
        ("frames", "ctc.npz", "targets and frames differ in length"),
    ],
)
def test_sequence_targets_are_rejected(task, name, message):
    with pytest.raises(InputError, match=message):
        read_records(task, CASES_DIRECTORY / name)


def test_target_option_permits_integer_regression_targets():
    records = read_records("frames", CASES_DIRECTORY / "ctc.npz", target="numbers")
    assert len(records.target_names) == 4


@pytest.mark.parametrize("options", [{}, {"id_column": "V1"}, {"rows": "series"}])
def test_forecast_reads_a_series_per_row(options):
    records = read_series(CASES_DIRECTORY / "series_per_row.csv", **options)
    assert records.ids == [f"S{number}" for number in range(1, 41)]
    assert {series.shape for series in records.items} == {(48, 1), (60, 1)}


def test_unnamed_series_in_rows_require_an_option():
    levels = np.random.default_rng(0).uniform(0, 500, (20, 1))
    path = write_csv(levels + WAVE, header=False)
    with pytest.raises(InputError, match="Give --rows series or --rows frames"):
        read_series(path)
    assert len(read_series(path, rows="series")) == 20


def test_occasional_weekend_rows_do_not_extend_the_calendar():
    records = read_series(CASES_DIRECTORY / "two_weekend_sessions.csv")
    assert (records.row_indices[0] >= 0).all()
    assert frequency.get_next_times(records.times[0], 1) == np.datetime64("2031-10-13")


def test_occasional_evening_row_does_not_extend_the_business_day():
    office_hours = pd.date_range("2031-01-06 09:00", periods=160, freq="bh")
    times = office_hours.union([pd.Timestamp("2031-01-08 20:00")])
    records = read_series(write_csv({"time": times, "value": np.sin(np.arange(161))}))
    assert records.times[0].tolist() == times.tolist()


@pytest.mark.parametrize("sentinel", [-200, -999, -999.25, 6999, 9999, 999.9])
def test_sentinel_requires_an_option(sentinel):
    path = write_csv({"date": DATES, "level": np.where(np.arange(120) % 30 == 7, sentinel, WAVE)})
    with pytest.raises(InputError, match=f"line 9: .* has {sentinel} in 4 of.*--na-value"):
        read_series(path)
    with pytest.raises(InputError, match=f"--keep-value={sentinel}"):
        read_series(path, na_value=("-1",))
    assert read_series(path, keep_value=(str(sentinel),)).items[0][7, 0] == np.float32(sentinel)
    assert read_series(path, na_value=(str(sentinel),)).missing_masks[0].sum() == 4


def test_each_of_two_sentinels_is_reported():
    levels = np.select([np.arange(120) % 30 == 7, np.arange(120) % 30 == 9], [-999, -888], WAVE)
    path = write_csv({"date": DATES, "level": levels})
    with pytest.raises(InputError, match="--na-value=-888"):
        read_series(path)
    with pytest.raises(InputError, match="--na-value=-999"):
        read_series(path, na_value=("-888",))


def test_repeated_zero_is_not_a_sentinel():
    path = write_csv({"date": DATES, "sales": np.where(np.arange(120) % 7, 1000 + WAVE, 0)})
    assert read_series(path).items[0].min() == 0


def test_column_of_zeros_and_letters_is_categorical():
    records = read_series(CASES_DIRECTORY / "holiday_zero_or_letter.csv", target_column=("Sales",))
    assert list(map(len, records.items)) == [60] * 3
    assert records.roles.categories == {"Holiday": ["0", "a", "b"]}


@pytest.mark.parametrize(
    "column",
    [
        {"okres": [f"sty{month} z {year}" for year in range(2020, 2030) for month in range(12)]},
        {"date": [f"Week {week}" for week in range(120)]},
        {"annee": np.arange(1900, 2020)},
    ],
)
def test_descending_unparsed_times_are_rejected(column):
    frame = pd.DataFrame(column | {"value": WAVE})
    np.testing.assert_allclose(read_series(write_csv(frame)).items[0][:, 0], WAVE, rtol=1e-6)
    with pytest.raises(InputError, match="--time-column"):
        read_series(write_csv(frame[::-1]))


@pytest.mark.parametrize("unit", ["Y", "Q", "M", "D"])
def test_forecast_times_are_labeled_as_pandas_periods(unit):
    periods = pd.period_range("2001-01-01", periods=121, freq=unit)
    pd.DataFrame({"period": periods[:-1], "value": WAVE}).to_parquet("a.parquet")
    records = read_series("a.parquet")
    next_times = frequency.get_next_times(records.times[0], 1)
    assert frequency.format_times(next_times, records.time_format) == [str(periods[-1])]


def test_na_value_applies_to_new_files():
    path = CASES_DIRECTORY / "sentinel_minus200.csv"
    model = FakeTrainedModel("forecast", path, horizon=4, na_value=("-200",))
    assert model.read_evaluation_data(path).missing_masks[0].sum() == 12


@pytest.mark.parametrize("ids", [["1.1", "1.10"], ["7", "007"], [str(10**18), str(10**18 + 1)]])
def test_sequence_ids_are_compared_as_written(ids):
    columns = {"sequence": np.repeat(ids, 60), "x": WAVE, "label": list("ab") * 60}
    assert read_records("frames", write_csv(columns)).ids == ids


@pytest.mark.parametrize("variant", ["north", "North.", "Ｎorth"])
def test_misspelled_series_id_is_rejected(variant):
    shops = [variant] + ["North"] * 59 + ["South"] * 60
    path = write_csv({"date": np.tile(DATES[:60], 2), "shop": shops, "sales": WAVE})
    with pytest.raises(InputError, match="line 2: .* a misspelling of 'North'"):
        read_series(path)


def test_labels_outside_tables_are_kept_as_written():
    path = write_file("a.ts", "@classLabel true\n@data\n0.5,1.5:1.0\n0.5,2.5:1E+03\n")
    assert read_records("frames", path).labels == ["1.0", "1E+03"]


@pytest.mark.parametrize(
    ("date_format", "unit"), [("%y%m%d", "D"), ("%Y%j", "D"), ("%Y.%m", "MS"), ("%y%m", "MS")]
)
def test_date_packed_into_a_number_requires_its_format(date_format, unit):
    dates = pd.date_range("2031-11-01", periods=120, freq=unit)
    path = write_csv({"date": dates.strftime(date_format), "value": WAVE})
    with pytest.raises(InputError, match="skip numbers .* --date-format"):
        read_series(path)
    assert (read_series(path, date_format=date_format).times[0] == dates).all()


def test_numeric_time_with_an_outage_is_not_a_packed_date():
    times = np.r_[40:100, 201:261]
    assert len(read_series(write_csv({"time": times, "value": WAVE})).items[0]) == 221


@pytest.mark.parametrize("unit", ["BME", "BMS", "BQE", "SMS", "SME"])
def test_business_and_semimonthly_dates_are_extrapolated(unit):
    dates = pd.date_range("2021-01-01", periods=132, freq=unit).to_numpy("datetime64[us]")
    np.testing.assert_array_equal(frequency.get_next_times(dates[:120], 12), dates[120:])


@pytest.mark.parametrize(
    "periods",
    [
        [f"Q{number}" for number in range(1, 5)],
        [f"M{number:02}" for number in range(1, 13)],
        ["Januar", "Februar", "März", "April", "Mai", "Juni", "Juli", "August"]
        + ["September", "Oktober", "November", "Dezember"],
    ],
)
def test_year_and_named_period_make_a_date(periods):
    years = 2001 + np.arange(120) // len(periods)
    frame = pd.DataFrame({"Jahr": years, "Zeitraum": np.resize(periods, 120), "value": WAVE})
    records = read_series(write_csv(frame[::-1]))
    np.testing.assert_allclose(records.items, WAVE[None, :, None], rtol=1e-6)


def test_descending_years_with_unknown_periods_are_rejected():
    columns = {"year": 2060 - np.arange(120) // 2, "half": ["late", "early"] * 60, "value": WAVE}
    with pytest.raises(InputError, match="years, from 2060 down to 2001"):
        read_series(write_csv(columns))


@pytest.mark.parametrize(
    "years", [range(1990, 2020), range(2019, 1989, -1), range(2016, 2020)], ids=str
)
def test_header_of_years_is_not_read_as_a_series(years):
    """A population grows almost evenly, so its row resembles the header."""
    growth = np.arange(len(years)) * 1000
    populations = [50_000 * index + growth + growth**2 // 10**6 for index in range(1, 31)]
    frame = pd.DataFrame(populations, columns=years)
    frame.insert(0, "country", [f"c{index}" for index in range(30)])
    records = read_records("forecast", write_csv(frame), horizon=1, rows="series")
    assert np.array(records.items)[..., 0].tolist() == np.array(populations).tolist()


def test_table_with_a_column_per_month_is_rejected():
    months = pd.date_range("2031-01-01", periods=12, freq="MS").strftime("%b")
    frame = pd.DataFrame(WAVE.reshape(10, 12), columns=months).assign(Year=range(2021, 2031))
    with pytest.raises(InputError, match="time runs along its rows"):
        read_series(write_csv(frame))
