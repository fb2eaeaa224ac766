import numpy as np
import pytest

from seqmnist.cells import InitializerContext, normal, uniform, zeros


@pytest.mark.parametrize(
    ("make_initializer", "arguments", "message"),
    [
        (normal, (4, 8), r"normal\(4, 8\) has a standard deviation of 4"),
        (normal, (8,), "standard deviation of 8"),
        (normal, (0, 1, 8), "standard deviation of 0"),
        (normal, (0.0, 0.1, 8), r"shape \(0.1, 8\)"),
        (uniform, (4, 8), "has no shape"),
        (zeros, ((4, 8),), "one integer argument for each dimension"),
    ],
)
def test_initializer_rejects_misplaced_arguments(make_initializer, arguments, message):
    with pytest.raises(ValueError, match=message):
        make_initializer(*arguments)


@pytest.mark.parametrize(("std", "shape"), [(4.0, (900,)), (1, (900,)), (2, (30, 30))])
def test_normal_samples_with_the_requested_std_and_shape(std, shape):
    values = normal(std, *shape).draw(InitializerContext(np.random.default_rng(0)))
    assert values.shape == shape
    assert values.std() == pytest.approx(std, rel=0.1)
