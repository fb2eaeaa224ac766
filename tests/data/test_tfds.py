import shutil
import socket
import subprocess
import sys

import pytest

import seqmnist
from seqmnist.data.datasets.image_dataset import MNIST_DIRECTORY
from seqmnist.training.plan import load_dataset_splits
from tests.helpers import read_records

BUILDER = """
import tensorflow_datasets as tfds

class TinyReviews(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        mood = tfds.features.ClassLabel(names=["bad", "good"])
        features = {"review": tfds.features.Text(), "mood": mood}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, _):
        return {"train": self._generate_examples(40), "test": self._generate_examples(6)}

    def _generate_examples(self, count):
        for n in range(count):
            yield n, {"review": f"{['dull', '好'][n % 2]} film {n}", "mood": n % 2}

offline = tfds.download.DownloadConfig(try_download_gcs=False)
TinyReviews().download_and_prepare(download_config=offline)
"""


@pytest.fixture(autouse=True)
def silent_server(tmp_path, monkeypatch):
    """Every download goes to a proxy on loopback, which accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.getsockname()[1]}")
            monkeypatch.delenv(name.upper(), raising=False)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
        monkeypatch.setenv("SEQMNIST_CACHE", str(tmp_path / "cache"))
        server.setblocking(False)
        yield server


def test_tfds_mnist_prepares_offline_matches_bundled_mnist_and_is_cached(tmp_path, silent_server):
    shutil.copytree(MNIST_DIRECTORY, tmp_path / "tfds/downloads/manual")
    expected = load_dataset_splits({}).fingerprints
    assert load_dataset_splits({"data": "tfds:mnist"}).fingerprints == expected
    shutil.rmtree(tmp_path / "tfds")
    assert load_dataset_splits({"data": "tfds:mnist"}).fingerprints == expected
    with pytest.raises(BlockingIOError):
        connection, _ = silent_server.accept()
        connection.settimeout(1)
        pytest.fail(f"something connected, and sent {connection.recv(200)!r}")


def test_download_timeout_error_explains_manual_download(silent_server):
    with pytest.raises(seqmnist.SeqmnistError, match="Put its original files in .*manual"):
        read_records("image", "tfds:fashion_mnist", "train")
    silent_server.accept()[0].close()


def test_custom_text_dataset_is_read(tmp_path):
    (tmp_path / "tiny_reviews.py").write_text(BUILDER)
    subprocess.run([sys.executable, "tiny_reviews.py"], check=True, capture_output=True)
    records = read_records("text", "tfds:tiny_reviews", "test")
    assert len(records) == 6
    assert ("好 film 1", "good") in zip(records.items, records.labels, strict=True)
    with pytest.raises(seqmnist.InputError, match="--task"):
        read_records("image", "tfds:tiny_reviews", "test")
