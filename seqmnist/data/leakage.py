"""Detecting examples that leak across splits: duplicates, and windows that share frames.

Each example has one or more content hashes. Examples that share a hash are duplicates, and the
connected components of that relation are the duplicate groups.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, and so invertible modulo 2^64
_MARGIN_BITS = 6  # two subsequences match by chance in under 1 of 2^6 datasets
_UNITS_PER_BIT = 16  # information content is a fixed-point number
_MAX_CHUNK_ELEMENTS = 1 << 18


class ContentHashes(NamedTuple):
    example_indices: np.ndarray  # [M]: the example that each hash belongs to
    hashes: np.ndarray  # [M], uint64

    @staticmethod
    def make_empty() -> ContentHashes:
        return ContentHashes(np.zeros(0, np.int64), np.zeros(0, np.uint64))

    def concatenate(self, other: ContentHashes) -> ContentHashes:
        return ContentHashes(
            np.append(self.example_indices, other.example_indices),
            np.append(self.hashes, other.hashes),
        )

    def find_duplicates_of(self, mask: np.ndarray) -> np.ndarray:
        """Return a mask [N] of the examples outside `mask` [N] that share a hash with one in it."""
        selected_hashes = self.hashes[mask[self.example_indices]]
        shares_hash = np.zeros(len(mask), bool)
        shares_hash[self.example_indices[np.isin(self.hashes, selected_hashes)]] = True
        return shares_hash & ~mask


def hash_item(item: object) -> bytes:
    """Return an 8-byte digest of an array's bytes, or of any other object's `str`."""
    content = item.tobytes() if isinstance(item, np.ndarray) else str(item).encode()
    return hashlib.sha1(content, usedforsecurity=False).digest()[:8]


def hash_items(items: Iterable[object]) -> ContentHashes:
    """Return one hash per item, which detects exact duplicates."""
    hashes = np.fromiter(map(hash_item, items), "S8").view("<u8")
    return ContentHashes(np.arange(len(hashes)), hashes)


def hash_texts(texts: Iterable[str]) -> ContentHashes:
    """Like `hash_items`, but faster. The values differ between processes, so none may be stored."""
    hashes = np.fromiter(map(hash, texts), np.int64).view(np.uint64)
    return ContentHashes(np.arange(len(hashes)), hashes)


def hash_images(images: np.ndarray) -> ContentHashes:
    return ContentHashes(np.arange(len(images)), _hash_rows(images.reshape(len(images), -1)))


def hash_frames(sequences: Sequence[np.ndarray]) -> ContentHashes:
    """Return one hash per frame of `sequences`, each [T, I]."""
    return ContentHashes(_get_sequence_indices(sequences), _hash_rows(np.concatenate(sequences)))


def hash_subsequences(sequences: Sequence[np.ndarray]) -> ContentHashes:
    """Return a hash of each sequence [T, I], and of each subsequence unlikely to recur by chance.

    A subsequence is as short as that allows: 3 frames of a precise sensor, or about 20 dice rolls.
    Windows that were rescaled individually share no frame, so they are matched by shape.
    """
    subsequence_hashes = _compute_rolling_hashes(hash_frames(sequences), length_factor=1)
    content_hashes = subsequence_hashes.concatenate(hash_items(sequences))
    if _are_individually_rescaled(sequences):
        # Successive slope ratios of a smooth curve are correlated, so more of them must match.
        shape_hashes = _compute_rolling_hashes(_hash_slope_ratios(sequences), length_factor=1.5)
        content_hashes = content_hashes.concatenate(shape_hashes)
    return content_hashes


def _get_sequence_indices(sequences: Sequence[np.ndarray]) -> np.ndarray:
    """Return the sequence index of each frame of the concatenated `sequences`."""
    return np.repeat(np.arange(len(sequences)), list(map(len, sequences)))


def _compute_rolling_hashes(step_hashes: ContentHashes, length_factor: float) -> ContentHashes:
    """Hash the shortest subsequence from each step that has enough information to be unique.

    `length_factor` scales the required information. A step that repeats the previous one, as from
    an idle sensor, contributes none.
    """
    example_indices, hashes = step_hashes
    step_count = len(hashes)
    _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    information = np.ceil(_UNITS_PER_BIT * np.log2(step_count / counts)).astype(np.int64)[inverse]
    min_information = math.ceil(
        _UNITS_PER_BIT * length_factor * (2 * math.log2(step_count) + _MARGIN_BITS)
    )
    cumulative = np.cumsum(np.where(hashes == np.roll(hashes, 1), 0, information))
    last_indices = np.searchsorted(cumulative, cumulative - information + min_information)
    is_within_example = np.append(example_indices, -1)[last_indices] == example_indices
    start_indices = np.flatnonzero(is_within_example)
    last_indices = last_indices[is_within_example]

    # A polynomial hash of a subsequence is a difference of two prefix sums.
    inverse_multiplier = np.uint64(pow(int(_HASH_MULTIPLIER), -1, 1 << 64))
    powers = np.cumprod(np.full(step_count, _HASH_MULTIPLIER))
    inverse_powers = np.cumprod(np.full(step_count, inverse_multiplier))
    prefix_sums = np.append(np.uint64(0), np.cumsum(hashes * powers))
    range_sums = prefix_sums[last_indices + 1] - prefix_sums[start_indices]
    return ContentHashes(example_indices[start_indices], range_sums * inverse_powers[start_indices])


def _are_individually_rescaled(sequences: Sequence[np.ndarray]) -> bool:
    """Return whether all `sequences` share a mean, std, minimum, maximum, first or last value.

    The statistic may be taken per feature or over all features.
    """
    sample = sequences[:: math.ceil(len(sequences) / 50)]
    if len(sample) < 3 or min(map(len, sample)) < 8:
        return False
    flattened_sample = [frames.reshape(-1, 1) for frames in sample]
    for views in (sample, flattened_sample):
        statistics = np.array([_compute_statistics(frames.astype(float)) for frames in views])
        median_std = np.median(statistics[:, 0], axis=0)
        is_constant = np.ptp(statistics, axis=0) < 0.01 * median_std  # [7, I]
        if is_constant.any(axis=0).mean() > 0.5:
            return True
    return False


def _compute_statistics(frames: np.ndarray) -> list[np.ndarray]:
    """Return seven statistics [I] of `frames` [T, I] that a rescaling may fix, the std first."""
    extremes = [frames.min(axis=0), frames.max(axis=0), np.abs(frames).max(axis=0)]
    return [frames.std(axis=0), frames.mean(axis=0), *extremes, frames[0], frames[-1]]


def _hash_slope_ratios(sequences: Sequence[np.ndarray]) -> ContentHashes:
    """Hash the ratio of successive differences at each frame, quantized to 256 angles.

    The ratio is invariant to shift and scale. It uses the feature with the most distinct values.
    """
    sample = np.concatenate([frames[:100] for frames in sequences[:20]])
    feature_index = np.argmax([len(np.unique(column)) for column in sample.T])
    values = np.concatenate([frames[:, feature_index] for frames in sequences], dtype=float)
    differences = np.nan_to_num(np.diff(values, prepend=values[0]))
    angles = np.arctan2(differences, np.roll(differences, 1))
    angle_bins = np.round(angles * 128 / np.pi).astype(np.int32) % 256
    example_indices = _get_sequence_indices(sequences)
    has_ratio = np.append([False, False], example_indices[2:] == example_indices[:-2])
    return ContentHashes(example_indices[has_ratio], _hash_rows(angle_bins[has_ratio, None]))


def find_duplicate_groups(content_hashes: ContentHashes, example_count: int) -> np.ndarray:
    """Return each example's group id, which is the lowest example index in its duplicate group."""
    graph = _build_hash_graph(content_hashes, example_count)
    if graph is None:
        return np.arange(example_count)
    from scipy.sparse.csgraph import connected_components

    component_ids = connected_components(graph, directed=False)[1][:example_count]
    _, first_indices, inverse = np.unique(component_ids, return_index=True, return_inverse=True)
    return first_indices[inverse]


def compute_chain_distances(content_hashes: ContentHashes, example_count: int) -> np.ndarray:
    """Return each example's graph distance from one end of its chain of overlapping windows."""
    graph = _build_hash_graph(content_hashes, example_count)
    if graph is None:
        return np.zeros(example_count)
    from scipy.sparse.csgraph import dijkstra

    def compute_distances(source_indices: np.ndarray) -> np.ndarray:
        distances = dijkstra(graph, False, source_indices, unweighted=True, min_only=True)
        return distances[:example_count]

    # The example farthest from any member of a chain is one of its ends.
    group_ids = find_duplicate_groups(content_hashes, example_count)
    farthest_first = np.argsort(-compute_distances(np.unique(group_ids)), kind="stable")
    _, end_ranks = np.unique(group_ids[farthest_first], return_index=True)
    return compute_distances(farthest_first[end_ranks])


def _build_hash_graph(content_hashes: ContentHashes, example_count: int) -> csr_matrix | None:
    """Return the bipartite graph of examples and repeated hashes, or None if no hash repeats."""
    ordered = np.sort(content_hashes.hashes)  # much faster than np.unique with an inverse
    if (ordered[1:] != ordered[:-1]).all():
        return None
    _, hash_ids, counts = np.unique(content_hashes.hashes, return_inverse=True, return_counts=True)
    is_repeated = counts[hash_ids] > 1
    from scipy.sparse import csr_matrix

    edges = (content_hashes.example_indices[is_repeated], example_count + hash_ids[is_repeated])
    node_count = example_count + len(counts)
    return csr_matrix((np.ones(is_repeated.sum(), np.float32), edges), (node_count, node_count))


def _hash_rows(rows: np.ndarray) -> np.ndarray:
    """Return a uint64 hash [N] of the bytes of each of `rows` [N, width]."""
    row_bytes = np.ascontiguousarray(rows).view(np.uint8)
    if padding := -row_bytes.shape[1] % 4:
        row_bytes = np.pad(row_bytes, [(0, 0), (0, padding)])
    values = row_bytes.view(np.uint32)
    coefficients = np.random.PCG64(0).random_raw(values.shape[1]) | np.uint64(1)
    chunk_size = max(1, _MAX_CHUNK_ELEMENTS // values.shape[1])
    chunk_starts = range(0, len(values), chunk_size)
    sums = np.concatenate(
        [values[start : start + chunk_size] @ coefficients for start in chunk_starts]
    )
    return (sums ^ (sums >> np.uint64(32))) * _HASH_MULTIPLIER
