import gzip
import io
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from seqmnist import InputError
from seqmnist.config.presets import collect_settings
from seqmnist.data.formats import file_io
from seqmnist.data.splits import sort_by_content
from seqmnist.training.plan import make_plan
from tests.helpers import encode_idx, load_mnist_test, read_records, write_file

X, Y = load_mnist_test().items[:40], np.array(load_mnist_test().labels[:40], int)
FLAT = X.reshape(40, -1)
NAMES = [f"pixel{n}" for n in range(784)]


def table(separator=",", header=None, last=False, scale=False, index=False):
    rows = [[f"{v / 255:.5f}" if scale else str(v) for v in row] for row in FLAT.tolist()]
    rows = [[*row, str(y)] if last else [str(y), *row] for row, y in zip(rows, Y, strict=True)]
    rows = [[str(n)] * index + row for n, row in enumerate(rows)]
    return "".join(separator.join(row) + "\n" for row in ([header] if header else []) + rows)


def saved(save, *arrays, **named):
    content = io.BytesIO()
    save(content, *arrays, **named)
    return content.getvalue()


TABLES = {
    "plain": table(),
    "label last": table(last=True),
    "header": table(header=["Label", *NAMES]),
    "unfamiliar header": table(header=[*NAMES, "answer"], last=True),
    "tabs": table("\t"),
    "spaces": table(" "),
    "comma and space": table(", "),
    "0-1": table(scale=True),
    "decimal commas": table(";", scale=True).replace(".", ","),
    "mark and CRLF": "\ufeff" + table().replace("\n", "\r\n"),
    "utf-16": table("\t").encode("utf-16"),
    "title": "My digits\n\n" + table(header=["label", *NAMES]),
    "padded title": "My digits" + "," * 784 + "\n" + table(header=["label", *NAMES]),
    "empty rows": table().replace("\n", "\n\n" + "," * 784 + "\n", 3),
    "trailing separator": table().replace("\n", ",\n"),
    "quoted": '"' + table('","').replace("\n", '"\n"')[:-1],
    "pandas index": table(header=["", "label", *NAMES], index=True),
    "pandas numbers": table(header=["", *map(str, range(785))], index=True),
    "index without header": table(index=True),
    "savetxt": saved(np.savetxt, np.column_stack([Y, FLAT])),
    "-1 to 1": saved(np.savetxt, np.column_stack([Y, FLAT / 127.5 - 1])),
    "gzip": gzip.compress(table().encode()),
}
ARCHIVES = {
    "keras": {"x_train": X[..., 0], "y_train": Y},
    "one pair": {"x_test": FLAT, "y_test": Y[:, None]},
    "one-hot floats": {"X": FLAT / 255, "Y": np.eye(10)[Y]},
    "channels first": {"images": X.transpose(0, 3, 1, 2), "labels": Y.astype(float)},
}


def assert_same_digits(records):
    ours, theirs = sort_by_content(records), sort_by_content(load_mnist_test().take(np.arange(40)))
    np.testing.assert_array_equal(ours.items, theirs.items)
    assert ours.labels == theirs.labels


@pytest.mark.parametrize("form", TABLES)
def test_csv_variants_yield_identical_images(form):
    assert_same_digits(read_records("image", write_file("a.csv", TABLES[form])))


@pytest.mark.parametrize("form", ARCHIVES)
def test_npz_variants_yield_identical_images(form):
    path = write_file("a.npz", saved(np.savez, **ARCHIVES[form]))
    assert_same_digits(
        read_records("image", path, {"keras": "train", "one pair": "test"}.get(form, "all"))
    )


@pytest.mark.parametrize(("mark", "ending"), [("-", ""), (".", ""), ("-", ".gz")])
def test_idx_reader_accepts_file_name_variants(mark, ending):
    write_file(f"d/train-images{mark}idx3-ubyte{ending}", encode_idx(X[..., 0], bool(ending)))
    write_file(f"d/train-labels{mark}idx1-ubyte{ending}", encode_idx(Y, bool(ending)))
    assert_same_digits(read_records("image", "d", "train"))


def test_class_directory_reader_ignores_unrelated_files():
    for number, (image, label) in enumerate(zip(X, Y, strict=True)):
        path = write_file(f"d/{label}/{number}.PNG", b"")
        Image.fromarray(image[..., 0]).convert("RGB" if number % 2 else "L").save(path)
    for stray in (".DS_Store", "7/Thumbs.db", "7/._0.PNG", "7/notes.txt", "__MACOSX/7/0.png"):
        write_file(f"d/{stray}", "x")
    assert_same_digits(read_records("image", "d"))


def test_rgb_images_of_mixed_sizes_train_and_match_classes_by_name(run_cli):
    for split in ("train", "test"):
        for name, colour in (("ripe", "red"), ("raw", "green")):
            for n in range(6):
                Image.new("RGB", (12 + n, 9), colour).save(
                    write_file(f"d/{split}/{name}/{n}.jpg", b"")
                )
    assert "--image-shape" in run_cli("train", "--data", "d", exit_code=2).stderr
    result = run_cli("train", "--data", "d", "--image-shape", "6x8x3", "--hidden", 8, "--steps", 60)
    assert "accuracy 100.00% of 12" in result.stdout
    assert run_cli("predict", "d/test/ripe/0.jpg").stdout.split("\t")[1] == "ripe"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table().replace("\n1,0,", "\n1,", 1), r"line 3: 784 fields where the other rows have 785"),
        (table().replace("\n1,0,0,0", "\n1,0,0,x", 1), r"line 3: column 4 holds 'x'"),
        (table().replace("\n1,0,0,0", "\n1,0,0,", 1), r"line 3: column 4 is empty"),
        (table().replace("\n1,0,0,0", "\n1,0,0,nan", 1), r"line 3: column 4 holds 'nan'"),
        (table().replace("\n1,0,0,0", "\n1,0,0,300", 1), r"line 3: values run from 0 to 300"),
        (table()[2:], r"line 1: 784 fields"),
        ("1,2,3,4,5,6,7\n" * 5, "--image-shape"),
        ("1,9,9,9,2\n2,9,9,9,1\n", "--label-column first"),
        ("", "is empty"),
        (bytes(range(256)) * 3, "is not text"),
        (gzip.compress(table().encode())[:-20], "truncated"),
    ],
    ids=range(11),
)
def test_invalid_table_error_names_location(content, message):
    with pytest.raises(InputError, match=f"a.csv.*{message}"):
        read_records("image", write_file("a.csv", content))


def test_idx_header_larger_than_file_is_rejected():
    write_file("d/train-images-idx3-ubyte", struct.pack(">4I", 2051, 2**31, 28, 28) + bytes(784))
    with pytest.raises(InputError, match="promises 2,147,483,648 x 28 x 28"):
        read_records("image", "d", "train")


def test_decompressed_size_above_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(file_io, "MAX_BYTES", 100_000)
    monkeypatch.setattr(file_io, "_UNMEASURED_GZIP_BYTES", 1000)
    big = np.zeros((200, 784), np.uint8)
    for name, content in (
        ("a.csv.gz", gzip.compress(big)),
        ("a.npz", saved(np.savez_compressed, x=big)),
    ):
        with pytest.raises(InputError, match="the limit"):
            read_records("image", write_file(name, content))


def test_pickled_arrays_are_rejected():
    path = write_file("a.npz", saved(np.savez, x=np.array([[1], [1, 2]], object), y=Y))
    with pytest.raises(InputError, match="cannot be read"):
        read_records("image", path)


def test_split_is_independent_of_row_order():
    lines = table().splitlines(keepends=True)
    paths = write_file("a.csv", "".join(lines)), write_file("b.csv", "".join(sorted(lines)))
    first, second = (make_plan(collect_settings({"data": path})) for path in paths)
    assert first.fingerprints == second.fingerprints
    np.testing.assert_array_equal(*(p.splits["train"].examples.inputs for p in (first, second)))


def test_kaggle_directory_trains_without_test_split():
    write_file("k/train.csv", table(header=["label", *NAMES]))
    write_file("k/test.csv", saved(np.savetxt, FLAT, fmt="%d", delimiter=","))
    write_file("k/sample_submission.csv", "ImageId,Label\n1,0\n")
    plan = make_plan(collect_settings({"data": "k"}))
    assert list(plan.splits) == ["train", "val"]
    assert any("has no labels" in note for note in plan.warnings)


def test_public_csv_digits_match_bundled_mnist(corpora_directory):
    records = read_records("image", Path(corpora_directory, "images"), "test")
    np.testing.assert_array_equal(records.items, X[:10])
    assert records.labels == load_mnist_test().labels[:10]


def test_numbered_pixel_columns_are_sorted_numerically():
    rows = np.array([line.split(",") for line in TABLES["header"].splitlines()])
    sorted_as_text = rows[:, np.argsort(rows[0])]
    assert_same_digits(
        read_records("image", write_file("a.csv", "\n".join(map(",".join, sorted_as_text))))
    )


def test_reader_enters_single_subdirectory_and_does_not_mix_idx_datasets():
    for prefix in ("letters", "digits"):
        write_file(f"d/raw/{prefix}-train-images-idx3-ubyte", encode_idx(X[..., 0]))
        write_file(f"d/raw/{prefix}-train-labels-idx1-ubyte", encode_idx(Y))
        if prefix == "letters":
            assert_same_digits(read_records("image", "d", "train"))
    with pytest.raises(InputError, match="several IDX sets"):
        read_records("image", "d", "train")


@pytest.mark.parametrize(
    ("ending", "deepen"),
    [
        ("png", lambda x: x.astype(np.uint16)),
        ("png", lambda x: x.astype(np.uint16) * 257),
        ("png", lambda x: x.astype(np.uint16) * 16),
        ("tif", lambda x: x.astype(np.int32)),
        ("tif", lambda x: x.astype(np.float32) / 255),
        ("tif", lambda x: x.astype(np.float32)),
        ("tga", lambda x: x),
        ("jp2", lambda x: x),
    ],
)
def test_image_scaling_depends_on_values_in_every_format(ending, deepen):
    images = np.stack([X[0, ..., 0], X[1, ..., 0] // 8])  # the dark one must stay dark
    for label, image in enumerate(images):
        Image.fromarray(deepen(image)).save(write_file(f"d/{label}/a.{ending}", b""))
    np.testing.assert_array_equal(read_records("image", "d").items[..., 0], images)


def test_unreadable_image_files_are_reported():
    for name, form in (("a/1.jfif", "jpeg"), ("b/1.webp", "webp")):
        Image.new("L", (4, 4)).save(write_file(f"d/{name}", b""), form)
    write_file("d/a/2.heic", b"ftypheic")
    records = read_records("image", "d")
    assert records.labels == ["a", "b"] and records.warnings == ("not read: 2.heic",)


def test_emnist_images_are_transposed():
    swapped = X[..., 0].transpose(0, 2, 1)
    write_file("d/emnist-digits-train-images-idx3-ubyte", encode_idx(swapped))
    write_file("d/emnist-digits-train-labels-idx1-ubyte", encode_idx(Y))
    np.savetxt("emnist-digits.csv", np.c_[Y, swapped.reshape(40, -1)], "%d", ",")
    assert_same_digits(read_records("image", "d", "train"))
    assert_same_digits(read_records("image", "emnist-digits.csv"))


def test_single_npz_in_directory_keeps_its_splits():
    write_file(
        "d/a.npz", saved(np.savez, x_train=X[:9], y_train=Y[:9], x_test=X, y_test=Y, extra=Y)
    )
    assert_same_digits(read_records("image", "d", "test"))
    assert read_records("image", "d", "train").warnings == ("not read: array extra",)


def test_class_directories_with_reserved_names_are_read():
    names = ["_other", "desktop", "license", "train"]
    for name in names:
        Image.new("L", (4, 4)).save(write_file(f"d/{name}/a.png", b""))
    assert read_records("image", "d").labels == names
