"""Texts and sentences in the forms that people have."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from seqmnist import InputError
from tests.data.reader_helpers import FakeTrainedModel, write_csv
from tests.helpers import read_records, write_file

N = 60
RNG = np.random.default_rng(0)
WORDS = ["the", "a", "fine", "dull", "film", "was", "very", "long", "we", "it", "loved", ","]
SENTENCES = [["it", *RNG.choice(WORDS, 4 + n % 4).tolist(), f"w{n}"] for n in range(N)]
TAGS = [["B-X", *["O"] * (len(words) - 1)] for words in SENTENCES]
TEXTS = list(map(" ".join, SENTENCES))
TITLES = [f"Title {n} here" for n in range(N)]
LABELS = RNG.choice(["pos", "neg"], N).tolist()
TABLE = pd.DataFrame({"text": TEXTS, "label": LABELS})
STAMPS = pd.date_range("2031-01-01", periods=N).strftime("%a %b %d 22:19:45 PDT %Y")


def lines(form):
    return "".join(form.format(t=t, k=k) + "\n" for t, k in zip(TEXTS, LABELS, strict=True))


FORMS = {
    "a.parquet": TABLE.to_parquet,
    "b.xlsx": lambda p: TABLE.to_excel(p, startrow=2),
    "c.json": lambda p: TABLE.to_json(p, orient="split"),
    "d.json": lambda p: write_file(p, json.dumps({"data": TABLE.to_dict("records"), "version": 2})),
    "e.json": lambda p: TABLE.to_json(p, orient="values"),
    "f.txt": lambda p: write_file(p, lines("{k} {t}")),
    "g.txt": lambda p: write_file(p, lines('{k},"{t}"')),
    "h.csv": lambda p: TABLE.assign(label_text=TABLE.label.str.upper()).to_csv(p),
    "i.csv": lambda p: write_csv(
        {1: LABELS, 2: range(10**9, 10**9 + N), 3: STAMPS, 4: TEXTS}, p, header=False
    ),
    "j.csv": lambda p: write_csv(
        {"Nr": range(1, N + 1), "Meinung": TEXTS, "Urteil": LABELS}, p, sep=";"
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_texts_match_between_training_and_prediction(name):
    FORMS[name](name)
    model = FakeTrainedModel("text", name)
    assert (model.records.items, model.records.labels) == (TEXTS, LABELS)
    assert model.read_inputs(Path(name)).items == TEXTS
    assert model.read_inputs(write_file("new.txt", "\n".join(TEXTS))).items == TEXTS


@pytest.mark.parametrize("names", [("Title", "Description"), ("Überschrift", "Inhalt")])
def test_title_and_body_columns_are_both_read(names):
    model = FakeTrainedModel(
        "text", write_csv({names[0]: TITLES, names[1]: TEXTS, "class": LABELS})
    )
    both = [f"{title} {text}" for title, text in zip(TITLES, TEXTS, strict=True)]
    assert model.records.items == both
    assert model.read_inputs(pd.DataFrame({names[1]: TEXTS, names[0]: TITLES})).items == both


def test_ambiguous_text_column_requires_option():
    path = write_csv({"text": TEXTS, "reason": TITLES, "label": LABELS})
    with pytest.raises(InputError, match="text or reason. Give --text-column"):
        read_records("text", path)
    assert (
        read_records("text", path, text_column="text,reason").items[0] == f"{TEXTS[0]} {TITLES[0]}"
    )


def test_trailing_integers_in_texts_are_preserved():
    texts = [f"{text} {n % 3}" for n, text in enumerate(TITLES)]
    assert read_records("text", write_csv({1: LABELS, 2: texts}, header=False)).items == texts
    for label in ("good", "bad"):
        write_file(f"d/{label}.txt", "\n".join(texts))
    assert read_records("text", "d").items == texts * 2


def test_continuous_labels_are_rejected_for_text_classification():
    with pytest.raises(InputError, match="holds continuous values"):
        read_records("text", write_csv({"text": TEXTS, "label": RNG.random(N)}))


def test_class_directory_reader_reports_skipped_entries():
    for name in ("pos/1", "pos/2", "neg/1", "unsup/1", "urls"):
        write_file(f"d/train/{name}.txt", f"about\n{name}")
    model = FakeTrainedModel("text", "d", "train")
    assert model.records.labels == ["neg", "pos", "pos"]
    assert model.records.warnings == ("not read: unsup/1.txt, urls.txt",)
    assert model.read_inputs(Path("d/train/unsup/1.txt")).items == ["about\nunsup/1"]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Это очень хороший фильм, мне понравился"),
        ("cp932", "これはとても良い映画でした。また見たいです"),
        ("cp949", "정말 좋은 영화였습니다 다시 보고 싶어요"),
        ("gb18030", "这是一部很好的电影，我很喜欢"),
        ("cp1252", "Ein schöner Film für “größere” Kinder"),
        ("utf-16-le", "A fine film — très bien"),
    ],
)
def test_legacy_encodings_are_detected(encoding, text):
    path = write_file("a.tsv", (f"a\t{text}\nb\t{text}\n" * 5).encode(encoding))
    assert read_records("text", path).items == [text] * 10


def test_inputs_starting_with_class_name_are_not_truncated():
    texts = ["pos, I would say", "neg, on the whole"]
    assert (
        FakeTrainedModel("text", write_csv(TABLE))
        .read_inputs(write_file("a.txt", "\n".join(texts)))
        .items
        == texts
    )


def test_text_model_reads_str_as_text_and_path_as_file():
    model = FakeTrainedModel("text", write_csv(TABLE))
    assert model.read_inputs("a.csv").items == ["a.csv"]
    assert model.read_inputs(["a.csv", Path("a.csv")]).items == ["a.csv", *TEXTS]
    assert model.read_inputs(TABLE.text).items == TEXTS


def rows(form, end=""):
    return "".join(
        "".join(
            form.format(s=s, n=n, w=w, t=t) for n, (w, t) in enumerate(zip(*pair, strict=True), 1)
        )
        + end
        for s, pair in enumerate(zip(SENTENCES, TAGS, strict=True))
    )


LISTS = pd.DataFrame({"id": range(N), "tokens": SENTENCES, "ner_tags": TAGS})
TAGGED = {
    "a.txt": lambda p: write_file(p, rows("{w}_{t} ", "\n")),
    "b.csv": lambda p: write_file(p, "word,tag\n" + rows('"{w}",{t}\n', ",\n")),
    "c.csv": lambda p: write_file(p, rows('{s},"{w}",{t}\n')),
    "d.tsv": lambda p: write_file(p, rows("{s}\t{n}\t{w}\t{t}\n")),
    "e.bio": lambda p: write_file(p, rows("{t}\t{w}\n", "\n")),
    "f.dat": lambda p: write_file(p, rows("{n} {w} {t}\n", "\n")),
    "g.parquet": LISTS.to_parquet,
    "h.csv": lambda p: write_csv(LISTS, p),
    "i.jsonl": lambda p: LISTS.to_json(p, orient="records", lines=True),
}


@pytest.mark.parametrize("name", TAGGED)
def test_tagged_sentences_match_between_training_and_prediction(name):
    TAGGED[name](name)
    model = FakeTrainedModel("tag", name)
    assert (model.records.items, model.records.labels) == (SENTENCES, TAGS)
    assert model.read_inputs(Path(name)).items == SENTENCES
    assert model.read_inputs(write_file("plain.txt", "\n".join(TEXTS))).items == SENTENCES
    assert model.read_inputs(write_file("words.txt", rows("{w}\n", "\n"))).items == SENTENCES


@pytest.mark.parametrize(
    "line",
    [
        "我们 看 书",
        "我们 / 看 / 书",
        "[我们/r 看/v]nt 书/n",
        "我/b 们/e 看/s 书/s",
        "我\tB\n们\tI\n看\tB\n书\tB\n",
    ],
)
def test_word_delimiter_variants_yield_identical_words(line):
    assert (
        read_records("segment", write_file("a.txt", f"{line}\n" * 9)).items
        == [["我们", "看", "书"]] * 9
    )


@pytest.mark.parametrize(
    ("task", "name", "content", "message"),
    [
        ("segment", "a.txt", "我 O\n们 B-X\n\n" * 9, "use --task tag"),
        ("tag", "a.txt", "one two three four five\n" * 9, "sentences without tags"),
        ("tag", "a.txt", "a/X b/Y\n" * 9 + "c/X d\n", "line 10: 'd' has no tag"),
        ("text", "a.docx", "PK", "is a Word document"),
        ("text", "a.zip", "PK", "is an archive.*Unpack it"),
        ("frames", "a.mat", "MATLAB", "is a MATLAB file"),
        ("image", "a.txt", "1 1:0.5 7:1\n", "is a LIBSVM file"),
    ],
    ids=range(7),
)
def test_unreadable_input_raises_descriptive_error(task, name, content, message):
    with pytest.raises(InputError, match=message):
        read_records(task, write_file(name, content))
