"""Finding the data files in a directory, and assigning them to splits."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

from seqmnist.data.formats.file_io import UNSUPPORTED_FORMATS, format_name_list, get_suffix
from seqmnist.data.records import Records, SplitLoaders, concatenate_records
from seqmnist.errors import InputError

_SPLIT_PATTERNS = {
    "train": r"train(ing)?",
    "val": r"val|valid|validation|dev|testa",
    "test": r"test(ing|b)?|t10k",
}
# These may also name a class or a whole dataset, so they apply only beside a training split.
_WEAK_SPLIT_PATTERNS = {
    "train": r"train(ing)?(set|data)|trn",
    "val": r"devel(op(ment)?)?|(dev|val|valid|validation)(set|data)|validate",
    "test": r"test(set|data)|tst",
}
_HIDDEN_NAME = re.compile(r"\.|~\$|(__MACOSX|__pycache__|thumbs\.db|desktop\.ini)$", re.IGNORECASE)
_DOCUMENTATION_NAME = re.compile(
    r"(readme|licen[cs]e|copying|contributing|changelog|citation|sample_?submission"
    r"|dataset_infos?)(\..*)?|(.*[\W_\d])?(read_?me|(?-i:LICEN[CS]E))([\W_\d].*)?",
    re.IGNORECASE,
)
_NON_DATA_SUFFIXES = (
    ".md", ".rst", ".html", ".xml", ".log", ".names", ".py", ".ipynb", ".yml", ".png", ".jpg",
    *UNSUPPORTED_FORMATS,
)  # fmt: skip
# The archives that use these formats also ship each split in several others.
_ARCHIVE_SUFFIXES = (".ts", ".conllu")
# Of files that differ only in these suffixes, the earliest suffix is read.
_SUFFIX_PRIORITY = (
    ".parquet", ".csv", ".tsv", ".arff", ".jsonl", ".json", ".xlsx", ".utf8", ".txt",
)  # fmt: skip
type _ReadFunction = Callable[[list[Path]], Records]


def list_entries(directory: Path) -> list[Path]:
    """Return the entries of `directory` that are not hidden, with 2.csv before 10.csv."""
    try:
        paths = [path for path in directory.iterdir() if not _HIDDEN_NAME.match(path.name)]
    except OSError as error:
        raise InputError(f"{directory}: {error.strerror}.") from error
    return sorted(paths, key=_make_natural_sort_key)


def _make_natural_sort_key(path: Path) -> tuple[str, str]:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), path.name), path.name


def list_files(paths: list[Path]) -> list[Path]:
    """Return `paths` with each directory replaced by its files, recursively."""
    groups = (list_files(list_entries(path)) if path.is_dir() else [path] for path in paths)
    return [file for group in groups for file in group]


def select_data_paths(paths: list[Path]) -> list[Path]:
    """Return `paths` without documentation and without copies of a file in another format."""
    paths = [p for p in paths if not _DOCUMENTATION_NAME.fullmatch(p.name) or p.is_dir()]
    paths = [path for path in paths if get_suffix(path) not in _NON_DATA_SUFFIXES] or paths
    archive_paths = {path for path in paths if get_suffix(path) in _ARCHIVE_SUFFIXES}
    archive_splits = {get_split_name(path.name) for path in archive_paths}
    paths = [p for p in paths if p in archive_paths or get_split_name(p.name) not in archive_splits]
    preferred: dict[tuple[Path, str], Path] = {}
    candidates = [path for path in paths if get_suffix(path) in _SUFFIX_PRIORITY]
    for path in sorted(candidates, key=lambda path: _SUFFIX_PRIORITY.index(get_suffix(path))):
        preferred.setdefault((path.parent, get_stem(path)), path)
    copies = set(candidates) - set(preferred.values())
    return [path for path in paths if path not in copies]


def get_stem(path: Path) -> str:
    return Path(re.sub(r"\.gz$", "", path.name, flags=re.IGNORECASE)).stem


def get_split_name(name: str, patterns: dict[str, str] = _SPLIT_PATTERNS) -> str | None:
    """Return the split named by the last such word in `name`, as in ptb.valid.txt."""
    for word in reversed(re.findall(r"t10k|[a-z]+", name.lower())):
        for split, pattern in patterns.items():
            if re.fullmatch(pattern, word):
                return split
    return None


def group_by_split(paths: list[Path]) -> dict[str, list[Path]]:
    """Return {split: paths}. Paths that name no split are training data, if none is named so."""
    splits = {path: get_split_name(path.name) for path in paths}
    weak_patterns = {s: p for s, p in _WEAK_SPLIT_PATTERNS.items() if s not in splits.values()}
    weak_splits = {p: split or get_split_name(p.name, weak_patterns) for p, split in splits.items()}
    if "train" in weak_splits.values() and len(set(weak_splits.values()) - {None}) > 1:
        splits = weak_splits
    groups: dict[str, list[Path]] = {}
    for path, split in splits.items():
        groups.setdefault(split or "all", []).append(path)
    # Shared tasks publish a test file without labels, and later a "gold" file with them.
    gold_files = list_files([p for p in paths if re.search(r"(?i)(?<![a-z])gold(?![a-z])", p.name)])
    for split in groups.keys() & {"val", "test"}:
        if files := [file for file in gold_files if get_split_name(file.name) == split]:
            groups[split] = files
            groups["all"] = [path for path in groups.get("all", ()) if path not in files[0].parents]
    if len(groups) > 1 and (unnamed_paths := groups.pop("all", None)):
        groups.setdefault("train", unnamed_paths)
    return groups


def describe_unread_files(found_paths: list[Path], used_paths: list[Path]) -> list[str]:
    """Return a warning that names the `found_paths` outside `used_paths`, if there are any."""
    used = set(used_paths)
    depth = min((len(path.parts) for path in found_paths), default=1) - 1
    names = [Path(*path.parts[depth:]).as_posix() for path in found_paths if path not in used]
    return [f"not read: {format_name_list(names)}"] if names else []


def open_files(source: str, read: _ReadFunction) -> SplitLoaders:
    """Return a loader for each split in `source`. A split may be many files or a directory."""
    path = require_existing_path(source)
    if not path.is_dir():
        return {"all": functools.partial(read, [path])}
    entries = list_entries(path)
    data_paths = select_data_paths(entries)
    if not any(get_split_name(entry.name) for entry in data_paths):
        if root := _find_nested_root(data_paths):
            loaders = open_files(str(root), read)
            return add_source_warnings(loaders, describe_unread_files(entries, [root]))
        for directory in list(filter(_contains_splits, data_paths)):
            entries = _expand_directory(entries, directory, list_entries(directory))
            data_paths = _expand_directory(
                data_paths, directory, select_data_paths(list_entries(directory))
            )
    if not (groups := group_by_split(data_paths)):
        raise InputError(f"{path} holds no data.")
    loaders = {split: functools.partial(read_paths, paths, read) for split, paths in groups.items()}
    used_paths = [entry for paths in groups.values() for entry in paths]
    for directory in {entry.parent for entry in used_paths} & set(entries):  # such as gold/
        entries = _expand_directory(entries, directory, list_entries(directory))
    return add_source_warnings(loaders, describe_unread_files(entries, used_paths))


def _expand_directory(paths: list[Path], directory: Path, children: list[Path]) -> list[Path]:
    return [path for path in paths if path != directory] + children


def _find_nested_root(paths: list[Path]) -> Path | None:
    """Return the directory among `paths` that holds the whole dataset, as an archive unpacks.

    It is the only entry, or it holds only subdirectories and the other entries are not tables.
    """
    directories = [path for path in paths if path.is_dir()]
    if len(directories) != 1:
        return None
    children = select_data_paths(list_entries(directories[0]))
    has_classes = len(children) > 1 and all(child.is_dir() for child in children)
    has_tables = any(get_suffix(path) in _SUFFIX_PRIORITY[:-1] for path in paths)
    return directories[0] if len(paths) == 1 or (has_classes and not has_tables) else None


def _contains_splits(path: Path) -> bool:
    """Return whether `path` is a directory in which each data entry names a split."""
    entries = select_data_paths(list_entries(path)) if path.is_dir() else []
    splits = group_by_split(entries)
    is_complete = sum(map(len, splits.values())) == len(entries)
    has_names = any(get_split_name(entry.name) for entry in splits.get("train", entries))
    return len(splits) > 1 and is_complete and has_names


def add_source_warnings(loaders: SplitLoaders, warnings: list[str]) -> SplitLoaders:
    """Return `loaders` with `warnings` attached once, to the training split if there is one."""
    split = "train" if "train" in loaders else next(iter(loaders))
    return loaders | {split: lambda: loaders[split]().add_warnings(*warnings)}


def read_paths(paths: list[Path], read: _ReadFunction) -> Records:
    """Read the data files in `paths`, which may include directories."""
    files = list_files(paths)
    if not (data_files := select_data_paths(files)):
        raise InputError(f"{paths[0]} holds no data.")
    return read(data_files).add_warnings(*describe_unread_files(files, data_files))


def read_inputs(path: Path, read: _ReadFunction) -> Records:
    """Read a file or a directory for `predict`. Of several splits, only the test split is read."""
    if not path.is_dir():
        return read([path])
    loaders = open_files(str(path), read)
    if "test" in loaders and len(loaders) > 1:
        return loaders["test"]().add_warnings(f"of {path}, only the test split was read")
    return concatenate_records([load() for load in loaders.values()])


def require_existing_path(source: str) -> Path:
    if source == "mnist":
        raise InputError("this task needs data of its own: give --data FILE or --data DIRECTORY.")
    if source.startswith("tfds:"):
        raise InputError(f"{source}: TensorFlow Datasets serve the image and text tasks only.")
    if not Path(source).exists():
        raise InputError(f"{source} does not exist.")
    return Path(source)
