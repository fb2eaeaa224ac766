from collections import Counter

import pytest

from tests.file_corruption import SAMPLES, read_corrupted_sample, read_intact_sample


@pytest.mark.parametrize("name", SAMPLES)
def test_corrupted_file_is_rejected_or_keeps_its_other_records(name):
    _, intact_records = read_intact_sample(name)
    assert intact_records.total() >= 2
    outcomes = Counter(
        read_corrupted_sample(name, seed) for seed in range(40)
    )  # asserts on each file
    if SAMPLES[name].max_changed_records:  # without a checksum, some edits leave a valid file
        assert outcomes["read"] > 0
    else:
        assert outcomes["refused"] > 0
