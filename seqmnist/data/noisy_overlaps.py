"""Detects windows that were cut from one recording, overlap, and then had noise added.

The prefix of each window is looked up in a k-d tree of all subsequences. A candidate pair matches
if its whole overlap differs only by white noise. The matches give each window an offset in its
source recording, and windows that cover the same source frame share a mark.

Simple shapes also match without a common source, so three checks reject false matches:

- A match must score higher than time-reversed windows do, which can only match by chance.
- The matches in a component must agree on its offsets, unlike those of a periodic signal.
- A component must not be most of a class at nearly one offset, as a shifted template is.

Every distance is a mean squared difference of standardized features.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from seqmnist.data.leakage import ContentHashes
from seqmnist.data.near_duplicates import standardize_frames

_SKETCH_WIDTH = 8
_NEIGHBOR_COUNT = 24
_MIN_PREFIX_VALUES = 10
_MIN_PREFIX_FRAMES = 4
# Limits on a distance divided by its overlap's variance:
_MAX_RELATIVE_DISTANCE = 0.25  # of any match
_MAX_TYPICAL_RELATIVE_DISTANCE = 0.08  # of the matches that prove the data has overlaps
_MAX_ATYPICAL_RELATIVE_DISTANCE = 0.02  # of a match with more noise than is typical
_MIN_ROUGHNESS = 1.2  # of the difference: 2 for white noise, near 0 for a smooth signal
_MAX_NOISE_RATIO = 2.5  # to the median match distance, below which roughness is not required
_MIN_WHITENESS_FRAMES = 20  # whiteness is uncertain in a shorter overlap
_MAX_FALSE_MATCH_RATE = 0.002  # for each window
_MIN_MATCH_FRACTION = 0.1
_MIN_MATCH_COUNT = 5
_MIN_CONSISTENT_FRACTION = 0.8
_MAX_PROBE_FRAMES = 1 << 19
_PROBE_QUERY_COUNT = 200
_CHUNK_VALUES = 1 << 20


class _Windows(NamedTuple):
    frames: np.ndarray  # [sum of lengths, I]
    lengths: np.ndarray  # [N]

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def frame_owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)


class _Matches(NamedTuple):
    """Window `queries[m]` starts at frame `shifts[m]` of window `targets[m]`."""

    queries: np.ndarray
    targets: np.ndarray
    shifts: np.ndarray
    overlaps: np.ndarray  # in frames
    distances: np.ndarray
    relative_distances: np.ndarray  # divided by the overlap's variance
    is_white: np.ndarray  # whether the difference is white noise

    @property
    def scores(self) -> np.ndarray:
        """Proportional to the log-likelihood ratio of a shared source against chance."""
        return -self.overlaps * np.log(self.relative_distances)

    def select(self, selection: np.ndarray) -> _Matches:
        return _Matches(*(field[selection] for field in self))

    def select_first(self, keys: np.ndarray) -> _Matches:
        """Keep the first match with each of the `keys`, in the same order."""
        return self.select(np.sort(np.unique(keys, return_index=True)[1]))

    def select_best_per_query(self) -> _Matches:
        return self.select_first(self.queries)


class _SubsequenceIndex:
    """A k-d tree of every subsequence of `prefix_length` frames."""

    def __init__(self, windows: _Windows, prefix_length: int) -> None:
        from scipy.spatial import KDTree

        self._windows = windows
        self._prefix_length = prefix_length
        owners = windows.frame_owners
        self._positions = np.flatnonzero(owners[: 1 - prefix_length] == owners[prefix_length - 1 :])
        self._owners = owners[self._positions]
        sketches = self._compute_sketches(windows.frames, self._positions)
        self._tree = KDTree(sketches, leafsize=32, balanced_tree=False, compact_nodes=False)

    def find_matches(self, queries: np.ndarray) -> _Matches:
        """Match the windows with indices `queries` to others: once per pair, best score first."""
        candidates = self._find_candidates(queries, reverse=False)
        if not candidates.is_white.any():
            return candidates.select(candidates.is_white)
        chance_candidates = self._find_candidates(queries, reverse=True)
        white = candidates.select(candidates.is_white).select_best_per_query()
        max_distance = _MAX_NOISE_RATIO * np.median(white.distances)

        def has_typical_noise(pairs: _Matches) -> np.ndarray:
            return pairs.distances < max_distance

        def has_any_noise(pairs: _Matches) -> np.ndarray:
            is_close = pairs.relative_distances < _MAX_ATYPICAL_RELATIVE_DISTANCE
            return is_close & pairs.is_white & (pairs.overlaps >= _MIN_WHITENESS_FRAMES)

        is_match = np.zeros(len(candidates.queries), bool)
        for criterion in (has_typical_noise, has_any_noise):
            chance = chance_candidates.select(criterion(chance_candidates)).select_best_per_query()
            min_score = chance.scores[int(_MAX_FALSE_MATCH_RATE * len(queries)) :].max(initial=0)
            is_match |= criterion(candidates) & (candidates.scores > min_score)
        matches = candidates.select(is_match)
        return matches.select_first(matches.queries * len(self._windows.lengths) + matches.targets)

    def _find_candidates(self, queries: np.ndarray, reverse: bool) -> _Matches:
        """Find windows close to `queries`, time-reversed if `reverse`, by descending score."""
        frames, lengths = self._windows
        starts = self._windows.starts
        query_frames = frames[::-1] if reverse else frames
        query_starts = len(frames) - starts - lengths if reverse else starts
        sketches = self._compute_sketches(query_frames, query_starts[queries])
        neighbor_count = min(_NEIGHBOR_COUNT, len(self._positions))
        neighbors = np.ravel(self._tree.query(sketches, neighbor_count, eps=1)[1])
        queries = np.repeat(queries, neighbor_count)
        targets = self._owners[neighbors]
        positions = self._positions[neighbors]
        shifts = positions - starts[targets]
        overlaps = np.minimum(lengths[queries], lengths[targets] - shifts)

        steps = np.arange(4 * self._prefix_length)
        chunk_size = max(1, _CHUNK_VALUES // (len(steps) * frames.shape[1]))
        statistics = np.zeros((3, len(overlaps)))
        for chunk_start in range(0, len(overlaps), chunk_size):
            chunk = slice(chunk_start, chunk_start + chunk_size)
            statistics[:, chunk] = _compare_overlaps(
                query_frames[
                    np.minimum(query_starts[queries[chunk], None] + steps, len(frames) - 1)
                ],
                frames[np.minimum(positions[chunk, None] + steps, len(frames) - 1)],
                steps < overlaps[chunk, None],
            )
        distances, step_distances, variances = statistics
        relative_distances = (distances + 1e-12) / (variances + 1e-12)
        is_white = step_distances > _MIN_ROUGHNESS * distances
        pairs = _Matches(
            queries, targets, shifts, overlaps, distances, relative_distances, is_white
        )
        pairs = pairs.select((queries != targets) & (relative_distances < _MAX_RELATIVE_DISTANCE))
        return pairs.select(np.argsort(-pairs.scores, kind="stable"))

    def _compute_sketches(self, frames: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Sum a random projection of the features over each of 8 segments of each subsequence."""
        projections = np.random.RandomState(0).standard_normal((_SKETCH_WIDTH, frames.shape[1]))
        sketches = np.empty((len(positions), _SKETCH_WIDTH))
        for index, projection in enumerate(projections):
            unit_vector = (projection / np.linalg.norm(projection)).astype(np.float32)
            sums = np.append(0, np.cumsum(frames @ unit_vector, dtype=float))
            start = index * self._prefix_length // _SKETCH_WIDTH
            stop = max(start + 1, (index + 1) * self._prefix_length // _SKETCH_WIDTH)
            sketches[:, index] = (sums[positions + stop] - sums[positions + start]) / np.sqrt(
                stop - start
            )
        return sketches


def find_noisy_overlaps(recordings: Sequence[np.ndarray], classes: np.ndarray) -> ContentHashes:
    """Return a mark for each source frame of the `recordings` ([T, I] each) that overlap."""
    lengths = np.fromiter(map(len, recordings), np.int64)
    window_length = int(np.median(lengths))
    prefix_length = max(
        window_length // 4, _MIN_PREFIX_FRAMES, -(-_MIN_PREFIX_VALUES // recordings[0].shape[1])
    )
    indices = np.flatnonzero(lengths >= prefix_length)
    if len(indices) < 2 * _MIN_MATCH_COUNT or window_length <= prefix_length:
        return ContentHashes.make_empty()
    recordings = [recordings[index] for index in indices.tolist()]
    if not _has_noisy_overlaps(recordings, prefix_length):
        return ContentHashes.make_empty()

    windows = _Windows(standardize_frames(recordings), lengths[indices])
    matches = _SubsequenceIndex(windows, prefix_length).find_matches(np.arange(len(indices)))
    components, offsets = _align_windows(matches, len(indices))
    errors = np.abs(offsets[matches.queries] - offsets[matches.targets] - matches.shifts)
    match_components = components[matches.queries]
    match_counts = np.bincount(match_components, minlength=len(indices))
    consistent_counts = np.bincount(match_components, 2 * errors < prefix_length, len(indices))
    is_valid = consistent_counts > _MIN_CONSISTENT_FRACTION * match_counts
    is_valid[_find_templates(components, offsets, classes[indices], window_length)] = False

    owners = windows.frame_owners
    source_frames = np.arange(len(owners)) + (offsets - windows.starts)[owners]
    keys = ((components[owners] + 1) << 32) + source_frames
    mask = is_valid[components[owners]]
    return ContentHashes(indices[owners[mask]], keys[mask].astype(np.uint64))


def _has_noisy_overlaps(recordings: Sequence[np.ndarray], prefix_length: int) -> bool:
    """Test a sample of bounded size, so that data without overlaps needs no full index."""
    sample_fraction = min(1, _MAX_PROBE_FRAMES / sum(map(len, recordings)))
    sample_size = max(2 * _MIN_MATCH_COUNT, round(sample_fraction * len(recordings)))
    order = np.random.RandomState(0).permutation(len(recordings))
    sample = [recordings[index] for index in order[:sample_size]]
    windows = _Windows(standardize_frames(sample), np.fromiter(map(len, sample), np.int64))
    index = _SubsequenceIndex(windows, prefix_length)
    queries = np.arange(min(len(sample), round(_PROBE_QUERY_COUNT / sample_fraction)))
    matches = index.find_matches(queries)
    is_close = matches.relative_distances < _MAX_TYPICAL_RELATIVE_DISTANCE
    match_count = len(
        np.unique(matches.queries[is_close & matches.is_white & (matches.shifts > 0)])
    )
    return match_count >= max(
        _MIN_MATCH_COUNT, _MIN_MATCH_FRACTION * sample_fraction * len(queries)
    )


def _compare_overlaps(first: np.ndarray, second: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Compare `first` with `second` ([B, T, I]) on the frames in `mask` ([B, T]).

    Returns [3, B]: their distance, that of their frame-to-frame changes, and the variance over
    time of `first`.
    """

    def compute_mean_square(values: np.ndarray, frame_mask: np.ndarray) -> np.ndarray:
        squares = np.einsum("bti,bti->bt", values, values)
        return (squares * frame_mask).sum(axis=1) / frame_mask.sum(axis=1)

    difference = first - second
    weights = (mask / mask.sum(axis=1, keepdims=True)).astype(np.float32)
    return np.array(
        [
            compute_mean_square(difference, mask),
            compute_mean_square(np.diff(difference, axis=1), mask[:, 1:]),
            compute_mean_square(first - weights[:, None] @ first, mask),
        ]
    )


def _align_windows(matches: _Matches, window_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each window's component, and its offset in frames from the component's root.

    This is union-find with offsets. `matches` is sorted by descending score.
    """
    parents = list(range(window_count))
    offsets = [0] * window_count

    def find_root(window: int) -> int:
        path = []
        while parents[window] != window:
            path.append(window)
            window = parents[window]
        for node in reversed(path):
            offsets[node] += offsets[parents[node]]
            parents[node] = window
        return window

    for query, target, shift in np.stack(
        [matches.queries, matches.targets, matches.shifts], 1
    ).tolist():
        query_root = find_root(query)
        target_root = find_root(target)
        if query_root != target_root:
            offsets[query_root] = offsets[target] + shift - offsets[query]
            parents[query_root] = target_root
    components = np.array([find_root(window) for window in range(window_count)])
    return components, np.array(offsets)


def _find_templates(
    components: np.ndarray, offsets: np.ndarray, classes: np.ndarray, window_length: int
) -> np.ndarray:
    """Return the components that hold most of a class within two window lengths."""
    min_offsets = np.zeros(len(components), np.int64)
    max_offsets = np.zeros(len(components), np.int64)
    np.minimum.at(min_offsets, components, offsets)
    np.maximum.at(max_offsets, components, offsets)
    is_short = (max_offsets - min_offsets)[components] < 2 * window_length
    keys = components * (classes.max() + 1) + classes
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    is_majority = (counts[inverse] > 1) & (2 * counts[inverse] > np.bincount(classes)[classes])
    return components[is_short & is_majority]
