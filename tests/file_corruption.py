"""Seeded corruption of a sample of each file format.

A reader must reject the file with an error that names it, or keep every unaffected record.
"""

import functools
import gzip
import io
import json
import random
import zipfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from seqmnist import InputError
from tests.helpers import encode_idx, read_records, write_file

_INSERTED_BYTES = [bytes([byte]) for byte in b',\t\n" ;\x00\xff#-e9{\r'] + [b"nan"]


@dataclass
class Sample:
    task: str
    content: bytes | str
    max_changed_records: int = 2  # by one edit; 0 if the format has a checksum
    sibling_files: dict = field(default_factory=dict)  # path -> content; never corrupted


def _save_to_bytes(save, *arguments, **options):
    content = io.BytesIO()
    save(content, *arguments, **options)
    return content.getvalue()


def _format_lines(template, rows):
    return "".join(template.format(*row) + "\n" for row in rows)


def _make_ods_file(rows):
    """Return a minimal .ods file with two columns."""
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    table = _format_lines(f"<table:table-row>{cell}{cell}</table:table-row>", rows).replace(
        "\n", ""
    )
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in {
            "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
            "META-INF/manifest.xml": "<manifest:manifest/>",
            "content.xml": f'<table:table table:name="A">{table}</table:table>',
        }.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    return content.getvalue()


def _make_image_samples(rng):
    pixels = rng.integers(256, size=(30, 4, 4), dtype=np.uint8)
    labels = np.arange(30) % 3 + 1
    pixels[:, 0, :2] = pixels[:, 3, 2:] = 0
    table = _save_to_bytes(np.savetxt, np.c_[labels, pixels.reshape(30, -1)], "%d", ",")
    pixel_lists = [
        (label, " ".join(map(str, image.ravel())))
        for label, image in zip(labels, pixels, strict=True)
    ]
    save_image = Image.fromarray(pixels[0]).save
    intact_png = _save_to_bytes(Image.fromarray(pixels[1]).save, "png")
    return {
        "digits.csv": Sample("image", table),
        "digits.csv.gz": Sample("image", gzip.compress(table, mtime=0), 0),
        "listed.csv": Sample("image", "label,pixels\n" + _format_lines("{},{}", pixel_lists)),
        "digits.npz": Sample("image", _save_to_bytes(np.savez, x=pixels, y=labels), 0),
        "digits.npy": Sample("image", _save_to_bytes(np.save, pixels)),
        "images-idx3-ubyte": Sample(
            "image", encode_idx(pixels), 2, {"labels-idx1-ubyte": encode_idx(labels)}
        ),
        "idx/labels-idx1-ubyte": Sample(
            "image", encode_idx(labels), 2, {"idx/images-idx3-ubyte": encode_idx(pixels)}
        ),
        **{
            f"{suffix}/1/a.{suffix}": Sample(
                "image", _save_to_bytes(save_image, suffix), 1, {f"{suffix}/2/a.png": intact_png}
            )
            for suffix in ("png", "jpeg", "gif", "bmp", "tiff", "webp")
        },
    }


def _make_text_samples():
    texts = [(f"k{n % 3}", f"some words, number {n}") for n in range(30)]
    table = pd.DataFrame(texts, columns=["label", "text"])
    unlabeled = _format_lines("{1}", texts)
    quoted = "label,text\n" + _format_lines('{},"{}"', texts)
    return {
        "texts.csv": Sample("text", quoted),
        "utf-16.csv": Sample("text", quoted.encode("utf-16")),
        "cp1252.csv": Sample(
            "text", quoted.replace("some", "l’été a été très réussi").encode("cp1252")
        ),
        "texts.tsv": Sample("text", _format_lines("{1}\t{0}", texts)),
        "texts.json": Sample("text", table.to_json(orient="records", indent=1)),
        "columns.json": Sample("text", table.to_json()),
        "texts.jsonl": Sample("text", table.to_json(orient="records", lines=True)),
        "texts.xlsx": Sample("text", _save_to_bytes(table.to_excel, index=False), 0),
        "texts.xls": Sample("text", (Path(__file__).parent / "data/cases/texts.xls").read_bytes()),
        "texts.ods": Sample("text", _make_ods_file([("label", "text"), *texts]), 0),
        "texts.parquet": Sample("text", table.to_parquet(write_page_checksum=True)),
        "fast.txt": Sample("text", _format_lines("__label__{} {}", texts)),
        "spaced.txt": Sample("text", _format_lines("{0[1]} {1}", texts)),
        "classes/good.txt": Sample("text", unlabeled, 2, {"classes/bad.txt": unlabeled}),
        "documents/good/1.txt": Sample("text", unlabeled, 1, {"documents/bad/1.txt": unlabeled}),
        "apart/labels.txt": Sample(
            "text", _format_lines("{}", texts), 2, {"apart/text.txt": unlabeled}
        ),
        "corpus.txt": Sample("lm", unlabeled),
    }


def _make_sentence_samples():
    words = [
        (n // 5, n % 5 + 1, f"w{n}", f"T{n % 4}", "\n" if n % 5 == 4 else "") for n in range(40)
    ]
    sentences = (list(zip(*words[n : n + 5], strict=True)) for n in range(0, 40, 5))
    rows = [(json.dumps({"tokens": columns[2], "tags": columns[3]}),) for columns in sentences]
    chinese = [("我们", "今天", "学习", chr(0x4E00 + n)) for n in range(20)]
    tagged = "{0[0]} B\n{0[1]} E\n{2[0]} B\n{2[1]} E\n{3} S\n"
    return {
        "tags.conllu": Sample("tag", _format_lines("{1}\t{2}\t_\t{3}\t_\t_\t_\t_\t_\t_{4}", words)),
        "tags.conll": Sample("tag", _format_lines("{2} {3}{4}", words)),
        "tags.csv": Sample("tag", "sentence,word,tag\n" + _format_lines("{0},{2},{3}", words)),
        "tags.jsonl": Sample("tag", _format_lines("{}", rows)),
        "slashes.txt": Sample("tag", "".join(f"{w}/{t}{end or ' '}" for _, _, w, t, end in words)),
        "words.txt": Sample("segment", _format_lines("{} {} {} {}", chinese)),
        "characters.bmes": Sample("segment", _format_lines(tagged, chinese)),
    }


def _make_sequence_samples(rng):
    noise = rng.normal(size=(40, 12)).round(2)
    days = pd.date_range("2030-12-12", periods=40).date
    frames = [(n // 5, days[n], *noise[n, :2], "ab"[n % 2]) for n in range(40)]
    series = [(n % 2, ",".join(map(str, row))) for n, row in enumerate(noise)]
    months = [(2001 + n // 12, 1 + n % 12, noise[n, 0]) for n in range(40)]
    attributes = "".join(f"@attribute t{n} real\n" for n in range(12)) + "@attribute class {0,1}\n"
    by_id = _format_lines("{0};{2};{3};{4}", frames)
    dated = "date,x,y\n" + _format_lines("{1},{2},{3}", frames[:20])
    signals = {
        "signals/raw/b.txt": _save_to_bytes(np.savetxt, -noise, "%.2f"),
        "signals/y.txt": _format_lines("{}", series),
    }
    return {
        "frames.csv": Sample("frames", "sequence,x,y,label\n" + by_id.replace(";", ",")),
        "commas.csv": Sample("frames", "sequence;x;y;label\n" + by_id.replace(".", ",")),
        "spaces.txt": Sample("frames", "sequence x y label\n" + by_id.replace(";", " ")),
        "dated.csv": Sample(
            "frames", "date,x,y,label\n" + _format_lines("{1},{2},{3},{4}", frames[::-1])
        ),
        "frames.npz": Sample(
            "frames", _save_to_bytes(np.savez, x=noise.reshape(40, 6, 2), y=np.arange(40) % 2), 0
        ),
        "rows_TRAIN.csv": Sample("frames", _format_lines("{},{}", series)),
        "rows_TRAIN.arff": Sample(
            "frames", f"{attributes}@data\n" + _format_lines("{1},{0}", series)
        ),
        "series.ts": Sample(
            "frames", "@classLabel true 0 1\n@data\n" + _format_lines("{1}:{0}", series)
        ),
        "signals/raw/a.txt": Sample(
            "frames", _save_to_bytes(np.savetxt, noise, "%.2f"), 2, signals
        ),
        "months.csv": Sample("forecast", _format_lines("{};{};{}", months)),
        "years/2031.csv": Sample(
            "forecast",
            "date,x,y\n" + _format_lines("{1},{2},{3}", frames[20:]),
            2,
            {"years/2030.csv": dated},
        ),
    }


_RNG = np.random.default_rng(0)
SAMPLES = (
    _make_image_samples(_RNG)
    | _make_text_samples()
    | _make_sentence_samples()
    | _make_sequence_samples(_RNG)
)


def _read_records(name, content):
    """Write a sample and count its (item, label) pairs, per step where steps have labels."""
    task = SAMPLES[name].task
    for path, file_content in (SAMPLES[name].sibling_files | {name: content}).items():
        write_file(path, file_content)
    records = read_records(task, Path(name).parts[0])
    items = records.items[..., 0] if task == "image" else records.items  # ignore added channels
    items = [item.tolist() if isinstance(item, np.ndarray) else item for item in items]
    if task == "forecast":
        return Counter(repr(frame) for item in items for frame in item)
    if task in ("segment", "lm") or name.endswith(".npy"):
        return Counter(map(repr, items))
    if records.labels is None:
        raise InputError(f"{records.source} has no labels.")  # as training would say
    pairs = zip(items, records.labels, strict=True)
    if task in ("tag", "frames") and not records.per_sequence:
        pairs = (pair for item, tags in pairs for pair in zip(item, tags, strict=True))
    return Counter(map(repr, pairs))


@functools.cache
def read_intact_sample(name):
    """Return the bytes of a sample, and its records. Writes to the working directory."""
    content = SAMPLES[name].content
    content = content.encode() if isinstance(content, str) else content
    return content, _read_records(name, content)


def read_corrupted_sample(name, seed):
    """Read a corrupted sample in the working directory. Return "refused" or "read", or raise."""
    rng = random.Random(f"{name}{seed}")
    content, expected = read_intact_sample(name)
    offset = rng.randrange(len(content))
    corruption = rng.choice(["flip", "insert", "delete", "truncate"])
    tails = {
        "flip": bytes([content[offset] ^ 1 << rng.randrange(8)]) + content[offset + 1 :],
        "insert": rng.choice(_INSERTED_BYTES) + content[offset:],
        "delete": content[offset + rng.randint(1, 3) :],
        "truncate": b"",
    }
    try:
        actual = _read_records(name, content[:offset] + tails[corruption])
    except InputError as error:
        assert Path(name).parts[0] in str(error), f"{name}, seed {seed}: {error}"
        return "refused"
    changed = actual - expected if corruption == "truncate" else expected - actual
    message = f"{name}, seed {seed}: {corruption} at offset {offset} changed {changed}"
    assert changed.total() <= SAMPLES[name].max_changed_records, message
    return "read"
