import json

import numpy as np
import pytest

from seqmnist import InputError
from seqmnist.config import Config
from seqmnist.data.batching import ContiguousSampler, ShuffledSampler
from seqmnist.data.examples import Examples
from seqmnist.data.preprocessing.vocabulary import encode_labels, make_labels
from tests.helpers import read_records, write_file

ROWS = [
    ("体育", "中国队赢得了昨天晚上的比赛"), ("news", "NA"), ("news", "null"),
    ("体育", "Well, it was; a close game"), ("news", '"Quoted" at the start'), ("体育", "12"),
] * 2  # fmt: skip


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


def lines(make):
    return "".join(make(label, text) + "\n" for label, text in ROWS)


CSV = lines(lambda label, text: f"{label},{quoted(text)}")
TEXTS = {
    "csv": CSV,
    "header": "Label,Text\n" + CSV,
    "unfamiliar header": "kind,what was said\n" + CSV,
    "title": "Exported on Monday\n\nlabel,text\n" + CSV.replace("\n", "\r\n\r\n"),
    "semicolons": "sep=;\n" + lines(lambda label, text: f"{quoted(text)};{label}"),
    "index": ",text,label\n" + "".join(f"{n},{quoted(t)},{k}\n" for n, (k, t) in enumerate(ROWS)),
    "tsv": lines(lambda label, text: f"{text}\t{label}"),
    "jsonl": lines(lambda label, text: json.dumps({"id": 1, "text": text, "label": label})),
    "fasttext": lines(lambda label, text: f"__label__{label} {text}"),
    "utf-16": CSV.encode("utf-16"),
    "gbk": CSV.encode("gbk"),
}


@pytest.mark.parametrize("form", TEXTS)
def test_text_format_variants_yield_identical_records(form):
    records = read_records("text", write_file("a.txt", TEXTS[form]))
    assert list(zip(records.labels, records.items, strict=True)) == ROWS


@pytest.mark.parametrize(
    ("task", "content", "message"),
    [
        ("text", CSV + "news,one, two\n", "line 13: 3 fields"),
        ("text", CSV + ",no label\n", "line 13: the label"),
        ("text", 'news,"never closed\n' + CSV, "line 1: a quote is not closed"),
        ("text", '{"text": "a", "label": 1}\n{"text": "b"}\n', "line 2: the label .* is empty"),
        ("text", '{"text": "a", "label": 1}\n{"text\n', "line 2: not valid JSON"),
        ("text", "__label__a x\n__label__b y\nz\n", "line 3: a line needs exactly one"),
        ("text", "text,stars,shop\ngood,5,x\nbad,1,y\n", "could be column stars or shop"),
        ("text", "only words\nand more words\n", "needs a column of texts and one of labels"),
        ("tag", "a X\nb\nc Y\n", "line 2: 1 fields"),
        (
            "tag",
            "1\ta\t_\tX\t_\t_\t_\t_\t_\t_\n3\tb\t_\tX\t_\t_\t_\t_\t_\t_\n",
            "line 2: word 3 follows",
        ),
        ("frames", "x,y,label\n1.5,2.5,a\n1.5,x,b\n0.5,1.5,a\n", "line 3: column y holds 'x'"),
        ("frames", "x,y,z\n0.5,1.5,2.5\n1.5,0.5,0.1\n", "--label-column"),
    ],
    ids=range(12),
)
def test_invalid_input_error_names_location(task, content, message):
    with pytest.raises(InputError, match=f"a.txt.*{message}"):
        read_records(task, write_file("a.txt", content))


def test_conllu_skips_ranges_and_empty_nodes_and_matches_two_column_format():
    rows = [
        ("1-2", "don't", "_"),
        ("1", "do", "AUX"),
        ("2", "n't", "PART"),
        ("2.1", "x", "X"),
        ("3", "#", "SYM"),
    ]
    block = "# text = don't #\n" + "".join(
        f"{n}\t{w}\t_\t{t}" + "\t_" * 6 + "\n" for n, w, t in rows
    )
    conllu = read_records("tag", write_file("a.conllu", block + "\n" + block))
    columns = read_records(
        "tag", write_file("b.txt", "-DOCSTART- O\n\n" + "do AUX\nn't PART\n# SYM\n\n\n" * 2)
    )
    assert conllu.items == columns.items == [["do", "n't", "#"]] * 2
    assert conllu.labels == columns.labels == [["AUX", "PART", "SYM"]] * 2


def test_frames_match_between_table_files_and_arrays():
    x = np.arange(12, dtype=np.float32).reshape(2, 3, 2) + 0.5
    y, lengths = np.array([["a", "b", "a"], ["b", "b", "-"]]), [3, 2]
    rows = [
        [f"{t},{x[n, t, 0]},{x[n, t, 1]},{y[n, t]}\n" for t in range(lengths[n])] for n in (0, 1)
    ]
    write_file(
        "one.csv", "walk,time,p,q,phase\n" + "".join(f"{n},{r}" for n in (0, 1) for r in rows[n])
    )
    for n in (0, 1):
        write_file(f"many/{n}.csv", "Timestamp,p,q,phase\n" + "".join(rows[n]))
    np.savez("padded.npz", x=x, y=y, lengths=lengths)
    np.savez("flat.npz", x=x.reshape(6, 2)[:5], y=y.ravel()[:5], lengths=lengths)
    for source in ("one.csv", "many", "padded.npz", "flat.npz"):
        records = read_records("frames", source)
        assert [item.tolist() for item in records.items] == [x[0].tolist(), x[1, :2].tolist()]
        assert records.labels == [["a", "b", "a"], ["b", "b"]]
    with pytest.raises(InputError, match="line 3: the label changes"):
        read_records("frames", "one.csv", per_sequence=True)


def test_frame_columns_are_matched_by_name():
    write_file("d/1.csv", "p,q,label\n0.5,1.5,a\n")
    write_file("d/2.csv", "label,Q,P\nb,1.5,0.5\n")
    assert np.concatenate(read_records("frames", "d").items).tolist() == [[0.5, 1.5]] * 2


def numbered(lengths):
    steps = np.arange(sum(lengths), dtype=np.int32)
    return Examples(steps[:, None], np.array(lengths), steps, per_step=True)


def test_shuffled_sampler_covers_every_step_once_per_epoch():
    batches = ShuffledSampler(
        numbered([1, 25, 7, 10, 3] * 9), Config(task="lm", batch_size=4, window=10)
    )
    epochs = [
        [batches[e * batches.steps_per_epoch + n] for n in range(batches.steps_per_epoch)]
        for e in (0, 1)
    ]
    orders = [np.concatenate([batch.targets for batch in epoch]).tolist() for epoch in epochs]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(46 * 9))
    assert orders[0] != orders[1]
    assert max(batch.lengths.max() for batch in epochs[0]) == 10


def test_contiguous_sampler_rows_are_continuous_and_complete():
    batches = ContiguousSampler(numbered([103]), Config(task="lm", batch_size=4, window=10))
    lanes = np.hstack([batches[n].inputs[..., 0] for n in range(batches.steps_per_epoch)])
    assert (np.diff(lanes) == 1).all()
    assert set(lanes.ravel()) == set(range(103))
    assert [batches.carries_state(n) for n in range(4)] == [False, True, True, False]


@pytest.mark.parametrize(
    ("task", "folder", "counts"),
    [
        ("text", "text/trec", {"train": 5452, "test": 500}),
        ("text", "text/thucnews", {"train": 33_590, "val": 10_000, "test": 10_000}),
        ("tag", "tag", {"train": 1781, "val": 156, "test": 153}),
        ("segment", "segment", {"train": 3997, "val": 500, "test": 500}),
        ("frames", "frames/ocr", {"train": 5547, "val": 704, "test": 626}),
        ("frames", "frames/gesture", {"all": 7}),
    ],
)
def test_public_datasets_are_read_with_default_options(corpora_directory, task, folder, counts):
    splits = {split: read_records(task, corpora_directory / folder, split) for split in counts}
    assert {split: len(records) for split, records in splits.items()} == counts
    if task == "frames":
        assert {len(records.feature_names) for records in splits.values()} in ({128}, {18})


@pytest.mark.parametrize("word", ["Buë Güsâ-Reçmälâ", "−", "é", "中"])
def test_valid_utf8_is_always_decoded_as_utf8(word):
    assert (
        read_records("text", write_file("a.csv", f"label,text\na,{word}\nb,1.5\n")).items[0] == word
    )


def test_labels_are_case_insensitive_except_single_letters():
    assert make_labels(["Spam", "spam", "spam", "ＨＡＭ", "ham", "ham"], "") == ["ham", "spam"]
    assert encode_labels(["a", "A", "B"], make_labels("aAb", "")).tolist() == [1, 0, 2]


def test_free_text_column_is_skipped_with_warning():
    records = read_records(
        "frames", write_file("a.csv", "p,label,remarks\n0.5,a,checked\n1.5,b,\n")
    )
    assert records.feature_names == ("p",) and "remarks" in records.warnings[0]


def test_files_without_split_name_default_to_training_split():
    for name in ("a", "b", "test"):
        write_file(f"d/{name}.txt", f"{name} x\n")
    assert read_records("segment", "d", "train").items == [["a", "x"], ["b", "x"]]
    write_file("d/train.txt", "t x\n")
    records = read_records("segment", "d", "train")
    assert records.items == [["t", "x"]] and "a.txt, b.txt" in records.warnings[0]
