"""Coverage of the interval of the mean squared error, by simulation."""

import numpy as np
import pytest

from seqmnist.evaluation.formatting import format_scores, render_scores_html
from seqmnist.model.objectives.confidence_intervals import compute_mse_interval
from seqmnist.model.objectives.regression import RegressionObjective


@pytest.mark.parametrize("sample_count", [30, 100, 1000])
@pytest.mark.parametrize(
    ("degrees_of_freedom", "min_coverage"), [(1000, 0.94), (5, 0.93), (3, 0.85)]
)
def test_coverage_under_student_t_errors(sample_count, degrees_of_freedom, min_coverage):
    errors = np.random.default_rng(0).standard_t(degrees_of_freedom, (1000, sample_count))
    true_mse = degrees_of_freedom / (degrees_of_freedom - 2)
    intervals = [compute_mse_interval(row**2, np.arange(sample_count)) for row in errors]
    coverage = np.mean([low <= true_mse <= high for low, high in intervals])
    assert min_coverage <= coverage <= 0.985


def test_constant_errors_give_an_interval_of_zero_width():
    assert compute_mse_interval(np.full(20, 4.0), np.arange(20)) == [4, 4]


@pytest.mark.parametrize("metric_name", ["mse", "scaled_mse"])
def test_interval_is_labeled_approximate(metric_name):
    scores = {metric_name: 2.0, f"{metric_name}_interval": [1.0, 5.0], "count": 30}
    lines = format_scores("Test", scores, metric_name, RegressionObjective.metric_specs)
    assert "(approximate interval 1 to 5)" in lines[0]
    assert "95%" not in render_scores_html(
        "", {"test": scores}, metric_name, RegressionObjective.metric_specs
    )
