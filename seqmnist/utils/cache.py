"""The cache directory, which holds compiled code and converted datasets."""

import os
from pathlib import Path

import platformdirs


def get_cache_directory() -> Path:
    return Path(os.environ.get("SEQMNIST_CACHE") or platformdirs.user_cache_dir("seqmnist"))
