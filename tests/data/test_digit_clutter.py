"""Digit normalization ignores clutter in a photograph, and preserves every stroke."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

import seqmnist
from seqmnist.data.formats.image_files import read_images
from seqmnist.data.preprocessing.digits import normalize_digit
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from tests.helpers import load_mnist_test
from tests.render import CLUTTER_KINDS, render_ink, render_photograph

SEVEN_ON_DESK = Path(__file__).with_name("seven_desk.jpg")
SEVEN = [[(100, 100), (200, 100), (140, 280)]]
FIVE_WITH_DETACHED_BAR = [
    [(125, 100), (200, 100)],
    [(100, 120), (100, 180), (190, 200), (190, 260), (100, 280)],
]
ZERO = [[(150, 100), (100, 160), (100, 230), (150, 280), (200, 230), (200, 160), (150, 100)]]


def draw_strokes(strokes, stroke_width=6):
    ink = Image.new("L", (300, 400))
    for points in strokes:
        ImageDraw.Draw(ink).line(points, 255, stroke_width, joint="curve")
    return ink


def photograph(ink, clutter_kind=None, seed=0):
    return render_photograph(ink, clutter_kind, np.random.default_rng(seed))


def compute_similarity(image, ink):
    """Return the correlation of the normalized `image` with the normalized clean mask `ink`.

    Centering rounds to whole pixels, so the best of the shifts by up to one pixel is used.
    """
    actual = normalize_digit(image, "actual", remove_clutter=True)
    expected = normalize_digit(ink.convert("RGBA"), "expected")
    return max(
        np.corrcoef(np.roll(actual, shift, (0, 1)).ravel(), expected.ravel())[0, 1]
        for shift in itertools.product((-1, 0, 1), repeat=2)
    )


def test_desk_edge_does_not_change_prediction(mnist_run):
    assert seqmnist.load(mnist_run["run"]).predict(SEVEN_ON_DESK)[0]["label"] == "7"


@pytest.mark.parametrize("clutter_kind", CLUTTER_KINDS)
def test_clutter_is_removed(clutter_kind):
    similarities = []
    for seed, digit in enumerate(load_mnist_test().items[:4]):
        ink = render_ink(digit, np.random.default_rng(seed))
        similarities.append(compute_similarity(photograph(ink, clutter_kind, seed), ink))
    assert min(similarities) > 0.75


@pytest.mark.parametrize("angle", [0, 90, 180, 270])
@pytest.mark.parametrize("is_light_ink", [False, True])
def test_desk_edge_is_removed_on_every_side(angle, is_light_ink):
    ink = draw_strokes(SEVEN)
    image = ImageOps.invert(ink)
    image.paste(60, (0, 330, 300, 400))
    if is_light_ink:
        image = ImageOps.invert(image)
    rotated_image = image.rotate(angle, expand=True).convert("RGBA")
    assert compute_similarity(rotated_image, ink.rotate(angle, expand=True)) > 0.9


@pytest.mark.parametrize("strokes", [SEVEN, FIVE_WITH_DETACHED_BAR, ZERO])
@pytest.mark.parametrize("stroke_width", [4, 16])
@pytest.mark.parametrize("crop", ["tight", "top", "left"])
def test_strokes_along_the_border_are_preserved(strokes, stroke_width, crop):
    ink = draw_strokes(strokes, stroke_width)
    left, top, right, bottom = ink.getbbox()
    boxes = {
        "tight": (left, top, right, bottom),
        "top": (0, top, 300, 400),
        "left": (left, 0, 300, 400),
    }
    assert compute_similarity(photograph(ink.crop(boxes[crop])), ink) > 0.8


def test_tight_crop_that_is_mostly_ink_is_not_inverted():
    ink = draw_strokes(ZERO, stroke_width=44)
    assert compute_similarity(photograph(ink.crop(ink.getbbox())), ink) > 0.9


@pytest.mark.parametrize("clutter_kind", ["edge", "shadow", "specks"])
def test_detached_stroke_is_preserved_amid_clutter(clutter_kind):
    ink = draw_strokes(FIVE_WITH_DETACHED_BAR)
    assert compute_similarity(photograph(ink, clutter_kind), ink) > 0.85


@pytest.mark.parametrize("size", [(1, 1), (2, 300), (300, 9), (9, 9), (50, 50)])
def test_blank_image_of_any_size_is_rejected(size):
    with pytest.raises(seqmnist.InputError, match="blank"):
        normalize_digit(Image.new("RGBA", size, "white"), "blank.png", remove_clutter=True)


def test_noisy_photograph_of_blank_paper_is_rejected():
    with pytest.raises(seqmnist.InputError, match="blank"):
        normalize_digit(photograph(draw_strokes([])), "blank.jpg", remove_clutter=True)


def test_stored_encoding_without_the_key_keeps_its_pixels():
    stored = {"labels": [], "steps": 28, "transforms": [], "centred_digits": True}
    old_encoding = Preprocessor.from_json(stored)
    new_encoding = dataclasses.replace(old_encoding, removes_clutter=True)
    old_pixels = read_images([SEVEN_ON_DESK], None, old_encoding)
    new_pixels = read_images([SEVEN_ON_DESK], None, new_encoding)
    assert old_pixels.sum() == 22890  # the value that format 2 fingerprints depend on
    assert new_pixels.sum() != old_pixels.sum()
