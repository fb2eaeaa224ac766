"""MNIST digits as people would hand them over: drawn, scanned or photographed."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

STYLES = ("scan", "light ink", "transparent", "rotated", "photograph", "thin pen", "inverted 28")
CLUTTER_KINDS = ("edge", "corner", "sheet", "shadow", "ruled", "grid", "line", "specks", "mixed")


def render_digit(digit, style, folder, number):
    rng = np.random.default_rng(number)
    size = int(rng.integers(60, 300))
    mask = Image.fromarray(digit[..., 0]).resize((size, size), Image.Resampling.BICUBIC)
    if style == "thin pen":
        mask = _skeleton(digit[..., 0], size := 280)
    width, height = (int(size * rng.uniform(1.1, 2.5)) for _ in "xy")
    ink = Image.new("L", (width, height))
    ink.paste(mask, (int(rng.integers(width - size)), int(rng.integers(height - size))))
    pen = tuple(map(int, rng.integers(0, 90, 3)))
    paper, pen = ((20, 30, 25), (240, 240, 200)) if style == "light ink" else ((250, 248, 240), pen)
    image = Image.composite(Image.new("RGB", ink.size, pen), Image.new("RGB", ink.size, paper), ink)
    path = folder / f"{number}.{'jpg' if style in ('rotated', 'photograph') else 'png'}"
    exif = Image.Exif()
    if style == "transparent":
        image = Image.new("RGB", ink.size, pen)
        image.putalpha(ink)
    elif style == "rotated":
        image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
    elif style == "photograph":
        light = (
            np.linspace(0.5, 0.9, width)[None, :, None] * np.linspace(1, 0.8, height)[:, None, None]
        )
        seen = np.asarray(image.filter(ImageFilter.GaussianBlur(1))) * light
        image = Image.fromarray((seen + rng.normal(0, 6, seen.shape)).clip(0, 255).astype(np.uint8))
    elif style == "inverted 28":
        image = Image.fromarray(255 - digit[..., 0])
    image.save(path, exif=exif, compress_level=1)
    return path


def _skeleton(digit, size):
    """The ridge of the strokes, a few pixels wide."""
    from scipy import ndimage

    large = np.asarray(Image.fromarray(digit).resize((size, size), Image.Resampling.BICUBIC))
    depth = ndimage.gaussian_filter(ndimage.distance_transform_edt(large > 80), 2)
    return Image.fromarray(((ndimage.laplace(depth) < -0.2) & (depth > 2)).astype(np.uint8) * 255)


def render_ink(digit, rng):
    """Return a mask of `digit` near the center of 300x400 pixels, with a thin or a thick pen."""
    size = int(rng.integers(110, 220))
    is_thin = rng.random() < 0.5
    strokes = _skeleton(digit[..., 0], 280) if is_thin else Image.fromarray(digit[..., 0])
    ink = Image.new("L", (300, 400))
    position = (np.array(ink.size) - size) // 2 + rng.integers(-15, 16, 2)
    ink.paste(strokes.resize((size, size), Image.Resampling.BICUBIC), tuple(map(int, position)))
    return ink


def render_photograph(ink, clutter_kind, rng):
    """Return an RGBA photograph of the mask `ink`, with one of `CLUTTER_KINDS` or None."""
    width, height = ink.size
    y, x = np.mgrid[:height, :width]
    coverage = np.asarray(ink)[..., None] / 255
    is_ink = coverage[..., 0] > 0.1
    paper_color = rng.uniform(215, 250, 3)
    pen_color = rng.uniform(0, 80, 3)
    kinds = ("edge", "shadow", "ruled", "specks") if clutter_kind == "mixed" else (clutter_kind,)
    angle = rng.integers(4) * np.pi / 2 + rng.uniform(-0.25, 0.25)

    def project(direction):
        return x * np.cos(direction) + y * np.sin(direction)

    def blend(pixels, color, opacity):
        return pixels + (color - pixels) * np.clip(opacity, 0, 1)[..., None]

    pixels = np.full((height, width, 3), paper_color)
    line_direction_count = {"ruled": 1, "mixed": 1, "line": 1, "grid": 2}.get(clutter_kind, 0)
    line_color = paper_color - rng.uniform(50, 150) * np.array([1, 0.9, 0.6])
    for index in range(line_direction_count):
        spacing = 2000 if clutter_kind == "line" else rng.uniform(30, 70)
        positions = project(angle + index * np.pi / 2)
        offsets = positions - positions[is_ink].mean() + rng.uniform(-60, 60)
        distances = np.abs((offsets + spacing / 2) % spacing - spacing / 2)
        pixels = blend(pixels, line_color, rng.uniform(1.2, 2) - distances)
    if "specks" in kinds:
        specks = Image.new("L", ink.size)
        for center in rng.uniform(0, ink.size, (15, 2)):
            ImageDraw.Draw(specks).circle(tuple(center), rng.uniform(1, 4), fill=255)
        pixels = blend(pixels, pen_color, np.asarray(specks) / 255)
    pixels = blend(pixels, pen_color, coverage[..., 0])

    desk_color = rng.uniform(20, 170) * np.array([1, 0.75, 0.55]) + rng.normal(0, 6, (height, 1, 1))
    for index in range({"edge": 1, "mixed": 1, "corner": 2, "sheet": 4}.get(clutter_kind, 0)):
        positions = project(angle + index * np.pi / 2)
        edge_position = rng.uniform(positions[is_ink].max() + 12, positions.max() - 5)
        pixels = blend(pixels, desk_color, positions - edge_position)
    if "shadow" in kinds:
        positions = project(rng.uniform(0, 2 * np.pi))
        offsets = positions - np.quantile(positions, rng.uniform(0.4, 0.9))
        pixels = blend(pixels, pixels * rng.uniform(0.45, 0.75), offsets / rng.uniform(2, 40))
    pixels = pixels * (1 - 0.2 * x / width)[..., None] + rng.normal(0, 4, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGBA")
