"""Data whose meaning lies in how its columns and files are named or arranged."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from seqmnist import InputError
from tests.data.reader_helpers import FakeTrainedModel, write_csv
from tests.helpers import load_mnist_test, read_records, write_file

RNG = np.random.default_rng(0)
GREY = RNG.integers(256, size=(9, 12, 12, 1), dtype=np.uint8)
COLOUR = (RNG.integers(200, size=(9, 1, 1, 3)) + RNG.integers(20, size=(9, 8, 8, 3))).astype("u1")
X = RNG.normal(size=96).round(3).astype(np.float32)
MONTHS = pd.date_range("2001-01", periods=96, freq="MS")
DAYS = pd.date_range("2030-11-20", periods=96)
HOURS = pd.date_range("2030-12-30", periods=96, freq="h")


@pytest.mark.parametrize(
    ("images", "name"),
    [
        (GREY, lambda y, x, _: f"{y + 1}x{x + 1}"),
        (GREY, lambda y, x, _: f"pixel_r{y}_c{x}"),
        (GREY, lambda y, x, _: f"x{x}_y{y}"),
        (COLOUR, lambda y, x, c: f"{'rgb'[c]}{8 * y + x}"),
        (COLOUR, lambda y, x, c: f"pixel_{y}_{x}_{['red', 'green', 'blue'][c]}"),
    ],
)
def test_shuffled_pixel_columns_are_sorted(images, name):
    names = [name(*place) for place in np.ndindex(images.shape[1:])]
    table = pd.DataFrame(images.reshape(9, -1), columns=names).assign(label=range(9))
    model = FakeTrainedModel("image", write_csv(table.sample(frac=1, axis=1, random_state=0)))
    np.testing.assert_array_equal(model.records.items, images)
    np.testing.assert_array_equal(model.read_inputs(table[sorted(names)]).items, images)


def test_non_pixel_columns_are_label_or_reported():
    table = (
        pd.DataFrame(GREY.reshape(9, -1)).add_prefix("p").assign(kind=list("abc") * 3, mass=X[:9])
    )
    records = read_records("image", write_csv(table))
    np.testing.assert_array_equal(records.items, GREY)
    assert records.labels == list("abc") * 3 and "column mass" in records.warnings[0]


def test_ts_header_determines_target_type():
    rows = "@data\n" + "".join(f"0.5,1.5:{n % 2}\n" for n in range(6))
    numbers = read_records("frames", write_file("a.ts", "@targetLabel true\n" + rows))
    assert numbers.target_names and np.ravel(numbers.labels).tolist() == [0, 1] * 3
    assert (
        read_records("frames", write_file("a.ts", "@classLabel true\n" + rows)).labels
        == ["0", "1"] * 3
    )


def test_array_target_column_is_selected_by_number():
    np.save("a.npy", X.reshape(48, 2))
    records = read_records("forecast", "a.npy", horizon=2, target_column=("2",))
    np.testing.assert_array_equal(records.items, X.reshape(1, 48, 2))
    assert (records.feature_names, records.target_names) == (("1", "2"), ("2",))


def test_file_with_missing_column_is_named_in_error():
    write_csv({"x": X, "y": X[::-1], "label": "a"}, "d/1.csv")
    write_csv({"x": X, "label": "b"}, "d/2.csv")
    with pytest.raises(InputError, match="2.csv lacks the columns y"):
        read_records("frames", "d")


def test_lexicographically_sorted_step_columns_are_sorted_numerically():
    waves = np.sin(0.3 * np.arange(24) + 6 * RNG.random((30, 1))).round(3)
    table = pd.DataFrame(waves).add_prefix("t").assign(label=["a", "b"] * 15).sort_index(axis=1)
    model = FakeTrainedModel("frames", write_csv(table))
    np.testing.assert_allclose(model.records.items, waves[..., None], atol=1e-6)
    np.testing.assert_array_equal(
        model.read_inputs(write_csv(table, header=False)).items, model.records.items
    )


@pytest.mark.parametrize(
    "x",
    [COLOUR.reshape(9, -1), COLOUR.transpose(0, 3, 1, 2).reshape(9, -1), COLOUR.reshape(9, -1, 3)],
)
def test_flattened_rgb_images_are_read_in_either_channel_layout(x):
    np.savez("a.npz", x=x, y=range(9))
    model = FakeTrainedModel("image", "a.npz")
    np.testing.assert_array_equal(model.records.items, COLOUR)
    np.testing.assert_array_equal(model.read_inputs(x[:1]).items, COLOUR[:1])


@pytest.mark.parametrize(
    "folders", [("", "", ""), ("training/", "testing/", "gold/"), ("", "testing/", "gold/")]
)
def test_gold_file_is_test_split_and_word_list_is_skipped(folders):
    train, test, gold = (f"d/{folder}pku_" for folder in folders)
    for ending, encoding in (("utf8", "utf-8"), ("txt", "gbk")):
        write_file(f"{train}training.{ending}", "我们  学习  数学\n".encode(encoding) * 9)
        write_file(f"{gold}training_words.{ending}", "我们\n学习\n数学\n".encode(encoding))
        write_file(f"{test}test.{ending}", "老师喜欢电影\n".encode(encoding) * 4)
        write_file(f"{gold}test_gold.{ending}", "老师  喜欢  电影\n".encode(encoding) * 4)
    assert read_records("segment", "d", "train").items == [["我们", "学习", "数学"]] * 9
    assert read_records("segment", "d", "test").items == [["老师", "喜欢", "电影"]] * 4


def test_unsegmented_copy_of_gold_file_is_skipped():
    write_file("d/test_input.txt", "老师喜欢电影\n")
    write_file("d/test_answers.txt", "老师 喜欢 电影\n")
    records = read_records("segment", "d", "test")
    assert (records.items, records.warnings) == (
        [["老师", "喜欢", "电影"]],
        ("not read: test_input.txt",),
    )


@pytest.mark.parametrize(
    ("columns", "file"),
    [
        ({"date": MONTHS}, MONTHS.strftime("sales_%Y.csv")),
        ({"date": MONTHS}, MONTHS.strftime("%Y/sales.csv")),
        ({"date": DAYS}, DAYS.strftime("%B.csv")),
        ({"date": DAYS}, ["old.csv"] * 50 + ["new.csv"] * 46),
        ({"year": MONTHS.year, "month": MONTHS.month}, MONTHS.strftime("%Y.csv")),
        ({"month": MONTHS.month}, MONTHS.strftime("%Y.csv")),
        ({"time": HOURS.strftime("%H:%M")}, HOURS.strftime("log-%Y%m%d.csv")),
        ({"made": 1_900_000_000 + 60 * np.arange(96)}, MONTHS.strftime("FY%y.csv")),
        ({}, MONTHS.strftime("%Y.csv")),
    ],
    ids=range(9),
)
def test_per_period_files_are_concatenated_into_one_series(columns, file):
    for name, part in pd.DataFrame({**columns, "x": X}).groupby(np.array(file)):
        write_csv(part, f"d/{name}")
    model = FakeTrainedModel("forecast", "d", horizon=2)
    for records in (
        model.records,
        model.read_inputs("d"),
        model.read_inputs(sorted(Path("d").rglob("*.csv"))),
    ):
        np.testing.assert_array_equal(records.items, X[None, :, None])
        assert records.ids is None and "joined in time, as 1 series" in " ".join(records.warnings)


@pytest.mark.parametrize("file", ["{0:%Y} shop{1}.csv", "shop{1}_{0:%y}.csv", "{0:%Y}.csv"])
def test_per_period_files_are_concatenated_by_series(file):
    table = pd.DataFrame({"date": np.tile(MONTHS[:48], 2), "shop": np.repeat([1, 2], 48), "x": X})
    for name, part in table.groupby(
        np.array(list(map(file.format, table.date, table.shop, strict=False)))
    ):
        write_csv(part.drop(columns="shop") if "shop" in file else part, f"d/{name}")
    np.testing.assert_array_equal(
        read_records("forecast", "d", horizon=2).items, X.reshape(2, 48, 1)
    )


@pytest.mark.parametrize("second", [DAYS[:48], DAYS[:48] + pd.DateOffset(years=1)])
def test_files_of_different_series_are_not_concatenated(second):
    write_csv({"date": DAYS[:48], "x": X[:48]}, "d/north.csv")
    write_csv({"date": second, "x": X[48:]}, "d/south.csv")
    np.testing.assert_array_equal(
        read_records("forecast", "d", horizon=2).items, X.reshape(2, 48, 1)
    )


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize(
    ("times", "parts"),
    [
        (MONTHS, ["%Y", "%m"]),
        (MONTHS, ["%Y", "%b"]),
        (DAYS, ["%d", "%m", "%Y"]),
        (DAYS, ["%Y", "%j"]),
        (HOURS, ["%Y", "%m", "%d", "%H"]),
    ],
    ids=range(5),
)
def test_date_part_columns_are_inferred_from_values(times, parts, header):
    table = pd.DataFrame(
        {f"c{part[1] * 3}{n}": times.strftime(part) for n, part in enumerate(parts)}
    )
    table["x"] = X
    model = FakeTrainedModel("forecast", write_csv(table, sep=";", header=header), horizon=2)
    np.testing.assert_array_equal(model.records.items, X[None, :, None])
    assert (model.records.times[0] == times).all()
    assert (
        model.read_inputs(write_csv(table[:3], sep=";", header=header)).times[0] == times[:3]
    ).all()


def test_files_without_year_column_are_rejected_if_out_of_order():
    paths = [write_csv({"x": X}, f"d/{year}.csv") for year in (2031, 2030)]
    with pytest.raises(InputError, match="give the files in the order of time"):
        FakeTrainedModel("forecast", "d", horizon=2).read_inputs(paths)


def test_year_and_month_columns_are_inferred_for_unsorted_and_multiple_series():
    table = pd.DataFrame({"a": MONTHS.year, "b": MONTHS.month, "x": X})
    melted = write_csv(table.sort_values(["b", "a"]), header=False)
    np.testing.assert_array_equal(
        read_records("forecast", melted, horizon=2).items, X[None, :, None]
    )
    shops = pd.concat([table.assign(shop="A"), table.assign(shop="B")]).sort_values(["a", "b"])
    records = read_records("forecast", write_csv(shops, header=False), horizon=2)
    np.testing.assert_array_equal(records.items, [X[:, None]] * 2)


def test_date_part_columns_are_not_forecast_targets():
    path = write_csv({"date": DAYS, "month": DAYS.month, "weekday": DAYS.day_of_week, "x": X})
    assert read_records("forecast", path, horizon=2).target_names == ("x",)


def test_constant_column_and_sorted_classes_are_not_date_parts():
    path = write_csv({"rpm": 2000, "x": X, "gear": 1 + np.arange(96) // 32})
    assert read_records("frames", path).roles.columns == {
        "rpm": "feature",
        "x": "feature",
        "gear": "label",
    }


@pytest.mark.parametrize("month", ["", "41", "1.5"])
def test_invalid_value_in_unnamed_month_column_reports_line(month):
    lines = [f"{time.year};{time.month};{x}" for time, x in zip(MONTHS, X, strict=True)]
    lines[20] = f"2002;{month};0.5"
    with pytest.raises(InputError, match="line 21: columns 1, 2 make no date"):
        read_records("forecast", write_file("a.csv", "\n".join(lines)), horizon=2)


def test_long_series_peak_memory_is_bounded_by_file_size():
    times = pd.date_range("2031-01-01", periods=60_000, freq="min")
    path = write_csv({"date": times, "x": np.resize(X, len(times)), "y": 0.125})
    read_records(
        "forecast", write_csv({"date": DAYS, "x": X}, "b.csv"), horizon=2
    )  # for its imports
    tracemalloc.start()
    read_records("forecast", path, horizon=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 7 * path.stat().st_size


def test_label_before_pixel_list_is_inferred_without_header():
    digits = load_mnist_test().take(np.arange(30))
    pixels = (" ".join(map(str, image.ravel())) for image in digits.items)
    found = read_records(
        "image",
        write_file("a.csv", "".join(map("{},{}\n".format, digits.labels, pixels, strict=False))),
    )
    assert found.labels == digits.labels
    np.testing.assert_array_equal(found.items, digits.items)
