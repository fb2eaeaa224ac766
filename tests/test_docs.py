"""Checks the manual, and runs each page's code blocks in order, on 300 digits and for 2 steps."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from seqmnist.config import merge_settings
from seqmnist.data.datasets import image_dataset
from seqmnist.data.formats import tfds
from seqmnist.experiments.sweep import executors, runner
from seqmnist.training import config_resolution
from tests.helpers import REPOSITORY_ROOT, encode_idx, load_mnist_test, write_file
from tests.integrations.test_tf1_import import save_tf1_checkpoint

README_PATH = REPOSITORY_ROOT / "README.md"
MANUAL_PAGES = sorted((REPOSITORY_ROOT / "docs").glob("*.md"))
ALL_PAGES = [README_PATH, *MANUAL_PAGES]
CODE_BLOCK_PATTERN = re.compile(r"^```(sh|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES_WITH_CODE = [page for page in ALL_PAGES if CODE_BLOCK_PATTERN.search(page.read_text("utf-8"))]
IMAGE_COUNT = 300


class InProcessExecutor:
    """Runs sweep jobs on one thread. The process and Dask executors are tested separately."""

    def __init__(self, _worker_count_or_scheduler):
        self._thread_pool = ThreadPoolExecutor(1)

    def submit(self, job, dataset):
        return self._thread_pool.submit(executors.run_job, job, dataset)

    def close(self):
        self._thread_pool.shutdown()


@pytest.fixture
def small_datasets(monkeypatch, tmp_path):
    """Replace MNIST and all TFDS datasets with `IMAGE_COUNT` digits, and copy `examples/`."""
    mnist_test = load_mnist_test()
    images = mnist_test.items[:IMAGE_COUNT, :, :, 0]
    labels = np.array(mnist_test.labels[:IMAGE_COUNT], int)
    for split in ("train", "t10k"):
        write_file(f"mnist/{split}-images-idx3-ubyte", encode_idx(images))
        write_file(f"mnist/{split}-labels-idx1-ubyte", encode_idx(labels))
    monkeypatch.setattr(image_dataset, "MNIST_DIRECTORY", tmp_path / "mnist")

    def write_fake_tfds_cache(*arguments):
        cache_path = arguments[-1]
        np.savez(cache_path, x_train=images, y_train=labels)

    (tmp_path / "tfds").mkdir()
    monkeypatch.setattr(tfds, "get_cache_directory", lambda: tmp_path)
    monkeypatch.setattr(tfds, "_convert_dataset", write_fake_tfds_cache)
    shutil.copytree(REPOSITORY_ROOT / "examples", "examples")


@pytest.fixture
def short_training(monkeypatch):
    """Limit every run to 2 steps, and run sweeps in this process."""

    def merge_with_step_limit(*sources):
        return merge_settings(*sources, {"steps": 2})

    monkeypatch.setattr(config_resolution, "merge_settings", merge_with_step_limit)
    monkeypatch.setattr(runner, "ProcessExecutor", InProcessExecutor)
    monkeypatch.setattr(runner, "DaskExecutor", InProcessExecutor)


def run_shell_block(block, run_cli):
    """Run each command of `block`, with one seed per sweep. Skip installation commands."""
    script = re.sub(r"--seeds \d+", "--seeds 1", block.replace("\\\n", ""))
    for line in script.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "seqmnist":
            run_cli(*arguments)
        elif program == "python":
            subprocess.run([sys.executable, *arguments], check=True)
        else:
            assert " install -c constraints.txt " in line, line  # .ci/run installs this way


@pytest.mark.usefixtures("small_datasets", "short_training")
@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_code_blocks_run(page, run_cli):
    page_text = page.read_text("utf-8")
    if "old/model.ckpt" in page_text:
        save_tf1_checkpoint([8])
    namespace = {}
    for language, block in CODE_BLOCK_PATTERN.findall(page_text):
        if language == "python":
            exec(block, namespace)
        else:
            run_shell_block(block, run_cli)


def test_readme_test_command_matches_ci():
    command = re.search(r"&& (\.venv/bin/pytest.*)", README_PATH.read_text("utf-8"))[1]
    assert command in (REPOSITORY_ROOT / ".ci/run").read_text()


def test_reference_is_up_to_date():
    generator = runpy.run_path(str(REPOSITORY_ROOT / "docs/make_reference.py"))
    expected = generator["render_reference"]()
    actual = (REPOSITORY_ROOT / "docs/reference.md").read_text("utf-8")
    assert actual == expected, "run docs/make_reference.py"


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [*ALL_PAGES, REPOSITORY_ROOT / "CHANGELOG.md"], ids=lambda p: p.name
)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def test_readme_links_to_every_page():
    readme = README_PATH.read_text("utf-8")
    unlisted_pages = [page.name for page in MANUAL_PAGES if f"docs/{page.name}" not in readme]
    assert not unlisted_pages
