import numpy as np
import pytest

from seqmnist.inference.sampling import sample_token_id


@pytest.mark.parametrize("temperature", [0.0, 0.3, 1.0, 100.0])
@pytest.mark.parametrize("vocabulary_size", [2, 7, 3000])
def test_sampled_token_equals_gumbel_max_with_same_seed(vocabulary_size, temperature):
    log_probabilities = np.random.default_rng(1).normal(-9, 2, vocabulary_size).astype(np.float32)
    log_probabilities[0] = -np.inf
    rng = np.random.default_rng(0)
    actual = [sample_token_id(log_probabilities, temperature, rng) for _ in range(200)]
    noise = np.random.default_rng(0).gumbel(size=(200, vocabulary_size))
    assert actual == (log_probabilities + temperature * noise).argmax(axis=1).tolist()
