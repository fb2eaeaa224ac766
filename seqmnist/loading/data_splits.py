"""Reading the train, validation and test splits, for a new run or as a checkpoint had them."""

import contextlib
import dataclasses
import functools
import re
from pathlib import Path

import numpy as np

from seqmnist.data import splits
from seqmnist.data.formats import directories
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.read_spec import ReadSpec
from seqmnist.data.records import Records, SplitLoaders, concatenate_records
from seqmnist.errors import InputError
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.storage.private_paths import is_redacted
from seqmnist.storage.version import FORMAT_VERSION
from seqmnist.tasks import make_task
from seqmnist.tasks.base import Task

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}
type OverlapMask = np.ndarray | None  # for each sequence, whether it was trained on; None if none
_DOCUMENTATION_FILE = re.compile(r"(readme|licen[cs]e)(\..*)?", re.IGNORECASE)


class _DataMismatchError(InputError):
    """The data does not match a checkpoint's fingerprint or split assignment."""


class SplitReader:
    """Lazily reads the splits that `task.config` names.

    All data is read to match `reference_preprocessor`. If that is None, the training data is read
    unchanged, and the other splits are read to match the training data.
    """

    def __init__(self, task: Task, reference_preprocessor: Preprocessor | None) -> None:
        self._task = task
        self._config = task.config
        self._reference_preprocessor = reference_preprocessor

    def get_split(self, split: str) -> Records | None:
        """Return the records of `split`. The result is None only if there is no test data."""
        if split == "train":
            return self._train_records
        if source := getattr(self._config, f"{split}_data"):
            return load_split(self._open_evaluation_source(source), split, source)
        if split in self._loaders:
            return self._open_evaluation_source(self._config.data)[split]()
        return self._derived_splits.get(split)

    @functools.cached_property
    def split_assignment(self) -> str:
        """The held-out examples, or "" if the validation data is given or split by position."""
        if "val" in self._explicit_splits:
            return ""
        if self._task.splitter.uses_positional_split(self._unsplit_records):
            return ""
        return self._choose_split_assignment(self._unsplit_records)

    def make_read_spec(self, records_by_split: dict[str, Records]) -> ReadSpec:
        """Return how those of `records_by_split` that have their own data were read."""
        file_specs = {
            split: records.file_specs
            for split, records in records_by_split.items()
            if split == "train" or split in self._explicit_splits
        }
        return ReadSpec.from_file_specs(self._config, file_specs)

    def get_refit_records(self) -> Records | None:
        """Return the training and held-out records together, if the task refits on them."""
        train = self._train_records
        validation = self._derived_splits.get("val")
        if not validation or self._config.train_size:
            return None
        if not self._task.splitter.needs_refit(train, validation):
            return None
        return dataclasses.replace(concatenate_records([train, validation]), source=train.source)

    def find_overlap(self, records: Records, include_validation: bool) -> OverlapMask:
        """Mark the `records` that occur in the training data.

        With `include_validation`, held-out examples also count, since they selected the model.
        """
        mask = self._task.splitter.find_training_overlap(self._train_records, records)
        if include_validation and "val" in self._derived_splits:
            mask |= self._task.splitter.find_training_overlap(self._derived_splits["val"], records)
        return mask if mask.any() else None

    def _open_source(self, source: str, reference: Preprocessor | None) -> SplitLoaders:
        return self._task.open_source(source, reference)

    def _open_evaluation_source(self, source: str) -> SplitLoaders:
        reference = self._reference_preprocessor
        if not reference:
            reference = self._task.make_reference_preprocessor(self._train_records)
        return self._open_source(source, reference)

    def _get_training_reference(self) -> Preprocessor | None:
        """Return the preprocessor that the training data is read to match."""
        return self._reference_preprocessor

    def _choose_split_assignment(self, records: Records) -> str:
        return splits.choose_split_assignment(
            records, self._task.splitter.compute_content_hashes(records)
        )

    @functools.cached_property
    def _loaders(self) -> SplitLoaders:
        return self._open_source(self._config.data, self._get_training_reference())

    @functools.cached_property
    def _unsplit_records(self) -> Records:
        """The training data before anything is held out."""
        load_records = self._loaders.get("train") or self._loaders.get("all")
        if not load_records:
            raise _make_missing_split_error(self._loaders, "train", self._config.data)
        return self._task.splitter.order_records(load_records())

    @property
    def _explicit_splits(self) -> set[str]:
        """The splits that have their own data, and so are not taken from the training data."""
        return {
            split
            for split in ("val", "test")
            if getattr(self._config, f"{split}_data") or split in self._loaders
        }

    @functools.cached_property
    def _derived_splits(self) -> dict[str, Records]:
        """The training split, and the splits that are held out from the training data."""
        records = self._unsplit_records
        if self._task.splitter.uses_positional_split(records):
            return self._task.splitter.split_by_position(records, self._explicit_splits)
        if self.split_assignment:
            return splits.apply_split_assignment(records, self.split_assignment)
        return {"train": records}

    @functools.cached_property
    def _train_records(self) -> Records:
        """The training split, limited to --train-size."""
        records = self._derived_splits["train"]
        requested_size = self._config.train_size
        available_size = self._task.splitter.get_training_size(records)
        if requested_size > available_size:
            raise InputError(
                f"--train-size is {requested_size:,}, but {records.source} has only "
                f"{available_size:,} to train on, after the validation data is held out."
            )
        if requested_size:
            return self._task.splitter.limit_training_size(records, requested_size)
        return records


class CheckpointSplitReader(SplitReader):
    """Reads the splits that a checkpoint was trained with. Create it with `from_checkpoint`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(make_task(checkpoint.config), checkpoint.preprocessor)
        self._checkpoint = checkpoint
        self._task.read_spec = checkpoint.read_spec

    @staticmethod
    def from_checkpoint(checkpoint: Checkpoint) -> CheckpointSplitReader:
        if checkpoint.data_format > 1:
            return CheckpointSplitReader(checkpoint)
        reader = _Format1SplitReader(checkpoint)
        if Path(checkpoint.config.data).is_dir():
            for candidate in (reader, _Format1PerFileReader(checkpoint)):
                with contextlib.suppress(InputError):
                    candidate.get_verified_split("train")
                    return candidate
        return reader

    def get_verified_split(self, split: str) -> Records:
        """Return the records of `split`. Raises InputError unless their fingerprint matches.

        Files that no longer fit the stored `ReadSpec`, such as renamed ones, are read by inference.
        """
        if self._task.read_spec:
            with contextlib.suppress(InputError):
                return self._read_verified_split(split)
            self._task.read_spec = None
            for name, attribute in vars(SplitReader).items():
                if isinstance(attribute, functools.cached_property):
                    vars(self).pop(name, None)
        return self._read_verified_split(split)

    def _read_verified_split(self, split: str) -> Records:
        if split not in self._checkpoint.fingerprints:
            raise InputError(
                f"this model has no {SPLIT_NAMES[split]} data. Give --data, or choose another "
                "--split."
            )
        source = getattr(self._config, f"{split}_data", "") or self._config.data
        if is_redacted(source):
            raise InputError(
                f"the path of this model's {SPLIT_NAMES[split]} data is unknown: it is stored only "
                "in the run's config.toml. Give --data, or use the checkpoint inside its run."
            )
        try:
            records = self.get_split(split)
        except _DataMismatchError:
            raise
        except InputError as error:
            if self._is_from_earlier_release and Path(source).exists():
                raise self._make_mismatch_error(source, split, f" ({error})") from error
            raise
        if not records or not self._matches_fingerprint(split, records):
            raise self._make_mismatch_error(records.source if records else source, split)
        return records

    def get_overlap_mask(self, records: Records, split: str) -> OverlapMask:
        """Mark the `records`, which are evaluated as `split`, that the model was trained on.

        Raises InputError if that requires the training data, and it is missing or changed.
        """
        if self._has_stored_overlap(split) and self._matches_fingerprint(split, records):
            mask = self._checkpoint.overlap_masks.get(split)
            if mask is None or self._task.splitter.is_ordered:
                return mask
            return mask[np.argsort(splits.argsort_by_content(records))]  # undo the content order
        if self._config.data.startswith("tfds:") and records.source != self._config.data:
            raise InputError(f"{self._config.data} is not downloaded only to count the overlap.")
        self.get_verified_split("train")
        include_validation = split != "val" or self._checkpoint.preprocessor.is_refit
        return self.find_overlap(records, include_validation)

    def get_overlap_mask_if_known(self, records: Records, split: str) -> OverlapMask:
        """Like `get_overlap_mask`, but return None if the training data is missing or changed."""
        try:
            return self.get_overlap_mask(records, split)
        except InputError:
            return None

    @property
    def _is_from_earlier_release(self) -> bool:
        return self._checkpoint.data_format < FORMAT_VERSION

    def _make_mismatch_error(self, source: str, split: str, cause: str = "") -> InputError:
        """A fingerprint cannot distinguish a changed file from one that is now read differently."""
        message = (
            f"{source}: the {SPLIT_NAMES[split]} data has changed since this model was trained"
        )
        if not self._is_from_earlier_release:
            return _DataMismatchError(
                f"{message}. Restore it, or use eval --data to score the model on it as it is now."
            )
        return _DataMismatchError(
            f"{message}, or the earlier release that trained it misread it{cause}. If it has "
            "changed, restore it. If not, train a new model, or fine-tune this one with "
            "--init-from. To score this model on the data as it is read now, use eval --data."
        )

    def _has_stored_overlap(self, split: str) -> bool:
        """Return whether the stored mask of `split` is valid. The training split's is None."""
        return split != "val" or not self._checkpoint.preprocessor.is_refit

    def _matches_fingerprint(self, split: str, records: Records) -> bool:
        fingerprint = splits.compute_fingerprint(records, self._task.splitter.is_ordered)
        return fingerprint == self._checkpoint.fingerprints.get(split)

    def _choose_split_assignment(self, records: Records) -> str:
        if not splits.is_assignment_valid(self._checkpoint.split_assignment, records):
            raise self._make_mismatch_error(records.source, "train")
        return self._checkpoint.split_assignment

    def _get_training_reference(self) -> Preprocessor | None:
        """Training images were centered only to match an --init-from model."""
        preprocessor = self._checkpoint.preprocessor
        if self._config.init_from:
            return preprocessor
        return dataclasses.replace(preprocessor, has_centered_digits=False)


class _Format1SplitReader(CheckpointSplitReader):
    """Uses the validation split of format 1, which did not keep duplicates together."""

    def _choose_split_assignment(self, records: Records) -> str:
        try:
            return splits.assign_first_tenth(records)
        except InputError:  # too few records remain
            raise self._make_mismatch_error(records.source, "train") from None

    def _has_stored_overlap(self, split: str) -> bool:
        return split == "train"


class _Format1PerFileReader(_Format1SplitReader):
    """Reads every file of a directory separately, in lexicographic order, as format 1 did.

    The files may thus have different id columns, and a corpus may consist of source code.
    """

    def _open_source(self, source: str, reference: Preprocessor | None) -> SplitLoaders:
        def read_files(paths: list[Path]) -> Records:
            files = [file for path in paths for file in list_files(path)]
            if len({directories.get_split_name(file.name) for file in files} - {None}) > 1:
                raise InputError(f"{source}: the files of several splits were read as one split.")
            sources = (self._task.open_source(str(file), reference) for file in files)
            return concatenate_records([load() for loaders in sources for load in loaders.values()])

        def list_files(path: Path) -> list[Path]:
            entries = sorted(directories.list_entries(path)) if path.is_dir() else [path]
            return [entry for entry in entries if not _DOCUMENTATION_FILE.fullmatch(entry.name)]

        if not Path(source).is_dir():
            return super()._open_source(source, reference)
        paths_by_split = directories.group_by_split(list_files(Path(source)))
        return {
            split: functools.partial(read_files, paths) for split, paths in paths_by_split.items()
        }


def load_split(loaders: SplitLoaders, split: str, source: str) -> Records:
    """Load `split` of `source`. A source with a single split serves as any split."""
    if split in loaders:
        return loaders[split]()
    if len(loaders) > 1:
        raise _make_missing_split_error(loaders, split, source)
    (load_records,) = loaders.values()
    return load_records()


def _make_missing_split_error(loaders: SplitLoaders, split: str, source: str) -> InputError:
    hint = " Name the training file with --data." if split == "train" else ""
    return InputError(
        f"{source} has {' and '.join(loaders)} data, but no {SPLIT_NAMES[split]} data.{hint}"
    )
