"""Files that are laid out as published ones are, each with its right reading."""

import numpy as np
import pytest

from seqmnist import InputError
from seqmnist.config.presets import collect_settings
from seqmnist.training.plan import make_plan
from tests.data.reader_helpers import CASES_DIRECTORY, FakeTrainedModel
from tests.helpers import read_records, write_file


def lines_of(name):
    return (CASES_DIRECTORY / name).read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize(
    ("task", "name", "encoding", "part"),
    [
        ("text", "text_cp1252_apostrophe.csv", "cp1252", "don’t"),
        ("text", "latin1.tsv", "cp1252", "crème"),
        ("segment", "big5.txt", "big5hkscs", "老師"),
    ],
)
def test_non_utf8_text_is_decoded_and_encoding_is_reported(task, name, encoding, part):
    records = read_records(task, CASES_DIRECTORY / name)
    assert part in records.items[0]
    assert records.text_encoding == encoding and encoding in records.warnings[0]


def test_encoding_option_overrides_detection():
    assert (
        "crиme" in read_records("text", CASES_DIRECTORY / "latin1.tsv", encoding="cp1251").items[0]
    )
    with pytest.raises(InputError, match="--encoding runes is not known"):
        read_records("text", CASES_DIRECTORY / "latin1.tsv", encoding="runes")


@pytest.mark.parametrize(
    ("task", "name", "message"),
    [
        ("text", "text_utf8_one_cp1252_line.csv", "line 22: the byte 0xe9"),
        ("text", "utf8_one_cut_char.tsv", "line 8: the byte 0xe8"),
        ("text", "text_category_and_sentiment.csv", "category or sentiment. Give --label-column"),
        ("frames", "month_value.csv", "--task forecast"),
        ("frames", "continuous_target.csv", "--target-column"),
        ("image", "pixels.libsvm", "is a LIBSVM file"),
    ],
)
def test_ambiguous_file_raises_error_with_cause(task, name, message):
    with pytest.raises(InputError, match=message):
        read_records(task, CASES_DIRECTORY / name)


def test_directory_reader_skips_documentation_files():
    with pytest.raises(InputError, match="no training data"):
        make_plan(collect_settings({"task": "tag", "data": CASES_DIRECTORY / "treebank"}))


@pytest.mark.parametrize(
    ("name", "count", "classes", "first"),
    [
        ("title_body.csv", 40, {"1", "2"}, "Lantern sinks the ladder near the ferry was broken"),
        ("spill.csv", 30, {"ok", "junk"}, "the lantern near the ladder was soggy ."),
        ("label_space_text.txt", 30, {"0", "1"}, "the ladder near the ferry was dull ."),
        ("class_folders", 12, {"neg", "pos"}, "the ferry near the kettle was soggy .\nthe ladder"),
        ("class_files", 30, {"neg", "pos"}, "the ferry near the ladder was dull ."),
        ("text_json_array.json", 40, {"bad", "good"}, "A poor film number 0"),
    ],
)
def test_text_reader_reads_all_records(name, count, classes, first):
    records = read_records("text", CASES_DIRECTORY / name)
    assert (len(records), set(records.labels)) == (count, classes)
    assert records.items[0].startswith(first)


def test_text_overflowing_into_unnamed_columns_is_preserved():
    assert (
        read_records("text", CASES_DIRECTORY / "spill.csv")
        .items[4]
        .endswith("was soggy ., and a second half")
    )


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("blank_row", ["A fine film", "", "A dull film"]),
        ("quoted_newline", ["A fine film. I loved it", "A dull film"]),
        ("unquoted_commas", lines_of("predict_one_column_unquoted_commas.csv")),
    ],
)
def test_single_column_file_yields_one_input_per_text(name, texts):
    model = FakeTrainedModel("text", CASES_DIRECTORY / "text_json_array.json")
    assert model.read_inputs(CASES_DIRECTORY / f"predict_one_column_{name}.csv").items == texts


@pytest.mark.parametrize(
    ("name", "count", "words", "tags"),
    [
        ("tab_blank.conll", 20, "the lantern of Zorvia", "O O O B-LOC"),
        ("tag_numbered.conll", 40, "The river fast runs", "DET NOUN ADV VERB"),
        ("columns.testb", 20, "the ladder of Quelm", "O O O B-LOC"),
        ("tagged.csv", 20, "the orchard of Quelm", "O O O B-LOC"),
        ("word_slash_tag.txt", 40, "小猫 风筝 经过 老师", "n n v n"),
    ],
)
def test_tagged_sentences_match_between_training_and_prediction(name, count, words, tags):
    model = FakeTrainedModel("tag", CASES_DIRECTORY / name)
    records = model.records
    assert (len(records), records.items[0], records.labels[0]) == (
        count,
        words.split(),
        tags.split(),
    )
    assert model.read_inputs(CASES_DIRECTORY / name).items == records.items


@pytest.mark.parametrize(
    ("name", "count", "words"),
    [
        ("word_slash_tag.txt", 40, "小猫 风筝 经过 老师"),
        ("char_per_line.bmes", 20, "看见 我们 老师 花园"),
    ],
)
def test_segment_reader_strips_tags(name, count, words):
    model = FakeTrainedModel("segment", CASES_DIRECTORY / name)
    assert (len(model.records), model.records.items[0]) == (count, words.split())
    assert model.read_inputs(CASES_DIRECTORY / name).items[0] == ["".join(words.split())]


@pytest.mark.parametrize(
    ("name", "shape", "first"),
    [
        ("wide_TRAIN.tsv", (30, 20, 1), [0.118]),
        ("waves_TRAIN.arff", (30, 20, 1), [0.118]),
        ("waves_TRAIN.ts", (30, 20, 2), [0.118]),
        ("semicolons.txt", (3, 20, 3), [1.303, 9.125, 0.346]),
        ("row_names.txt", (1, 60, 2), [20.75, 321.7]),
        ("date_time.csv", (1, 60, 2), [0.60, 0.99]),
        ("frames_time_s_header.csv", (1, 3000, 1), [-0.902]),
        ("row_number.csv", (1, 60, 2), [0.57, 0.19]),
        ("subject_column", (4, 30, 3), [-0.880, 10.223, 1.309]),
        ("frames_seq_restarts.csv", (6, 60, 2), [1.213, -0.477]),
        ("frames_thousands.csv", (6, 60, 1), [950]),
        ("frames_deccomma_date.csv", (1, 360, 2), [-0.137, -0.855]),
    ],
)
def test_recordings_match_between_training_and_prediction(name, shape, first):
    model = FakeTrainedModel("frames", CASES_DIRECTORY / name)
    x = np.stack(model.records.items)
    assert x.shape == shape
    np.testing.assert_allclose(x[0, 0, : len(first)], first, rtol=1e-6)
    assert model.records.per_sequence == ("TRAIN" in name)
    np.testing.assert_array_equal(np.stack(model.read_inputs(CASES_DIRECTORY / name).items), x)
    assert model.read_evaluation_data(CASES_DIRECTORY / name).labels == model.records.labels


def test_file_per_signal_layout_uses_subjects_as_groups():
    model = FakeTrainedModel("frames", CASES_DIRECTORY / "signals", "train")
    test = model.read_evaluation_data(CASES_DIRECTORY / "signals", "test")
    assert (np.shape(model.records.items), np.shape(test.items)) == ((20, 20, 2), (8, 20, 2))
    assert model.records.groups == lines_of("signals/train/subject_train.txt")
    assert test.labels == lines_of("signals/test/y_test.txt")
    signal = np.loadtxt(
        CASES_DIRECTORY / "signals/test/Inertial Signals/acc_y_test.txt", np.float32
    )
    np.testing.assert_array_equal(
        np.stack(model.read_inputs(CASES_DIRECTORY / "signals").items)[..., 1], signal
    )


@pytest.mark.parametrize("name", ["subject_column", "frames_seq_restarts.csv"])
def test_train_and_validation_subjects_are_disjoint(name):
    splits = make_plan(collect_settings({"task": "frames", "data": CASES_DIRECTORY / name})).splits
    train, val = (set(splits[split].records.groups) for split in ("train", "val"))
    assert train and val and not train & val


def test_validation_split_uses_newest_rows_of_descending_file():
    plan = make_plan(
        collect_settings({"task": "frames", "data": CASES_DIRECTORY / "newest_first.csv"})
    )
    train, val = (np.concatenate(plan.splits[s].records.times) for s in ("train", "val"))
    assert train[0] == np.datetime64("2031-01-01") and train.max() < val.min()


def test_thousands_separator_is_not_parsed_as_decimal_mark():
    assert read_records("frames", CASES_DIRECTORY / "frames_thousands.csv").items[0][
        :3, 0
    ].tolist() == [950, 1250, 999]


def test_missing_values_are_forward_filled_and_counted():
    records = read_records("frames", CASES_DIRECTORY / "missing.csv")
    a, before = records.items[0][:, 0], np.float32(lines_of("missing.csv")[7].split(",")[0])
    assert a[6] == a[7] == a[8] == before and "3 missing values in feature a" in records.warnings[0]


def test_trailing_nan_padding_determines_sequence_lengths():
    x = np.load(CASES_DIRECTORY / "nan_padded.npz")["x"]
    lengths = [
        len(frames) for frames in read_records("frames", CASES_DIRECTORY / "nan_padded.npz").items
    ]
    assert lengths == np.isfinite(x[..., 0]).sum(axis=1).tolist() and len(set(lengths)) > 1


def test_continuous_label_is_regression_target():
    records = read_records("frames", CASES_DIRECTORY / "continuous_target.csv", label_column="heat")
    assert records.target_names == ("heat",) and records.feature_names == ("load", "flow")
    np.testing.assert_allclose(records.labels[0][:2], [[20.0], [20.8]])


def test_pixel_slightly_above_one_does_not_change_scaling():
    lines = lines_of("pixels_overshoot.csv")
    clean = write_file("a.csv", "\n".join(line.replace("1.002", "1.0") for line in lines))
    images = read_records("image", CASES_DIRECTORY / "pixels_overshoot.csv").items
    np.testing.assert_array_equal(images, read_records("image", clean).items)
    assert images[0, 0, :2, 0].tolist() == [26, 234]


def test_signed_pixels_are_scaled_to_full_range():
    images = read_records("image", CASES_DIRECTORY / "pixels_signed.txt").items
    assert images.shape == (30, 4, 4, 1) and images[0, 0, :2, 0].tolist() == [0, 107]


def test_unread_file_is_named_in_warning():
    assert read_records("image", CASES_DIRECTORY / "pixels_folder_extra", "train").warnings == (
        "not read: extra.csv",
    )
