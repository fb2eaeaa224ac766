"""Tables as pandas, R, Excel and annotation tools save them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from seqmnist import InputError
from seqmnist.data.formats import file_io
from seqmnist.data.preprocessing.vocabulary import encode_labels, make_labels
from seqmnist.data.timeseries import frequency
from tests.data.reader_helpers import FakeTrainedModel, write_csv
from tests.file_corruption import SAMPLES
from tests.helpers import read_records, write_file

N = 30
RNG = np.random.default_rng(0)
TEXTS = [f'it was "film" number {n}, we said' for n in range(N)]
LABELS = RNG.choice(["pos", "neg"], N).tolist()
TABLE = pd.DataFrame({"text": TEXTS, "label": LABELS})
SENTENCES = [["we", "don't", "see", ",", f"w{n}"] for n in range(N)]
TAGS = [["O", "O", "O", "O", "B-X"]] * N
WORDS = [["我们", "今天", "学习", "数学", "课" * (1 + n % 3), "。"] for n in range(N)]
WAVES = np.sin(np.arange(40) * RNG.choice([0.3, 0.6], (N, 1)) + RNG.random((N, 1))).round(3)
X = RNG.normal(size=96).round(3).astype(np.float32)


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_pandas_json_index_becomes_ids(orient):
    records = read_records(
        "text", write_file("a.json", TABLE.set_axis(range(5, 35)).to_json(orient=orient))
    )
    assert (records.items, records.labels) == (TEXTS, LABELS)
    assert records.ids == list(map(str, range(5, 35)))


def test_json_keyed_by_date_is_sorted_by_time():
    days = pd.date_range("2031-01-01", periods=len(X)).strftime("%Y-%m-%d")
    prices = {day: {"1. open": str(x)} for day, x in zip(days[::-1], X[::-1], strict=True)}
    path = write_file("a.json", json.dumps({"about": {"name": "X"}, "series": prices}))
    np.testing.assert_array_equal(read_records("forecast", path, horizon=2).items[0][:, 0], X)


def test_nested_json_text_and_label_list_are_unwrapped():
    rows = [{"data": {"text": t}, "label": [y]} for t, y in zip(TEXTS, LABELS, strict=True)]
    records = read_records("text", write_file("a.json", json.dumps(rows)))
    assert (records.items, records.labels) == (TEXTS, LABELS)
    rows[2]["label"] = ["pos", "neg"]
    with pytest.raises(InputError, match=r"row 3: .* is 2 labels"):
        read_records("text", write_file("a.json", json.dumps(rows)))


@pytest.mark.parametrize(
    ("field", "cause"),
    [("NA", "is missing"), ("#DIV/0!", "is missing"), ("about 1", "not a number")],
)
def test_missing_or_non_numeric_label_among_integer_labels_is_rejected(field, cause):
    with pytest.raises(InputError, match=f"line 4: the label .* {cause}"):
        read_records("text", write_csv({"text": TEXTS, "label": [0, 1, field, *[0, 1, 1] * 9]}))


def test_numeric_label_spellings_map_to_one_class():
    labels = [0, 1, "1E+00", "１", "1.0", 1] * 5
    records = read_records("text", write_csv({"text": TEXTS, "label": labels}))
    assert make_labels(records.labels, "") == ["0", "1"]
    assert encode_labels(records.labels, ["0", "1"]).tolist() == [0, 1, 1, 1, 1, 1] * 5
    rows = [{"tokens": ["a", "b"], "tags": tags} for tags in (["X", "Y"], [" X", "Y."])]
    tags = read_records("tag", write_file("a.json", json.dumps(rows))).labels
    assert tags == [["X", "Y"], ["X", "Y."]]
    assert encode_labels(tags[1], ["X", "Y"]).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("top", "end"), [("Our reviews\n\ntext", ""), ("sep=,\ntext", ""), ("text,", ",")]
)
def test_single_column_file_yields_only_data_rows(top, end):
    path = write_file("b.csv", f'{top}\n"fine, really"{end}\ndull{end}\n')
    assert FakeTrainedModel("text", write_csv(TABLE)).read_inputs([path]).items == [
        "fine, really",
        "dull",
    ]


def test_combining_marks_are_composed():
    assert read_records("segment", write_file("a.txt", "か\u3099く せい\n")).items == [
        ["がく", "せい"]
    ]


def test_multi_character_token_is_accepted_in_character_tag_file():
    path = write_file("a.bmes", "我 B\n们 E\n看 S\n\n" * 9 + "20 B\n年 E\n")
    assert read_records("segment", path).items == [["我们", "看"]] * 9 + [["20年"]]


@pytest.mark.parametrize("name", ["texts.xls", "texts.ods"])
def test_other_workbook_formats_are_read(name):
    records = read_records("text", write_file(name, SAMPLES[name].content))
    assert (len(records), records.items[4], records.labels[4]) == (30, "some words, number 4", "k1")


@pytest.mark.parametrize("name", ["a.parquet", "lists.parquet", "a.xlsx"])
def test_deduplicated_strings_count_toward_size_limit_per_use(name, monkeypatch):
    monkeypatch.setattr(file_io, "MAX_BYTES", 100_000)
    text = "word " * 1000
    table = TABLE.assign(text=[[text] if "lists" in name else text] * N)
    table.to_excel(name) if name == "a.xlsx" else table.to_parquet(name)
    with pytest.raises(InputError, match="the limit"):
        read_records("text", name)


def test_r_space_delimited_quoted_table_is_parsed():
    escaped = [text.replace('"', '\\"') for text in TEXTS]
    rows = [f'"{n + 1}" "{text}" "{LABELS[n]}"' for n, text in enumerate(escaped)]
    records = read_records("text", write_file("a.txt", "\n".join(['"text" "label"', *rows])))
    assert (records.items, records.labels) == (TEXTS, LABELS)


def test_single_column_input_keeps_empty_rows():
    model, texts = FakeTrainedModel("text", write_csv(TABLE)), ["", *TEXTS[:3], "", TEXTS[3]]
    pd.DataFrame({"text": texts}).to_excel("b.xlsx", index=False)
    assert model.read_inputs([Path("b.xlsx")]).items == texts
    assert model.read_inputs([write_csv({"text": texts}, "b.txt", sep="\t")]).items == texts


def test_vertically_merged_fields_apply_to_each_row():
    rows = np.arange(len(X))
    table = pd.DataFrame({"trial": rows // 12, "t": rows % 12, "x": X, "label": rows // 6 % 2})
    table.set_index(["trial", "t"]).to_excel("a.xlsx")
    np.testing.assert_allclose(read_records("frames", "a.xlsx").items, X.reshape(8, 12, 1))


@pytest.mark.parametrize(
    "table",
    [
        {"tokens": list(map(np.array, SENTENCES)), "tags": list(map(np.array, TAGS))},
        {"sentence": SENTENCES, "labels": TAGS},
        {"sentence": list(map(" ".join, SENTENCES)), "word_labels": list(map(",".join, TAGS))},
    ],
)
def test_sentence_per_row_list_formats_are_parsed(table):
    records = read_records("tag", write_csv(table))
    assert (records.items, records.labels) == (SENTENCES, TAGS)
    column = dict(list(table.items())[:1])
    assert (
        FakeTrainedModel("tag", "a.csv").read_inputs([write_csv(column, "b.csv")]).items
        == SENTENCES
    )


def test_placeholder_dash_columns_are_not_tags():
    rows = ("".join(f"{n + 1}\t{w}\t{TAGS[0][n]}\t-\n" for n, w in enumerate(s)) for s in SENTENCES)
    records = read_records("tag", write_file("a.iob2", "\n".join(rows)))
    assert (records.items, records.labels) == (SENTENCES, TAGS)


def test_tagged_file_without_sentence_boundaries_is_rejected():
    with pytest.raises(InputError, match="nothing shows where its sentences end"):
        read_records("tag", write_file("a.txt", "we O\nsee B-X\n" * 150))


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("a.csv", "id,text\n", lambda n, words: f"{n},{' '.join(words)}"),
        ("a.csv", "text\n", lambda n, words: " ".join(words)),
        ("a.txt", "", lambda n, words: f"{''.join(words)}\t{' '.join(words)}"),
        ("a.txt", "", lambda n, words: "|".join(words) + "|"),
        ("a.txt", "", lambda n, words: f"19980101-01-001-{n:03}/m {'/n '.join(words)}/w"),
    ],
)
def test_segment_reader_skips_headers_ids_and_markers(name, header, line):
    path = write_file(name, header + "\n".join(line(*numbered) for numbered in enumerate(WORDS)))
    assert read_records("segment", path).items == WORDS


def test_segment_input_table_yields_one_sentence_per_row():
    model = FakeTrainedModel("segment", write_file("a.txt", "\n".join(map(" ".join, WORDS))))
    records = model.read_inputs(
        [write_csv({"id": range(5, 35), "text": list(map("".join, WORDS))})]
    )
    assert (records.items, records.ids[0]) == ([["".join(words)] for words in WORDS], "5")


def test_language_model_reads_only_text_column_of_table():
    path = write_file("a.jsonl", TABLE.to_json(orient="records", lines=True))
    assert read_records("lm", write_csv(TABLE)).items == read_records("lm", path).items == TEXTS


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame(WAVES, columns=900 + 2.5 * np.arange(40)),
        pd.DataFrame(WAVES, columns=pd.date_range("2031-01-01", periods=40).date),
        pd.DataFrame({"values": WAVES.tolist()}),
    ],
)
def test_series_per_row_layout_is_inferred_for_any_column_names(table):
    records = read_records(
        "frames", write_csv(table.assign(meter=[f"M{n}" for n in range(N)], kind=LABELS))
    )
    np.testing.assert_allclose(records.items, WAVES[..., None], atol=1e-6)
    assert records.labels == LABELS


@pytest.mark.parametrize("labels", [LABELS, list("012") * 10])
def test_pixels_are_read_from_single_field(labels):
    pixels = RNG.integers(256, size=(N, 16))
    cells = [" ".join(map(str, image)) for image in pixels]
    records = read_records("image", write_csv({"emotion": labels, "pixels": cells}))
    assert (records.items.reshape(N, 16).tolist(), records.labels) == (pixels.tolist(), labels)


def test_unsupported_layouts_raise_descriptive_error():
    years = pd.DataFrame(WAVES, columns=range(1980, 2020)).assign(country=TEXTS)
    with pytest.raises(InputError, match="time runs along its rows"):
        read_records("forecast", write_csv(years), horizon=2)
    signals = pd.DataFrame(WAVES, columns=[f"{axis}{n}" for axis in "xy" for n in range(20)])
    with pytest.raises(InputError, match=r"several series \(x, y\)"):
        read_records("frames", write_csv(signals.assign(label=LABELS)))
    spans = json.dumps([{"text": text, "label": [[0, 2, "X"]]} for text in TEXTS])
    with pytest.raises(InputError, match="list of lists or of spans"):
        read_records("tag", write_file("a.json", spans))


@pytest.mark.parametrize(
    ("step", "following"), [("h", "2031-04-01 01:00:00+02:00"), ("D", "2031-07-02 00:00:00+02:00")]
)
def test_future_dates_use_series_time_zone(step, following):
    times = pd.date_range("2031-03-28", periods=len(X), freq=step, tz="Europe/Paris")
    records = read_records("forecast", write_csv({"when": times, "x": X}), horizon=2)
    ahead = frequency.get_next_times(records.times[0], 1)
    assert (frequency.format_times(ahead, records.time_format), records.warnings) == (
        [following],
        (),
    )


def test_unnamed_pandas_series_header_is_detected():
    series = pd.Series(X, pd.bdate_range("2031-01-01", periods=len(X)))
    records = read_records("forecast", write_file("a.csv", series.to_csv()), horizon=2)
    np.testing.assert_array_equal(records.items[0][:, 0], X)
    assert not records.warnings  # weekends are no unusual steps


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("1965-01", periods=len(X), freq="MS").strftime("%b-%y"),
        [f"2031-01-0{1 + n // 24} {1 + n % 24}:00" for n in range(len(X))],
        [f"1/{20 + n // 24}/2031 {n % 24}:00".removesuffix(" 0:00") for n in range(len(X))],
        [f"{20 + n // 24} Jan 2031 {n % 24}:00".removesuffix(" 0:00") for n in range(len(X))],
        pd.period_range("2001Q1", periods=len(X), freq="Q"),
        [f"{n}:30" for n in range(len(X))],
    ],
    ids=["across 1969", "24:00", "bare midnight", "month's name", "quarters", "stopwatch"],
)
def test_chronological_rows_are_not_reordered(times):
    records = read_records("forecast", write_csv({"when": times, "x": X}), horizon=2)
    np.testing.assert_array_equal(records.items[0][:, 0], X)
    assert (records.roles.columns["when"], records.warnings) == ("time", ())


def test_partially_overlapping_series_stay_separate():
    days = pd.date_range("2031-01-01", periods=80)
    table = {"date": [*days, *days[-16:]], "shop": ["A"] * 80 + ["B"] * 16, "x": X}
    assert read_records("forecast", write_csv(table), horizon=2).ids == ["A", "B"]


def test_text_test_file_may_lack_labels():
    write_csv(TABLE, "d/train.csv")
    write_csv(TABLE[["text"]].assign(id=range(N)), "d/test.csv")
    records = FakeTrainedModel("text", "d", "train").read_evaluation_data("d", "test")
    assert (records.items, records.labels) == (TEXTS, None)


def test_split_files_in_subdirectory_keep_their_splits():
    write_csv(TABLE[:20], "d/data/train-00000.csv")
    write_csv(TABLE[20:], "d/data/test-00000.csv")
    write_csv(TABLE[:2], "d/examples.csv")
    records = read_records("text", "d", "train")
    assert (records.items, records.warnings) == (TEXTS[:20], ("not read: examples.csv",))


def test_label_file_is_not_read_as_class():
    write_file("d/train_text.txt", "\n".join(TEXTS))
    write_file("d/train_labels.txt", "\n".join(LABELS))
    records = read_records("text", "d", "train")
    assert (records.items, records.labels) == (TEXTS, LABELS)


def test_table_file_names_can_be_class_labels():
    for name in ("Fake", "True"):
        write_csv({"text": TEXTS, "desk": [f"{name}A", f"{name}B"] * 15}, f"d/{name}.csv")
    with pytest.raises(InputError, match="column desk, or each file's name"):
        read_records("text", "d")
    assert read_records("text", "d", ignore_column=("desk",)).labels == ["Fake"] * N + ["True"] * N


@pytest.mark.parametrize("layout", ["d/{label}/{person}/1.csv", "d/{person}/{label}/1.csv"])
def test_subject_directories_are_groups_not_classes(layout):
    pairs = [(label, person) for label in ("run", "sit") for person in ("p1", "p2", "p3")]
    for label, person in pairs:
        write_csv({"x": X, "y": X[::-1]}, layout.format(label=label, person=person))
    records = read_records("frames", "d")
    assert sorted(zip(records.labels, records.groups, strict=True)) == pairs


@pytest.mark.parametrize(("task", "options"), [("frames", {}), ("forecast", {"horizon": 2})])
def test_target_with_variation_below_float32_precision_is_rejected(task, options):
    path = write_csv({"x": X[::-1], "y": 1e9 + X.astype(float)})
    with pytest.raises(InputError, match="column y varies only in digits"):
        read_records(task, path, target_column=("y",), **options)
