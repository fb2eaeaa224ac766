"""Write small synthetic datasets for every task, so that the manual's commands run as written.

    python examples/make_data.py [DIRECTORY]

The sentences come from templates, and their labels from the templates' slots. They show the file
formats; scores on them say nothing about real data. The digits are MNIST's.
"""

import csv
import datetime
import gzip
import random
import sys
from importlib import resources
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

WORDS_BY_TAG = {
    "DET": ["the", "a", "every", "this"],
    "ADJ": ["quiet", "green", "early", "small", "heavy", "bright"],
    "NOUN": ["river", "train", "garden", "letter", "window", "market", "film", "book"],
    "VERB": ["follows", "passes", "opens", "finds", "crosses", "hides"],
    "ADV": ["slowly", "often", "quietly", "again"],
}
TAG_TEMPLATES = [
    "DET NOUN VERB DET NOUN",
    "DET ADJ NOUN ADV VERB DET NOUN",
    "DET NOUN VERB DET ADJ NOUN ADV",
]
ADJECTIVES_BY_LABEL = {
    "good": ["fine", "moving", "clever", "warm"],
    "bad": ["dull", "muddled", "tiring", "flat"],
}
CHINESE_WORDS_BY_POSITION = [
    ["我", "我们", "他们", "老师", "学生", "朋友"],
    ["今天", "明天", "常常", "也", "都"],
    ["喜欢", "学习", "看", "研究", "讨论"],
    ["数学", "电影", "书", "计算机", "中文", "神经", "音乐"],
    ["。", "！"],
]


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def sample_tagged_sentence(rng):
    """Return a list of (word, tag) pairs."""
    return [(rng.choice(WORDS_BY_TAG[tag]), tag) for tag in rng.choice(TAG_TEMPLATES).split()]


def sample_review(rng):
    """Return (label, text)."""
    label = rng.choice(list(ADJECTIVES_BY_LABEL))
    scene = " ".join(word for word, _ in sample_tagged_sentence(rng))
    return label, f"A {rng.choice(ADJECTIVES_BY_LABEL[label])} film, in which {scene}."


def generate_motion_rows(rng, sequence_id):
    """Yield (sequence_id, dx, dy, label) for a point that is at rest or in motion."""
    for _ in range(rng.randint(2, 4)):
        phase = rng.choice(["rest", "move"])
        for _ in range(rng.randint(3, 8)):
            speed = 1.0 if phase == "move" else 0.0
            dx = rng.gauss(speed, 0.3)
            dy = rng.gauss(-speed, 0.3)
            yield sequence_id, round(dx, 3), round(dy, 3), phase


def generate_tank_rows(rng, sequence_id):
    """Yield (sequence_id, inflow, level), where the level is a leaky integral of the inflow."""
    level = 0.0
    for _ in range(40):
        inflow = round(rng.uniform(0, 2), 3)
        level = 0.8 * level + inflow
        yield sequence_id, inflow, round(level, 3)


def generate_sales_rows(rng):
    """Yield two years of (date, sales), with weekly seasonality, a linear trend and noise."""
    weekday_offsets = [0, -4, -2, 3, 14, 30, -18]
    for index in range(730):
        day = datetime.date(2023, 1, 1) + datetime.timedelta(index)
        yield day, round(100 + 0.05 * index + weekday_offsets[day.weekday()] + rng.gauss(0, 4), 1)


def write_digits(output_directory, count):
    mnist = resources.files("seqmnist.data") / "mnist"
    pixels = gzip.decompress((mnist / "train-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((mnist / "train-labels-idx1-ubyte.gz").read_bytes())[8:]
    images = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 784)
    header = [f"pixel{index}" for index in range(784)]
    rows = ([labels[index], *images[index].tolist()] for index in range(count))
    write_csv(output_directory / "digits.csv", [["label", *header], *rows])
    write_csv(output_directory / "unlabelled.csv", [header, *images[count : count + 20].tolist()])
    seven = Image.new("RGB", (400, 300), "ivory")
    ImageDraw.Draw(seven).line([(200, 70), (310, 64), (245, 240)], "navy", 7, joint="curve")
    seven.save(output_directory / "my7.jpg")


def main(output_directory, count=300):
    rng = random.Random(0)
    output_directory.mkdir(parents=True, exist_ok=True)
    write_digits(output_directory, count)
    write_csv(
        output_directory / "reviews.csv",
        [["label", "text"], *(sample_review(rng) for _ in range(count))],
    )
    frames = (row for sequence_id in range(count) for row in generate_motion_rows(rng, sequence_id))
    write_csv(output_directory / "motion.csv", [["sequence", "dx", "dy", "label"], *frames])
    sentences = [sample_tagged_sentence(rng) for _ in range(count)]
    texts = {
        "tagged.conll": (
            "".join(f"{word}\t{tag}\n" for word, tag in sentence) for sentence in sentences
        ),
        "story.txt": (" ".join(word for word, _ in sentence) for sentence in sentences),
        "chinese.txt": (" ".join(map(rng.choice, CHINESE_WORDS_BY_POSITION)) for _ in range(count)),
    }
    for name, lines in texts.items():
        (output_directory / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    levels = (row for sequence_id in range(60) for row in generate_tank_rows(rng, sequence_id))
    write_csv(output_directory / "tank.csv", [["sequence", "inflow", "level"], *levels])
    write_csv(output_directory / "sales.csv", [["date", "sales"], *generate_sales_rows(rng)])


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "data"))
