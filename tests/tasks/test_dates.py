"""Frequency inference, and the insertion of missing dates."""

import numpy as np
import pytest

from seqmnist.data.records import Records
from seqmnist.data.timeseries import frequency
from seqmnist.data.timeseries.reindexing import insert_missing_dates

DAYS = np.datetime64("2024-01-01") + np.arange(60)
MONTHS = np.datetime64("2020-01") + np.arange(60)
WEEKDAYS = np.busday_offset(DAYS[0], np.arange(60))
HOUR = np.timedelta64(1, "h")
# Name -> the times, and their expected seasonal periods.
FREQUENCY_CASES = {
    "days": (DAYS, {1, 7, 365}),
    "weeks": (DAYS[0] + 7 * np.arange(60), {0, 1, 52}),
    "months": (MONTHS, {12}),
    "month ends": (MONTHS.astype("datetime64[D]") - 1, {12}),
    "mid-quarters": ((MONTHS[0] + 3 * np.arange(60)).astype("datetime64[D]") + 14, {4}),
    "years": (np.datetime64("1960") + np.arange(60), {1}),
    "hours": (DAYS[0] + HOUR * np.arange(60), {24, 168, 8766}),
    "weekdays": (WEEKDAYS, {1, 5, 261}),
    "no Sundays": (DAYS[np.arange(60) % 7 != 6], {1, 6, 313}),
    "office hours": ((WEEKDAYS[:, None] + HOUR * np.arange(9, 17)).ravel(), {8, 40, 2087}),
    "numbers": (np.arange(60) / 4, set()),
}


def reindex_series(times):
    """Insert the missing dates of a series whose values are its row indices."""
    row_indices = np.arange(len(times))
    values = row_indices[:, None].astype(float)
    return insert_missing_dates(Records("a", [values], times=[times], row_indices=[row_indices]))


@pytest.mark.parametrize("case_name", FREQUENCY_CASES)
def test_frequency_is_extrapolated_and_only_missing_dates_are_inserted(case_name):
    times, expected_periods = FREQUENCY_CASES[case_name]
    if times.dtype.kind == "M":
        times = times.astype("datetime64[us]")
    assert frequency.infer_frequency(times).get_seasonal_periods() == expected_periods
    np.testing.assert_array_equal(frequency.get_next_times(times[:-9], 9), times[-9:])

    complete = reindex_series(times)
    assert complete.warnings == ()
    assert len(complete.items[0]) == len(times)

    missing_indices = [3, 20, 21, 22]
    records = reindex_series(np.delete(times, missing_indices))
    np.testing.assert_array_equal(records.times[0], times)
    assert np.flatnonzero(records.missing_masks[0]).tolist() == missing_indices
    assert records.items[0][:5, 0].tolist() == [0, 1, 2, 2, 3]
    assert "4 missing dates" in records.warnings[0]


def test_month_end_frequency_is_inferred_from_two_dates():
    times = np.array(["2023-11-30", "2023-12-31", "2024-01-31", "2024-02-29"], "datetime64[us]")
    np.testing.assert_array_equal(frequency.get_next_times(times[:2], 2), times[2:])


def test_missing_dates_are_inserted_despite_sparse_rows_or_clock_jitter():
    rng = np.random.default_rng(0)
    day_offsets = np.unique([0, 499, *rng.integers(500, size=200)])
    sparse_times = (DAYS[0] + day_offsets).astype("datetime64[us]")
    assert len(reindex_series(sparse_times).items[0]) == 500

    seconds = np.delete(60 * np.arange(500), [7, 8]) + rng.integers(-3, 4, 498)
    jittered_times = DAYS[0] + seconds.astype("timedelta64[s]")
    assert len(reindex_series(jittered_times).items[0]) == 500


def test_irregular_times_are_unchanged_and_give_a_warning():
    records = reindex_series(np.random.default_rng(0).exponential(size=200).cumsum())
    assert len(records.items[0]) == 200
    assert "longer or shorter" in records.warnings[0]
