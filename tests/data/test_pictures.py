import json

import numpy as np
import pytest
from PIL import Image

import seqmnist
from tests.helpers import load_mnist_test, write_file
from tests.render import STYLES, render_digit


@pytest.mark.parametrize("style", STYLES)
def test_digits_are_classified_in_every_image_style(mnist_run, tmp_path, style):
    digits = load_mnist_test().take(np.arange(30))
    paths = [render_digit(digit, style, tmp_path, n) for n, digit in enumerate(digits.items)]
    answers = seqmnist.load(mnist_run["run"]).predict(paths)
    assert sum(a["label"] == label for a, label in zip(answers, digits.labels, strict=True)) >= 28


def test_mnist_format_digit_is_not_preprocessed_again(mnist_run):
    model, digits = seqmnist.load(mnist_run["run"]), load_mnist_test().items[:50]
    for number, digit in enumerate(digits):
        Image.fromarray(digit[..., 0]).save(write_file(f"d/{number:02}.png", b""))
    np.testing.assert_array_equal(model.read_inputs("d").items, digits)


def test_predict_prints_top_classes_and_writes_plot(run_cli, mnist_run, data_directory):
    arguments = ("predict", "--checkpoint", mnist_run["run"], data_directory / "my7.jpg")
    name, *top = run_cli(*arguments, "--plot", "p.png").stdout.split("\t")
    assert (name, top[0], len(top)) == (str(data_directory / "my7.jpg"), "7", 6)
    assert Image.open("p.png").width > 800
    assert json.loads(run_cli(*arguments, "--json").stdout)[0]["label"] == "7"


def test_blank_corrupt_and_oversized_images_are_rejected(mnist_run):
    model = seqmnist.load(mnist_run["run"])
    Image.new("RGB", (50, 50), "white").save("blank.png")
    Image.new("1", (12_000, 12_000)).save("huge.png")
    write_file("cut.png", b"\x89PNG\r\n")
    for name, cause in (("blank", "blank"), ("huge", "the limit"), ("cut", "as an image")):
        with pytest.raises(seqmnist.InputError, match=f"{name}.png.*{cause}"):
            model.predict(f"{name}.png")
