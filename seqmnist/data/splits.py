"""Selecting validation data without leakage, and fingerprinting datasets.

A group is a set of examples that must stay within one split: duplicates, overlapping windows, and
the members of one of `Records.groups`. Below, `group_ids`, `class_ids`, `strata` and the boolean
`val_mask` all have one entry per example.
"""

import dataclasses
import hashlib
import itertools
import re
from collections import Counter

import numpy as np

from seqmnist.data import leakage
from seqmnist.data.leakage import ContentHashes, hash_item
from seqmnist.data.records import Records
from seqmnist.errors import InputError

MAX_VALIDATION_SIZE = 5000
_MIN_STRATUM_SIZE = 3  # a stratum of this size is represented in the validation data
_MIN_REPRESENTATIVE_GROUP_COUNT = 10

# A split assignment gives each example one of these codes. A checkpoint stores it run-length
# encoded, as in 5000v55000t, so its validation data depends on neither the machine nor this code.
TRAIN = "t"
VAL = "v"
EXCLUDED = "x"
VAL_UNGROUPED = "s"  # validation example whose duplicates may be in the training data


def _compute_content_keys(records: Records) -> np.ndarray:
    """Return uint64 [N, 2]: the hashes of each item and its label; [N, 1] without labels."""
    keys = [leakage.hash_items(records.items).hashes]
    if records.labels is not None and records.target_names:
        keys.append(leakage.hash_items(records.labels).hashes)
    elif records.labels is not None:
        labels = list(map(str, records.labels))
        digests = {label: hash_item(label) for label in set(labels)}
        keys.append(np.fromiter(map(digests.__getitem__, labels), "S8").view("<u8"))
    return np.stack(keys, axis=1)


def _argsort_rows(keys: np.ndarray) -> np.ndarray:
    """Return the stable lexicographic order of `keys` [N, K]. Only ties need the slow lexsort."""
    order = np.argsort(keys[:, 0])
    is_repeat = np.diff(keys[order, 0]) == 0
    is_tied = np.zeros(len(keys), bool)
    is_tied[1:] = is_repeat
    is_tied[:-1] |= is_repeat
    tied_rows = np.sort(order[is_tied])
    order[is_tied] = tied_rows[np.lexsort(keys[tied_rows].T[::-1])]
    return order


def argsort_by_content(records: Records) -> np.ndarray:
    """Return the indices that sort `records` by content hash."""
    return _argsort_rows(_compute_content_keys(records))


def sort_by_content(records: Records) -> Records:
    """Return `records` in canonical order: pseudorandom, and a function of their content alone.

    The same examples thus train the same model from any file format and in any row order.
    """
    return records.take(argsort_by_content(records))


def compute_fingerprint(records: Records, is_ordered: bool) -> str:
    """Return 16 hex digits that identify `records`, and their order if `is_ordered`."""
    if not is_ordered:
        keys = _compute_content_keys(records)
        content = keys[_argsort_rows(keys)].tobytes()
    elif isinstance(records.items[0], np.ndarray):
        content = b"".join(map(hash_item, [*records.items, records.labels]))
    else:
        content = str(records.items).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def assign_group_ids(records: Records, content_hashes: ContentHashes) -> np.ndarray:
    """Return an id per example, shared by its duplicates and by its `Records.groups` entry."""
    if records.groups:
        content_hashes = content_hashes.concatenate(leakage.hash_items(records.groups))
    return leakage.find_duplicate_groups(content_hashes, len(records))


def choose_split_assignment(records: Records, content_hashes: ContentHashes) -> str:
    """Assign about a tenth of `records`, up to `MAX_VALIDATION_SIZE`, to the validation split.

    `records` must be in canonical order. The strategies, in order of preference, are: whole groups;
    whole groups without regard to `Records.groups`; the ends of chains of overlapping windows; and
    a stratified sample that ignores groups.
    """
    class_ids = _get_class_ids(records)
    val_size = _get_validation_size(records)
    group_ids = assign_group_ids(records, content_hashes)
    strata = get_strata(records)
    min_group_count = 2 if records.groups else _MIN_STRATUM_SIZE

    val_mask = _select_groups(group_ids, class_ids, val_size)
    val_mask = _add_underrepresented_strata(val_mask, group_ids, strata, val_size)
    val_mask = _add_missing_classes(val_mask, group_ids, strata, val_size, min_group_count)
    val_mask = _add_second_example(val_mask, group_ids, records)
    if _lacks_classes(val_mask, group_ids, class_ids, val_size):
        val_mask = np.zeros_like(val_mask)

    if records.groups and not val_mask.any():
        return choose_split_assignment(dataclasses.replace(records, groups=None), content_hashes)
    if 2 * val_mask.sum() < val_size and not records.groups:
        end_mask = _select_chain_ends(content_hashes, class_ids, val_size)
        overlap_mask = _find_overlapping_examples(records, content_hashes, end_mask)
        if end_mask.any() and not end_mask.all() and 2 * overlap_mask.sum() < len(records):
            return _encode_assignment(np.select([end_mask, overlap_mask], [VAL, EXCLUDED], TRAIN))
    if val_mask.any():
        return _encode_assignment(np.where(val_mask, VAL, TRAIN))
    # Duplicates are adjacent in canonical order, so the sample is spaced evenly within each class.
    class_order = np.argsort(class_ids, kind="stable")
    val_mask[class_order[np.arange(val_size) * len(records) // val_size]] = True
    return _assign_ignoring_groups(records, val_mask)


def assign_first_tenth(records: Records) -> str:
    """Return the split assignment of format 1 checkpoints, which ignores groups."""
    val_mask = np.arange(len(records)) < _get_validation_size(records)
    return _assign_ignoring_groups(records, val_mask)


def _assign_ignoring_groups(records: Records, val_mask: np.ndarray) -> str:
    """Validate on the examples in `val_mask`, except the last example of each class."""
    class_ids = _get_class_ids(records).tolist()
    last_index_by_class = {class_id: index for index, class_id in enumerate(class_ids)}
    val_mask[list(last_index_by_class.values())] = False
    if not val_mask.any():
        raise InputError(
            f"{records.source}: {len(records)} examples are too few to hold any out for "
            "validation. Add more, or give --val-data."
        )
    return _encode_assignment(np.where(val_mask, VAL_UNGROUPED, TRAIN))


def is_assignment_valid(split_assignment: str, records: Records) -> bool:
    return sum(count for count, _ in _parse_assignment(split_assignment)) == len(records)


def apply_split_assignment(records: Records, split_assignment: str) -> dict[str, Records]:
    """Return the train and val splits. The train split warns of shared groups and exclusions."""
    run_lengths, run_codes = zip(*_parse_assignment(split_assignment), strict=True)
    codes = np.repeat(run_codes, run_lengths)
    train = records.take(np.flatnonzero(codes == TRAIN))
    val = records.take(np.flatnonzero(np.isin(codes, [VAL, VAL_UNGROUPED])))
    if set(train.groups or ()) & set(val.groups or ()):
        train = train.add_warnings(
            "no whole group can be spared for validation, so its score says nothing of new groups"
        )
        train = dataclasses.replace(train, groups=None)
        val = dataclasses.replace(val, groups=None)
    if excluded_count := (codes == EXCLUDED).sum():
        train = train.add_warnings(
            f"{excluded_count:,} examples overlap the validation data, and are left out"
        )
    return {"train": train, "val": dataclasses.replace(val, warnings=())}


def _encode_assignment(codes: np.ndarray) -> str:
    return "".join(f"{len(list(run))}{code}" for code, run in itertools.groupby(codes.tolist()))


def _parse_assignment(split_assignment: str) -> list[tuple[int, str]]:
    """Return the length and the code of each run."""
    runs = re.findall(r"(\d{1,12})([a-z])", split_assignment)
    return [(int(length), code) for length, code in runs]


def _get_validation_size(records: Records) -> int:
    return min(MAX_VALIDATION_SIZE, max(1, round(len(records) / 10)))


def _get_class_ids(records: Records) -> np.ndarray:
    """Return each example's class id, or zeros if the labels are not one class per example."""
    if records.labels is None or not isinstance(records.labels[0], str):
        return np.zeros(len(records), np.int64)
    id_by_label = {label: index for index, label in enumerate(dict.fromkeys(records.labels))}
    return np.fromiter(map(id_by_label.__getitem__, records.labels), np.int64)


def get_strata(records: Records) -> np.ndarray:
    """Return each example's stratum id, which is its class id if it has one class.

    With per-step labels, the stratum is the example's rarest label. Examples that have only labels
    found in at least half of the examples share one stratum.
    """
    if records.labels is None or not isinstance(records.labels[0], list):
        return _get_class_ids(records)
    label_sets = list(map(set, records.labels))
    example_counts = Counter(itertools.chain.from_iterable(label_sets))
    rare_labels = sorted(
        (count, label) for label, count in example_counts.items() if 2 * count < len(records)
    )
    ranks = {label: rank for rank, (_, label) in enumerate(rare_labels)}
    return np.array(
        [
            min((ranks[label] for label in labels & ranks.keys()), default=len(ranks))
            for labels in label_sets
        ]
    )


def _select_groups(group_ids: np.ndarray, class_ids: np.ndarray, val_size: int) -> np.ndarray:
    """Return a mask of whole groups with about `val_size` examples in total.

    Groups are taken in order of id, large ones last. A third of each class remains for training.
    """
    _, group_sizes = np.unique(group_ids, return_counts=True)
    group_starts = np.cumsum(group_sizes) - group_sizes
    group_order = np.argsort(group_ids, kind="stable")
    class_quotas = (np.bincount(class_ids) * 2 // 3).tolist()
    val_mask = np.zeros(len(group_ids), bool)
    selected_count = 0
    for group_index in np.argsort(np.maximum(group_sizes, 2 * val_size), kind="stable"):
        group_size = group_sizes[group_index]
        if selected_count >= val_size:
            break
        is_large = group_size > 2 * val_size
        if is_large and (2 * selected_count >= val_size or 2 * group_size > len(group_ids)):
            break
        members = group_order[group_starts[group_index] :][:group_size]
        class_counts = Counter(class_ids[members].tolist())
        if all(class_quotas[class_id] >= count for class_id, count in class_counts.items()):
            for class_id, count in class_counts.items():
                class_quotas[class_id] -= count
            val_mask[members] = True
            selected_count += group_size
    return val_mask


def _add_underrepresented_strata(
    val_mask: np.ndarray, group_ids: np.ndarray, strata: np.ndarray, val_size: int
) -> np.ndarray:
    """Add groups of each stratum that has under half its proportional count, rarest first."""
    stratum_sizes = np.bincount(strata)
    expected_counts = stratum_sizes * val_size / len(val_mask)
    val_counts = np.bincount(strata[val_mask], minlength=len(stratum_sizes))
    in_small_group = np.bincount(group_ids)[group_ids] <= val_size
    underrepresented = np.flatnonzero(
        (2 * val_counts < expected_counts) & (stratum_sizes >= _MIN_STRATUM_SIZE)
    )
    for stratum in underrepresented[np.argsort(stratum_sizes[underrepresented], kind="stable")]:
        for group_id in np.unique(group_ids[(strata == stratum) & in_small_group & ~val_mask]):
            if val_counts[stratum] >= expected_counts[stratum] or val_mask.sum() >= 1.5 * val_size:
                break
            group_mask = group_ids == group_id
            added_counts = np.bincount(strata[group_mask], minlength=len(stratum_sizes))
            is_within_quota = val_counts + added_counts <= stratum_sizes * 2 // 3
            if is_within_quota[added_counts > 0].all():
                val_mask = val_mask | group_mask
                val_counts = val_counts + added_counts
    return val_mask


def _find_missing_classes(
    val_mask: np.ndarray, group_ids: np.ndarray, class_ids: np.ndarray, val_size: int
) -> dict[int, int]:
    """Return the group count of each class that is absent from `val_mask` due to large groups.

    A class too rare for one example in a proportional sample of `val_size` is not missing.
    """
    example_count = len(group_ids)
    class_sizes = np.bincount(class_ids)
    if np.bincount(class_ids[val_mask], minlength=len(class_sizes)).all():
        return {}
    group_counts = np.bincount(np.unique(class_ids * example_count + group_ids) // example_count)
    is_missing = (class_sizes * val_size >= example_count) & (class_sizes >= 2 * group_counts)
    is_missing[class_ids[val_mask]] = False
    return {int(index): int(group_counts[index]) for index in np.flatnonzero(is_missing)}


def _add_missing_classes(
    val_mask: np.ndarray,
    group_ids: np.ndarray,
    class_ids: np.ndarray,
    val_size: int,
    min_group_count: int,
) -> np.ndarray:
    """Add the smallest group of each missing class that has at least `min_group_count` groups."""
    group_sizes = np.bincount(group_ids)[group_ids]
    class_sizes = np.bincount(class_ids)
    missing_classes = _find_missing_classes(val_mask, group_ids, class_ids, val_size)
    for class_id, group_count in missing_classes.items():
        members = np.flatnonzero(class_ids == class_id)
        if group_count < min_group_count or val_mask[members].any():
            continue
        smallest_group_id = group_ids[members[group_sizes[members].argmin()]]
        extended_mask = val_mask | (group_ids == smallest_group_id)
        val_counts = np.bincount(class_ids[extended_mask], minlength=len(class_sizes))
        if (val_counts <= class_sizes * 2 // 3).all():
            val_mask = extended_mask
    return val_mask


def _add_second_example(
    val_mask: np.ndarray, group_ids: np.ndarray, records: Records
) -> np.ndarray:
    """Add a group if `val_mask` is copies of one example, where targets are numeric or per step."""
    indices = np.flatnonzero(val_mask)
    if len(indices) < 2 or _get_class_ids(records).any():
        return val_mask
    if len({hash_item(records.items[index]) for index in indices}) > 1:
        return val_mask
    group_sizes = np.where(val_mask, len(group_ids), np.bincount(group_ids)[group_ids])
    extended_mask = val_mask | (group_ids == group_ids[group_sizes.argmin()])
    return extended_mask if 2 * extended_mask.sum() <= len(group_ids) else val_mask


def _lacks_classes(
    val_mask: np.ndarray, group_ids: np.ndarray, class_ids: np.ndarray, val_size: int
) -> bool:
    """Return whether `val_mask` is a few groups, with one class or classes of half the data."""
    missing_classes = list(_find_missing_classes(val_mask, group_ids, class_ids, val_size))
    if not missing_classes:
        return False
    if len(np.unique(group_ids[val_mask])) >= _MIN_REPRESENTATIVE_GROUP_COUNT:
        return False
    missing_count = np.isin(class_ids, missing_classes).sum()
    return bool(len(np.unique(class_ids[val_mask])) == 1 or 2 * missing_count >= len(class_ids))


def _select_chain_ends(
    content_hashes: ContentHashes, class_ids: np.ndarray, val_size: int
) -> np.ndarray:
    """Return a mask of the windows nearest one end of each chain of overlapping windows.

    Each (chain, class) pair contributes in proportion to its size.
    """
    example_count = len(class_ids)
    chain_ids = leakage.find_duplicate_groups(content_hashes, example_count)
    pair_ids = chain_ids * (class_ids.max() + 1) + class_ids
    distances = leakage.compute_chain_distances(content_hashes, example_count)
    order = np.lexsort((distances, pair_ids))
    _, starts, sizes = np.unique(pair_ids[order], return_index=True, return_counts=True)
    ranks = np.arange(example_count) - np.repeat(starts, sizes)
    end_mask = np.zeros(example_count, bool)
    end_mask[order] = ranks < np.repeat(np.round(sizes * val_size / example_count), sizes)
    return end_mask


def _find_overlapping_examples(
    records: Records, content_hashes: ContentHashes, val_mask: np.ndarray
) -> np.ndarray:
    """Return a mask of the other examples that overlap `val_mask`, even by a single frame."""
    overlap_mask = content_hashes.find_duplicates_of(val_mask)
    if isinstance(records.items, list) and isinstance(records.items[0], np.ndarray):
        is_adjacent = content_hashes.find_duplicates_of(val_mask | overlap_mask)
        shares_frame = leakage.hash_frames(records.items).find_duplicates_of(val_mask)
        overlap_mask |= is_adjacent & shares_frame
    return overlap_mask
