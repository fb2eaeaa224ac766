"""Detecting images and sequences that are duplicates up to a little noise.

No fixed distance threshold works: two writers' digit 1 may be closer than two noisy copies of an 8.
A cluster of examples therefore counts as duplicates only if all of these conditions hold:

- Every other example is over three times as far away. Twice is enough if the difference is
  high-frequency, as noise is, and a tenth of the data has such duplicates, which rules out chance.
- The difference is much smaller than each example's variation over time, unlike an idle sensor's.
- The difference is not a direction in which the neighbors vary, as for waves of similar phase.
- The cluster is not most of its class, since a class may be one shape plus noise.

Neighbors are found by sketches: random sign projections to 64 dimensions, which approximately
preserve distances. Every distance in this module is squared.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from seqmnist.data import leakage
from seqmnist.data.leakage import ContentHashes

_SKETCH_WIDTH = 64
_POOLED_LENGTH = 32  # sequences are average-pooled to this length, which attenuates noise
_LOOSE_DISTANCE_RATIO = 1 / 2**2
_STRICT_DISTANCE_RATIO = 1 / 3**2
_MAX_CLUSTER_SIZE = 100
_NEIGHBOR_COUNT = 7  # examples outside a cluster that estimate the local directions of variation
_MAX_PARTITION_SIZE = 1000  # the examples of a partition are compared pairwise
_PARTITION_ROUNDS = 3  # repeated because one partitioning may separate two duplicates
# A large dataset is searched only if a sample of this size contains this many clusters.
_SAMPLE_SIZE = 150
_MIN_SAMPLE_CLUSTERS = 2
_QUERY_CHUNK_SIZE = 32

type _Sequences = Sequence[np.ndarray] | np.ndarray  # each element is [T, I]


class _Cluster(NamedTuple):
    """Examples that are much closer to a center example than any other example is."""

    center_index: int
    lowest_index: int
    farthest_index: int  # the member farthest from the center
    distance_ratio: float  # the farthest member's distance over the nearest non-member's


def find_near_duplicate_images(images: np.ndarray, class_ids: np.ndarray) -> ContentHashes:
    """Return a shared hash for each set of near duplicates in `images` [N, height, width, C]."""
    pixels = images.reshape(len(images), -1, images.shape[-1])
    sketches = _compute_sketches(images.reshape(len(images), -1))
    return _find_near_duplicates(pixels, sketches, class_ids)


def find_near_duplicate_sequences(
    sequences: Sequence[np.ndarray], class_ids: np.ndarray
) -> ContentHashes:
    """Return a shared hash for each set of near duplicates in `sequences`, each [T, I].

    Features are standardized first, so their units do not matter.
    """
    if len(sequences) <= _NEIGHBOR_COUNT:
        return ContentHashes.make_empty()
    frames = standardize_frames(sequences)
    lengths = np.fromiter(map(len, sequences), np.int64)
    start_offsets = np.cumsum(lengths) - lengths
    bin_count = min(_POOLED_LENGTH, int(lengths.max()))
    bin_offsets = lengths[:, None] * np.arange(bin_count) // bin_count
    bin_starts = (start_offsets[:, None] + bin_offsets).ravel()
    bin_means = np.add.reduceat(frames, bin_starts)
    bin_means /= np.maximum(np.diff(bin_starts, append=len(frames)), 1)[:, None]
    sketches = _compute_sketches(bin_means.reshape(len(sequences), -1))
    return _find_near_duplicates(np.split(frames, start_offsets[1:]), sketches, class_ids)


def standardize_frames(sequences: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate `sequences` and give each feature mean 0 and variance 1. NaN becomes 0."""
    frames = np.concatenate(sequences, dtype=np.float32)
    if not np.isfinite(frames).all():  # masked arrays are slow
        frames = np.ma.masked_invalid(frames, copy=False)
    frames -= frames.mean(axis=0, dtype=float).astype(np.float32)
    standardized = np.ma.filled(frames, 0)
    standardized /= np.maximum(standardized.std(axis=0), 1e-30)
    return standardized


def _compute_sketches(rows: np.ndarray) -> np.ndarray:
    """Project `rows` [N, width] to [N, min(width, _SKETCH_WIDTH)]."""
    width = rows.shape[1]
    if width <= _SKETCH_WIDTH:
        return rows.astype(float)
    bits = np.random.RandomState(0).randint(2, size=(width, _SKETCH_WIDTH), dtype=np.int8)
    projection = bits * np.float32(2) - 1
    chunk_size = max(16, (1 << 18) // width)
    chunks = [
        rows[start : start + chunk_size].astype(np.float32) @ projection
        for start in range(0, len(rows), chunk_size)
    ]
    return np.concatenate(chunks, dtype=float)


def _find_near_duplicates(
    sequences: _Sequences, sketches: np.ndarray, class_ids: np.ndarray
) -> ContentHashes:
    example_count = len(sequences)
    clusters = _find_duplicate_clusters(sequences, sketches)
    if not clusters:
        return ContentHashes.make_empty()
    if len({cluster.center_index for cluster in clusters}) < example_count / 10:
        clusters = [
            cluster for cluster in clusters if cluster.distance_ratio < _STRICT_DISTANCE_RATIO
        ]
    pairs = [(cluster.center_index, cluster.lowest_index) for cluster in clusters]
    pair_members = np.array(pairs, np.int64).ravel()
    pair_hashes = ContentHashes(pair_members, np.arange(len(pair_members)) // 2)
    group_ids = leakage.find_duplicate_groups(pair_hashes, example_count)

    group_class_ids = group_ids * example_count + class_ids
    _, inverse, counts = np.unique(group_class_ids, return_inverse=True, return_counts=True)
    same_class_counts = counts[inverse]  # members of each example's group that have its class
    class_sizes = np.bincount(class_ids)[class_ids]
    dominant_group_ids = group_ids[(same_class_counts > 1) & (2 * same_class_counts > class_sizes)]
    has_duplicate = np.bincount(group_ids)[group_ids] > 1
    example_indices = np.flatnonzero(has_duplicate & ~np.isin(group_ids, dominant_group_ids))
    return ContentHashes(example_indices, group_ids[example_indices].astype(np.uint64))


def _find_duplicate_clusters(sequences: _Sequences, sketches: np.ndarray) -> list[_Cluster]:
    """Search small datasets exhaustively, and large ones within random partitions."""
    example_count = len(sequences)
    # A cluster that holds much of the data is a mode of the distribution, not a set of duplicates.
    max_size = min(_MAX_CLUSTER_SIZE, max(example_count // 20, 10), example_count // 5)
    if max_size < 2:
        return []

    def search_clusters(centers: np.ndarray, candidates: np.ndarray) -> list[_Cluster]:
        clusters = _find_tight_clusters(sketches, centers, candidates, max_size)
        return [cluster for cluster in clusters if _is_duplicate_cluster(sequences, cluster)]

    all_indices = np.arange(example_count)
    if example_count <= 2 * _MAX_PARTITION_SIZE:
        return search_clusters(all_indices, all_indices)
    sample_indices = all_indices[:: example_count // _SAMPLE_SIZE]
    if len(search_clusters(sample_indices, all_indices)) < _MIN_SAMPLE_CLUSTERS:
        return []
    rng = np.random.RandomState(0)
    clusters = []
    for _ in range(_PARTITION_ROUNDS):
        for partition in _partition_examples(sketches, all_indices, rng):
            clusters += search_clusters(partition, partition)
    return clusters


def _find_tight_clusters(
    sketches: np.ndarray, center_indices: np.ndarray, candidate_indices: np.ndarray, max_size: int
) -> Iterator[_Cluster]:
    """Yield the clusters of up to `max_size` candidates around each of `center_indices`."""
    neighbor_indices, distances = _find_nearest_neighbors(
        sketches[center_indices], sketches[candidate_indices], max_size + _NEIGHBOR_COUNT
    )
    ratios = distances[:, :max_size] / distances[:, 1 : max_size + 1]
    ratios[:, 0] = 1  # rank 0 is the center itself, and a cluster needs two examples
    for row, last_rank in np.argwhere(ratios < _LOOSE_DISTANCE_RATIO):
        center_index = center_indices[row]
        ranked_indices = candidate_indices[neighbor_indices[row]]
        farthest_index = ranked_indices[last_rank]
        neighbors = sketches[ranked_indices[last_rank + 1 :][:_NEIGHBOR_COUNT]]
        if not _is_local_variation(neighbors, sketches[farthest_index] - sketches[center_index]):
            lowest_index = ranked_indices[: last_rank + 1].min()
            yield _Cluster(center_index, lowest_index, farthest_index, ratios[row, last_rank])


def _find_nearest_neighbors(
    queries: np.ndarray, candidates: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and distances [queries, count] of the nearest `candidates`, ascending."""
    squared_norms = np.einsum("nw,nw->n", candidates, candidates)
    index_chunks = []
    distance_chunks = []
    for start in range(0, len(queries), _QUERY_CHUNK_SIZE):
        chunk = queries[start : start + _QUERY_CHUNK_SIZE]
        # (a - b)^2 = a^2 - 2ab + b^2, and a^2 does not affect the ranking.
        scores = (-2 * chunk) @ candidates.T
        scores += squared_norms
        indices = np.argpartition(scores, count - 1, axis=1)[:, :count]
        query_norms = np.square(chunk).sum(axis=1, keepdims=True)
        distances = np.take_along_axis(scores, indices, 1) + query_norms
        index_chunks.append(np.take_along_axis(indices, np.argsort(distances, axis=1), 1))
        distance_chunks.append(np.sort(distances, axis=1))
    rounding_error = 1e-10 * squared_norms.mean() + 1e-300
    return np.concatenate(index_chunks), np.maximum(np.concatenate(distance_chunks), rounding_error)


def _is_local_variation(neighbors: np.ndarray, difference: np.ndarray) -> bool:
    """Return whether most of `difference` lies in the span of the differences of `neighbors`."""
    basis = np.linalg.qr((neighbors[1:] - neighbors[0]).T)[0]
    return bool(np.square(difference @ basis).sum() > 0.6 * np.square(difference).sum())


def _is_duplicate_cluster(sequences: _Sequences, cluster: _Cluster) -> bool:
    """Verify `cluster` on the full sequences, since a sketch loses information."""
    center = sequences[cluster.center_index]
    farthest = sequences[cluster.farthest_index]
    if center.shape != farthest.shape:
        return False
    difference = center.astype(np.float32) - farthest
    distance = np.square(difference).sum()
    # For white noise, the factor is 2.
    is_high_frequency = np.square(np.diff(difference, axis=0)).sum() > 1.2 * distance
    is_small = distance < _LOOSE_DISTANCE_RATIO * np.square(center - center.mean(axis=0)).sum()
    return bool(is_small and (is_high_frequency or cluster.distance_ratio < _STRICT_DISTANCE_RATIO))


def _partition_examples(
    sketches: np.ndarray, indices: np.ndarray, rng: np.random.RandomState
) -> Iterator[np.ndarray]:
    """Yield the leaves of a random projection tree over the examples at `indices`."""
    if len(indices) <= _MAX_PARTITION_SIZE:
        yield indices
        return
    direction = rng.standard_normal(8) @ np.diff(sketches[rng.choice(indices, 9)], axis=0)
    order = np.argsort(sketches[indices] @ direction, kind="stable")
    for half in np.array_split(indices[order], 2):
        yield from _partition_examples(sketches, half, rng)
