"""Inferring which files continue one series, as sales_2030.csv and sales_2031.csv do."""

import re

import numpy as np

from seqmnist.data.formats.datetime_parsing import MONTH
from seqmnist.data.schema.id_columns import get_sequence_codes
from seqmnist.data.schema.table_schema import GROUP, ID, TIME, UNUSED, TableSchema
from seqmnist.data.schema.time_values import read_times

_DATE = r"(?<!\d)(19|20)\d\d([-_./\\]?[01]\d([-_./\\]?[0-3]\d)?)?(?!\d)"  # a year, month or day
_PART = rf"(?<![a-z])({MONTH}|(q|part|week|month|day)[-_ ]?\d+)(?![a-z])"


def join_consecutive_files(schema: TableSchema) -> None:
    """Give the files of each series one of `schema.series_names`, by their times or paths."""
    paths = schema.series_names
    if len(paths) == 1:
        return
    times, _ = read_times(schema, exact=True)
    segment_codes = get_sequence_codes(schema)
    if times is None or not _join_by_times(schema, paths, times.astype(float), segment_codes):
        schema.series_names = paths
        if times is None or not _include_years(times):
            _join_by_path_dates(schema, paths)
    if (series_count := get_sequence_codes(schema).max() + 1) <= segment_codes.max():
        note = f"{len(paths):,} files were joined in time, as {series_count:,} series"
        schema.table.notes.append(note)


def _join_by_times(
    schema: TableSchema, paths: list[str], times: np.ndarray, segment_codes: np.ndarray
) -> bool:
    """Try groupings of `paths`. One with less evidence in names or ids needs more coverage."""
    groupings = (
        ([""] * len(paths), 0.5 if schema.get_columns(ID, GROUP) else 0.9),
        ([re.sub(f"{_DATE}|{_PART}", "*", path, flags=re.IGNORECASE) for path in paths], 0.5),
        ([re.sub(r"\d+(?=\D*$)", "*", path) for path in paths], 0.9),
    )
    for names, min_coverage in groupings:
        schema.series_names = names
        if len(set(names)) < len(paths):
            coverage = _compute_coverage(times, segment_codes, get_sequence_codes(schema))
            if min_coverage <= coverage.min() and coverage.max() < 1.2:
                return True
    return False


def _include_years(times: np.ndarray) -> bool:
    """Return False for times of day, which are in 1900, and for small counts of days or months."""
    if times.dtype.kind == "M":
        return bool((times.astype("datetime64[Y]") != np.datetime64("1900")).any())
    return bool(times.min() > 1000)


def _join_by_path_dates(schema: TableSchema, paths: list[str]) -> None:
    """Join the files whose `paths` differ only in a date. The rows keep their order."""
    names = [re.sub(_DATE, "*", path) for path in paths]
    if len(set(names)) == len(paths):
        return
    pairs = list(zip(names, paths, strict=True))
    if sorted(pairs) != sorted(pairs, key=lambda pair: pair[0]):
        raise schema.make_error("its rows give no year, so give the files in the order of time.")
    schema.series_names = names
    schema.assign_role(UNUSED, schema.get_columns(TIME), "the files' names give the time")


def _compute_coverage(
    times: np.ndarray, segment_codes: np.ndarray, series_codes: np.ndarray
) -> np.ndarray:
    """Return, for each series, the summed durations of its segments over its own duration."""
    import pandas as pd

    intervals = np.diff(np.unique(times))
    step = np.median(intervals) if len(intervals) else 1
    segments = pd.Series(times).groupby([series_codes, segment_codes])
    series = pd.Series(times).groupby(series_codes)
    covered = (segments.max() - segments.min() + step).groupby(level=0).sum()
    return np.asarray(covered / (series.max() - series.min() + step))
