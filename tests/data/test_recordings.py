"""Roles, time order and targets in tables of numbers."""

import numpy as np
import pandas as pd
import pytest

from seqmnist import InputError
from seqmnist.config import Config
from seqmnist.data.datasets.sequence_dataset import FrameReader
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.summary import describe_roles
from tests.data.reader_helpers import FakeTrainedModel, write_csv
from tests.helpers import read_records, write_file

N = 120
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, N)).round(3).astype(np.float32)
LABELS = np.repeat(RNG.choice(["sit", "run", "hop"], N // 10), 10)
CODES = np.repeat(RNG.integers(3, size=N // 10), 10)
DAYS = pd.date_range("2031-01-01", periods=N)
HOURS = pd.date_range("2031-01-30", periods=N, freq="h")
MONTHS = pd.date_range("2031-01-01", periods=N, freq="MS")
WAVES = np.sin(np.arange(40) * RNG.choice([0.3, 0.6], (60, 1)) + RNG.random((60, 1))).round(3)
CLASSES = RNG.integers(2, size=60)

CLOCKS = {
    "ISO": {"when": DAYS},
    "month first": {"when": DAYS.strftime("%m/%d/%Y")},
    "day first": {"when": DAYS.strftime("%d/%m/%Y")},
    "short year": {"when": DAYS.strftime("%d.%m.%y")},
    "month's name": {"when": DAYS.strftime("%b %d, %Y")},
    "eight digits": {"when": DAYS.strftime("%Y%m%d")},
    "AM and PM": {"when": HOURS.strftime("%m/%d/%y %I:%M %p")},
    "summer time": {"when": DAYS.tz_localize("Europe/Paris")},
    "date and time": {"a": HOURS.strftime("%d/%m/%Y"), "b": HOURS.strftime("%H.%M.%S")},
    "calendar": {"year": HOURS.year, "month": HOURS.month, "day": HOURS.day, "hour": HOURS.hour},
    "date and hour": {"day": HOURS.strftime("%d/%m/%Y"), "hr": HOURS.hour + 1},
    "short names": {"YEAR": DAYS.year, "MO": DAYS.month, "DY": DAYS.day},
    "year and month's name": {"Year": MONTHS.year, "Month": MONTHS.strftime("%B")},
    "year and quarter": {"year": 2000 + np.arange(N) // 4, "quarter": 1 + np.arange(N) % 4},
    "year and week": {"year": 2030 + np.arange(N) // 52, "week": 1 + np.arange(N) % 52},
    "six digits": {"when": MONTHS.strftime("%Y%m")},
    "M for month": {"when": MONTHS.strftime("%YM%m")},
    "quarter first": {"when": [f"Q{n % 4 + 1} {2000 + n // 4}" for n in range(N)]},
    "week": {"when": pd.date_range("2031-01-06", periods=N, freq="7D").strftime("%G-W%V")},
    "zone's name": {"when": HOURS.strftime("%Y-%m-%d %H:%M:%S CET")},
    "C's ctime": {"when": HOURS.strftime("%a %b %d %H:%M:%S %Y")},
    "colon before milliseconds": {"when": HOURS.strftime("%d.%m.%Y %H:%M:%S:125")},
    "duration": {"when": HOURS - HOURS[0]},
    "seconds since 1970": {"made": 1_900_000_000 + 60 * np.arange(N)},
    "named with a unit": {"Time [ms]": 20 * np.arange(N)},
}


@pytest.mark.parametrize("form", CLOCKS)
def test_rows_are_sorted_by_time_and_time_column_is_not_feature(form):
    table = pd.DataFrame({**CLOCKS[form], "x": X, "label": LABELS})
    records = read_records("frames", write_csv(table[::-1]))
    np.testing.assert_array_equal(records.items, X[None, :, None])
    assert records.labels == [LABELS.tolist()] and records.roles.get_columns("time") == list(
        CLOCKS[form]
    )
    assert records.row_indices[0].tolist() == list(range(N))[::-1]


@pytest.mark.parametrize(
    "clock", [np.arange(N) * 0.02, np.cumsum(RNG.integers(1, 90, N)), np.arange(N) + 500]
)
def test_increasing_column_is_feature_only_if_requested(clock):
    path = write_csv({"x": X, "zeit": clock, "y": Y, "kind": CODES})
    assert read_records("frames", path).feature_names == ("x", "y")
    assert read_records("frames", path, feature_column=("zeit",)).feature_names == (
        "x",
        "zeit",
        "y",
    )


def test_ambiguous_day_month_order_is_rejected():
    path = write_csv({"date": ["01/02/2031", "02/01/2031"], "x": X[:2], "label": ["a", "b"]})
    with pytest.raises(InputError, match="day first or the month"):
        read_records("frames", path)


def test_midnight_rollover_does_not_split_recording():
    clock = pd.date_range("2031-01-01 23:00", periods=N, freq="min").strftime("%H:%M")
    np.testing.assert_array_equal(
        read_records("frames", write_csv({"at": clock, "x": X, "label": LABELS})).items,
        X[None, :, None],
    )


def test_time_column_reset_starts_new_recording():
    records = read_records(
        "frames", write_csv({"time": np.tile(np.arange(30) / 10, 4), "x": X, "label": LABELS})
    )
    np.testing.assert_array_equal(records.items, X.reshape(4, 30, 1))


def test_interleaved_recordings_are_separated():
    table = {"date": np.repeat(DAYS[:40], 3), "pump": list("abc") * 40, "x": X, "label": CODES}
    records = read_records("frames", write_csv(table))
    assert records.ids == ["a", "b", "c"]
    np.testing.assert_array_equal(records.items, X.reshape(40, 3).T[..., None])


def test_column_constant_per_recording_is_group_or_unused():
    people, mass = np.repeat([7, 3, 9, 4], 30), np.repeat([70.5, 60.2, 55.1, 80], 30)
    table = {"trial": np.arange(N) // 10, "vp": people, "mass": mass, "x": X, "label": LABELS}
    records = read_records("frames", write_csv(table))
    assert records.groups == list(map(str, people[::10]))
    assert describe_roles(records) == (
        "label: label; sequence id: trial; group: vp; features: x; unused: mass"
    )


@pytest.mark.parametrize("marks", [{"trial": np.arange(N) // 10 % 3}, {"time": np.arange(N) % 10}])
def test_subject_column_is_inferred_from_trial_or_time_resets(marks):
    people = np.repeat([7, 3, 9, 4], 30)
    records = read_records(
        "frames", write_csv({**marks, "x": X, "vp": people, "label": LABELS}), per_sequence=True
    )
    np.testing.assert_array_equal(records.items, X.reshape(12, 10, 1))
    assert records.groups == list(map(str, people[::10]))


def test_measurement_with_id_like_name_is_feature():
    table = {
        "run": CLASSES,
        "person": RNG.integers(4, size=60),
        "activity": X[:60],
        "label": LABELS[:60],
    }
    assert read_records("frames", write_csv(table)).feature_names == ("run", "person", "activity")


def test_numeric_copy_of_label_is_not_feature():
    table = {"x": X, "code": pd.factorize(LABELS)[0], "label": LABELS}
    assert read_records("frames", write_csv(table)).feature_names == ("x",)


def test_categorical_codes_are_stable_across_files():
    model = FakeTrainedModel(
        "frames", write_csv({"wind": ["N", "S", "e"] * 40, "x": X, "label": CODES})
    )
    assert model.records.roles.categories == {"wind": ["e", "n", "s"]}
    records = model.read_inputs(pd.DataFrame({"X": [0.5] * 4, "Wind": ["s", "", "W", "E"]}))
    assert records.items[0].tolist() == [[2, 0.5], [2, 0.5], [-1, 0.5], [0, 0.5]]
    assert any("new to the model: w" in note for note in records.warnings)


def test_missing_value_is_not_filled_from_future_or_other_recording():
    path = write_file("a.csv", "sequence,x,label\n1,?,a\n1,2.5,b\n1,NA,a\n2,,b\n2,4.5,a\n")
    first, second = read_records("frames", path).items
    np.testing.assert_array_equal(np.r_[first, second][:, 0], [np.nan, 2.5, 2.5, np.nan, 4.5])


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,250.5", "950"], [1250.5, 950]),
        (["1.250,5", "1.250"], [1250.5, 1250]),
        (["1,250", "0,5"], [1.25, 0.5]),
        (["1.250", "950"], [1250, 950]),
        (["1.250", "0.5"], [1.25, 0.5]),
        (["1 250,5", "−3"], [1250.5, -3]),
        (["$1,250,000", "(12.5)"], [1_250_000, -12.5]),
        (["12.5%", "１２"], [12.5, 12]),
    ],
)
def test_formatted_numbers_are_parsed(cells, values):
    path = write_csv({"x": cells, "label": ["a", "b"]}, sep=";")
    assert read_records("frames", path).items[0][:, 0].tolist() == values


def test_ambiguous_decimal_mark_requires_option_once():
    path = write_csv({"x": ["1,250", "2,125"], "label": ["a", "b"]})
    with pytest.raises(InputError, match="line 2: '1,250' in column x could be 1250 or 1.25"):
        read_records("frames", path)
    model = FakeTrainedModel("frames", path, decimal="comma")
    assert model.read_inputs(path).items[0][:, 0].tolist() == [1.25, 2.125]


CLEAN = pd.DataFrame({"date": DAYS.astype(str), "x": X, "y": Y, "label": LABELS})
HEAD, BODY = CLEAN.to_csv(index=False).split("\n", 1)
FORMS = {
    "a.csv": lambda p: write_file(p, f"Logger,7\nRate,50 Hz\n\n{HEAD}\n{BODY}"),
    "b.csv": lambda p: write_file(p, f"{HEAD}\n,m/s,kg,\n{BODY}Total,1,2,\n"),
    "c.csv": lambda p: write_file(p, f",speed,,\n{HEAD}\n{BODY}\nSource: our own logger\n"),
    "d.txt": lambda p: CLEAN.to_csv(p, sep=" ", index_label=False),
    "e.csv": lambda p: CLEAN.sample(frac=1, random_state=0).to_csv(p, sep=";", decimal=","),
    "f.xlsx": lambda p: CLEAN.assign(date=DAYS).to_excel(p, startrow=2, startcol=1),
    "g.parquet": lambda p: CLEAN.assign(date=DAYS).set_index("date").to_parquet(p),
    "h.json": lambda p: CLEAN.to_json(p, orient="records", indent=1),
    "i.json": lambda p: CLEAN.to_json(p),
    "j.jsonl.gz": lambda p: CLEAN.to_json(p, orient="records", lines=True),
}


@pytest.mark.parametrize("name", FORMS)
def test_table_format_variants_yield_identical_recording(name):
    FORMS[name](name)
    records = read_records("frames", name)
    np.testing.assert_allclose(records.items, [np.c_[X, Y]], atol=1e-6)
    assert records.labels == [LABELS.tolist()]


def test_workbook_sheet_names_are_reported():
    with pd.ExcelWriter("a.xlsx") as book:
        pd.DataFrame({"About": ["Our walks"]}).to_excel(book, sheet_name="Notes")
        CLEAN.to_excel(book, sheet_name="Walks")
    assert "sheet Walks was read, and not Notes" in read_records("frames", "a.xlsx").warnings
    with pd.ExcelWriter("a.xlsx") as book:
        CLEAN.to_excel(book, sheet_name="May")
        CLEAN.to_excel(book, sheet_name="June")
    with pytest.raises(InputError, match="sheet May or June"):
        read_records("frames", "a.xlsx")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"x": X, "proband": np.arange(N) // 30, "y": Y, "label": LABELS}, "--group-column"),
        ({"wind": ["N", "S"] * 60, "x": X, "y": Y, "busy": CODES}, "wind or busy"),
        ({"n": np.arange(N) % 30, "x": X, "label": LABELS}, "restarts.*--time-column"),
        ({"time": np.abs(X), "y": Y, "label": LABELS}, "not monotonic.*--feature-column"),
        ({"x": [f"{x} kg" for x in X], "y": Y, "label": LABELS}, "line 2: column x holds"),
        ({"x": X, "target": RNG.integers(20, 70, N)}, "--target classes or --target numbers"),
    ],
    ids=range(6),
)
def test_ambiguous_schema_raises_input_error(table, message):
    with pytest.raises(InputError, match=message):
        read_records("frames", write_csv(table))


@pytest.mark.parametrize(
    ("target", "options", "numbers"),
    [
        (Y, {}, True),
        (CODES, {}, False),
        (CODES * 1.0, {}, False),
        (CODES, {"target": "numbers"}, True),
        (CODES, {"target_column": ("target",)}, True),
        (CODES / 2, {"target": "classes"}, False),
        (RNG.integers(10**6, size=N), {}, True),
    ],
    ids=range(7),
)
def test_target_is_regression_only_if_unambiguous_or_requested(target, options, numbers):
    records = read_records("frames", write_csv({"x": X, "target": target}), **options)
    assert records.target_names == (("target",) if numbers else ())
    np.testing.assert_allclose(np.array(records.labels[0], float).ravel(), target)


SERIES = {
    "label last": (pd.DataFrame(WAVES).assign(y=CLASSES * 1.0), False),
    "label first": (pd.DataFrame(np.c_[CLASSES, WAVES]), False),
    "named": (pd.DataFrame(WAVES).add_prefix("X").assign(y=CLASSES), True),
    "ids": (pd.DataFrame(WAVES).assign(label=CLASSES).reset_index(names="id"), True),
}


@pytest.mark.parametrize("form", SERIES)
def test_series_per_row_layout_is_inferred_from_values(form):
    table, header = SERIES[form]
    model = FakeTrainedModel("frames", write_csv(table, header=header))
    np.testing.assert_allclose(model.records.items, WAVES[..., None], rtol=1e-6)
    assert list(map(float, model.records.labels)) == list(CLASSES)
    assert model.records.per_sequence
    unlabelled = model.read_inputs(write_csv(WAVES, "b.csv", header=False))
    np.testing.assert_array_equal(unlabelled.items, model.records.items)


def test_ambiguous_row_layout_requires_option():
    path = write_csv(pd.DataFrame(RNG.normal(size=(60, 12))).assign(y=CLASSES), header=False)
    with pytest.raises(InputError, match="--rows series or --rows frames"):
        read_records("frames", path)
    assert np.shape(read_records("frames", path, rows="series").items) == (60, 12, 1)
    assert np.shape(read_records("frames", path, rows="frames").items) == (1, 60, 12)


def test_recordings_are_read_from_class_directories():
    for n in range(6):
        write_csv({"t": range(20), "x": X[20 * n : 20 * n + 20]}, f"d/{'ab'[n // 3]}/{n}.csv")
    model = FakeTrainedModel("frames", "d")
    assert model.records.labels == model.read_evaluation_data("d").labels == list("aaabbb")
    np.testing.assert_array_equal(model.records.items, X.reshape(6, 20, 1))


def test_model_columns_are_matched_by_name_or_reported_missing():
    model = FakeTrainedModel("frames", write_csv(CLEAN))
    records = model.read_inputs(pd.DataFrame({"y": Y, "spare": 1.5, "x": X}))
    np.testing.assert_array_equal(records.items, [np.c_[X, Y]])
    assert "spare" in records.warnings[0]
    with pytest.raises(InputError, match="lacks the feature columns y"):
        model.read_inputs(pd.DataFrame({"x": X, "z": Y}))
    with pytest.raises(InputError, match="--id-column walk is not among"):
        model.read_inputs(CLEAN, id_column="walk")


@pytest.mark.parametrize("kept", [["sequence", "x", "y"], ["x", "y", "label"], ["x", "y"]])
def test_headerless_input_columns_are_inferred_from_values(kept):
    table = pd.DataFrame({"sequence": 7, "x": X, "y": Y, "label": CODES})
    records = FakeTrainedModel("frames", write_csv(table)).read_inputs(
        write_csv(table[kept], header=False)
    )
    np.testing.assert_array_equal(records.items, [np.c_[X, Y]])


def test_model_without_stored_roles_keeps_its_features():
    table = {"No": range(N), "subject": np.arange(N) // 60, "x": X, "label": LABELS}
    old = Preprocessor([], 0, feature_count=3, feature_names=["No", "subject", "x"])
    records = FrameReader(Config(task="frames"), old).open(str(write_csv(table)))["all"]()
    np.testing.assert_allclose(records.items, [pd.DataFrame(table).iloc[:, :3]], rtol=1e-6)


@pytest.mark.parametrize(
    ("table", "features"),
    [
        ({"id": np.arange(N) // 30, "t": np.arange(N) % 30, "x": X, "label": LABELS}, ["t", "x"]),
        ({"row": range(N), "id": np.arange(N) // 30, "x": X, "y": Y, "class": CODES}, ["x", "y"]),
    ],
)
def test_model_without_stored_roles_reads_headerless_features(table, features):
    old = FrameReader(Config(task="frames"), Preprocessor([], 0, feature_count=2))
    records = old.read_inputs([write_csv(table, header=False)])
    np.testing.assert_allclose(np.concatenate(records.items), pd.DataFrame(table)[features])


@pytest.mark.parametrize(
    "given", [np.c_[X, Y], np.c_[X, Y].tolist(), [np.c_[X, Y]], np.c_[X, Y][None]]
)
def test_single_frame_array_is_one_sequence(given):
    np.testing.assert_array_equal(
        FakeTrainedModel("frames", write_csv(CLEAN)).read_inputs(given).items, [np.c_[X, Y]]
    )


def test_forecast_series_keep_ids_and_dates():
    stores, items = np.repeat([1, 2], 60), np.tile(np.repeat([1, 2, 3], 20), 2)
    table = {
        "day": np.tile(DAYS[:20].strftime("%d.%m.%Y"), 6),
        "shop": stores,
        "good": items,
        "sold": X,
    }
    records = read_records("forecast", write_csv(table))
    assert records.ids == ["1 1", "1 2", "1 3", "2 1", "2 2", "2 3"] and records.target_names == (
        "sold",
    )
    assert records.time_format == "%d.%m.%Y" and (records.times[5] == DAYS[:20]).all()
    np.testing.assert_array_equal(records.items, X.reshape(6, 20, 1))
    with pytest.raises(InputError, match="its time is a duplicate.*--id-column"):
        read_records("forecast", write_csv(table), ignore_column=("shop", "good"))


def test_increasing_series_is_not_time_column():
    records = read_records(
        "forecast", write_csv({"Year": range(1900, 2020), "people": range(5, 605, 5)})
    )
    assert records.roles.columns == {"Year": "time", "people": "target"}


@pytest.mark.parametrize(
    ("task", "source", "split", "shape"),
    [
        ("frames", "wisdm", "all", (8, 14_400, 3)),
        ("frames", "ucr/GunPoint-rows", "test", (150, 150, 1)),
        ("frames", "ucr/BasicMotions", "train", (40, 100, 6)),
        ("forecast", "forecast/airline-passengers.csv", "all", (1, 144, 1)),
        ("forecast", "forecast/pollution.csv", "all", (1, 43_824, 8)),
    ],
)
def test_public_series_are_read_with_default_options(corpora_directory, task, source, split, shape):
    assert np.shape(read_records(task, corpora_directory / "series" / source, split).items) == shape
