"""Inferring the frequency of a time column, to extrapolate it and to detect missing rows.

`times` is always an ascending array of datetime64 or of plain numbers.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np

from seqmnist.utils.serialization import Key

STEP_TOLERANCE = 0.2  # the clock jitter that is tolerated, as a fraction of one step
_MIN_SLOT_OCCUPANCY = 0.25
_DAY = np.timedelta64(1, "D")
_MAX_ROLL = 4 * _DAY  # from the first or last day of a month to its nearest business day
_EVERY_DAY = "1111111"
_MICROSECOND = np.timedelta64(1, "us")


@dataclass(frozen=True)
class Frequency:
    """The times at which a series has rows. All fields are JSON values."""

    # The interval between rows, in `unit`: "us", "M" for months, or "" for plain numbers.
    step: Annotated[float, Key("step")]
    unit: Annotated[str, Key("unit")] = ""
    # Microseconds from the start of a month; minus one day for the end of the previous month.
    month_offset: Annotated[int, Key("month_offset")] = 0
    # If it is set, only these weekdays have rows. It is "1111100" for Monday to Friday.
    weekmask: Annotated[str, Key("weekmask")] = ""
    # If it is set, the microseconds since midnight at which those weekdays have rows.
    times_of_day: Annotated[list[int], Key("times_of_day")] = field(default_factory=list)
    # If it is set, the microseconds after `month_offset` at which each month has a row.
    times_of_month: Annotated[list[int], Key("times_of_month")] = field(default_factory=list)

    def count_steps_between(self, times: np.ndarray) -> np.ndarray:
        """Return the number of steps from each time to the next: 1 where no row is missing."""
        if self.times_of_month:
            return np.diff(self._count_month_slots(times))
        if not self.times_of_day:
            return np.diff(self._round_to_unit(times)) / self._interval
        days, slots = self._split_days_and_slots(times)
        day_counts = np.busday_count(days[:-1], days[1:], self.weekmask)
        return day_counts * len(self.times_of_day) + np.diff(slots)

    def advance_times(self, times: np.ndarray, step_counts: np.ndarray) -> np.ndarray:
        if self.times_of_month:
            slot_counts = self._count_month_slots(times) + step_counts
            months, slots = np.divmod(slot_counts, len(self.times_of_month))
            offsets = (self.month_offset + np.take(self.times_of_month, slots)) * _MICROSECOND
            return np.where(step_counts == 0, times, months.astype("datetime64[M]") + offsets)
        if self.unit == "M":
            months = self._round_to_unit(times) + step_counts * self._interval
            return np.where(step_counts == 0, times, self._get_month_times(months))
        if not self.times_of_day:
            return times + step_counts * self._interval
        days, slots = self._split_days_and_slots(times)
        day_counts, slots = np.divmod(slots + step_counts, len(self.times_of_day))
        days = np.busday_offset(days, day_counts, weekmask=self.weekmask)
        offsets = np.take(self.times_of_day, slots) * _MICROSECOND
        return np.where(step_counts == 0, times, days + offsets)

    def get_seasonal_periods(self) -> set[int]:
        """Return the row counts of the calendar's cycles: a day, a week and a year."""
        if self.unit != "us":
            return {round(12 / self.step)} if self.unit else set()
        rows_per_day = len(self.times_of_day) or float(_DAY / _MICROSECOND) / self.step
        rows_per_week = rows_per_day * (self.weekmask.count("1") or 7)
        return {round(rows_per_day), round(rows_per_week), round(rows_per_week * 365.25 / 7)}

    @property
    def _interval(self) -> Any:
        return np.array(self.step, f"timedelta64[{self.unit}]" if self.unit else float)

    def _round_to_unit(self, times: np.ndarray) -> np.ndarray:
        if self.unit != "M":
            return times
        return (times - self.month_offset * _MICROSECOND + _MAX_ROLL).astype("datetime64[M]")

    def _get_month_times(self, months: np.ndarray) -> np.ndarray:
        """Return the time of each of `months`, rolled to a day of `weekmask` in the same month."""
        times = months + self.month_offset * _MICROSECOND
        days = times.astype("datetime64[D]")
        roll: Any = "backward" if self.month_offset < 0 else "forward"
        return np.busday_offset(days, 0, roll, self.weekmask or _EVERY_DAY) + (times - days)

    def _count_month_slots(self, times: np.ndarray) -> np.ndarray:
        """Return the index, from January 1970, of the last slot at or before each time."""
        months, offsets = _split_months(times - self.month_offset * _MICROSECOND)
        slots = np.searchsorted(self.times_of_month, offsets, side="right") - 1
        return months.astype(np.int64) * len(self.times_of_month) + slots

    def _split_days_and_slots(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the date and the `times_of_day` index of the last slot at or before each time."""
        days = np.busday_offset(times.astype("datetime64[D]"), 0, "backward", self.weekmask)
        offsets = (times - days) // _MICROSECOND
        return days, np.searchsorted(self.times_of_day, offsets, side="right") - 1


def infer_frequency(times: np.ndarray) -> Frequency:
    is_constant = times[0] == times[-1]
    if times.dtype.kind != "M":
        return Frequency(1.0 if is_constant else float(_infer_step(times)))
    step = _DAY if is_constant else _infer_step(times)
    if step >= 28 * _DAY and (monthly_frequency := _infer_monthly_frequency(times)):
        return monthly_frequency
    if 9 * _DAY <= step <= 17 * _DAY and (semimonthly := _infer_times_of_month(times, step)):
        return semimonthly
    weekmask = ""
    slots = np.zeros(0, "timedelta64[us]")
    if not _DAY % step and times[-1] - times[0] >= 3 * _DAY:
        days = times.astype("datetime64[D]")
        times_of_day, row_counts = np.unique(times - days, return_counts=True)
        if not ((times_of_day - times_of_day[0]) % step).any():
            weekmask = _infer_weekmask(np.unique(days))
            slots = times_of_day[_is_regular(row_counts)]
    if "0" not in weekmask and len(slots) in (0, _DAY // step):  # every step has a row
        return Frequency(int(step // _MICROSECOND), "us")
    return Frequency(int(step // _MICROSECOND), "us", 0, weekmask, (slots // _MICROSECOND).tolist())


def _split_months(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the month of each time, and the microseconds since its start."""
    months = times.astype("datetime64[M]")
    return months, (times - months) // _MICROSECOND


def _infer_times_of_month(times: np.ndarray, step: np.timedelta64) -> Frequency | None:
    """Match `times` on the same two or three days of each month, such as the 15th and the last."""
    for shift in (0 * _DAY, _DAY):
        slots = np.unique(_split_months(times + shift)[1])
        if len(slots) in (2, 3) and len(times) >= 3 * len(slots):
            step_us = int(step // _MICROSECOND)
            return Frequency(
                step_us, "us", -int(shift // _MICROSECOND), times_of_month=slots.tolist()
            )
    return None


def _infer_monthly_frequency(times: np.ndarray) -> Frequency | None:
    """Match `times` on one day of each month, or else on its first or its last business day."""
    for shift in (0 * _DAY, _DAY):  # a shift of one day maps month ends to month starts
        months = (times + shift).astype("datetime64[M]")
        offsets = (times - months) // _MICROSECOND
        if (offsets == offsets[0]).all():
            return Frequency(int(_infer_step(months).astype(int)), "M", int(offsets[0]))
    months = (times + _MAX_ROLL).astype("datetime64[M]")
    offsets = times - months
    is_month_end = offsets < 0 * _DAY
    are_near_boundaries = np.ptp(is_month_end.astype(int)) == 0 and offsets.max() <= _MAX_ROLL
    if not (are_near_boundaries and np.is_busday(times.astype("datetime64[D]")).all()):
        return None
    offset = offsets[0] % _DAY - is_month_end[0] * _DAY
    return Frequency(
        int(_infer_step(months).astype(int)), "M", int(offset // _MICROSECOND), "1111100"
    )


def has_packed_digits(times: np.ndarray, step: float) -> bool:
    """Return whether the last digits of the numbers `times` count a smaller unit, as in 2031.12.

    Such digits restart at each carry, long before they would overflow.
    """
    positions = np.round(times / step)
    for modulus in (10, 100, 1000):
        leading, trailing = np.divmod(positions, modulus)
        after_carries = trailing[1:][np.diff(leading) > 0]
        if len(after_carries) and np.median(after_carries) <= 1 < trailing.max() < 0.6 * modulus:
            return True
    return False


def _infer_step(times: np.ndarray) -> Any:
    """Return the shortest frequent interval if the others are its multiples, else the median."""
    intervals = np.sort(np.diff(times))
    intervals = intervals[intervals.astype(float) > 0]
    short_intervals = intervals[intervals / intervals[len(intervals) // 10] < 1.5]
    step = short_intervals[(len(short_intervals) - 1) // 2]
    return step if are_near_integers(intervals / step) else intervals[(len(intervals) - 1) // 2]


def are_near_integers(step_counts: np.ndarray) -> bool:
    """Return whether 90% of `step_counts` are within `STEP_TOLERANCE` of an integer."""
    return bool((np.abs(step_counts - np.round(step_counts)) < STEP_TOLERANCE).mean() >= 0.9)


def _is_regular(row_counts: np.ndarray) -> np.ndarray:
    """Return whether each weekday or time of day, with `row_counts` rows, is on the calendar.

    One that is seldom observed is not, because most of its rows would have to be inserted.
    """
    return row_counts >= _MIN_SLOT_OCCUPANCY * row_counts.max()


def _infer_weekmask(days: np.ndarray) -> str:
    """Return "1" for each regular weekday, from Monday. In under two weeks, all are regular."""
    weekdays = (days.astype(np.int64) + 3) % 7  # day 0 was a Thursday
    has_rows = _is_regular(np.bincount(weekdays, minlength=7))
    skips_weekends = len(days) >= 10 and not has_rows[5:].any()
    if skips_weekends or days[-1] - days[0] >= 13 * _DAY:
        return "".join(map(str, has_rows.astype(int)))
    return _EVERY_DAY


def get_next_times(times: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` times that follow `times` at its inferred frequency."""
    return infer_frequency(times).advance_times(times[-1:], np.arange(1, count + 1))


def format_times(times: np.ndarray, time_format: str) -> list[str]:
    """Format `times` with the strftime `time_format`, where %q is the quarter; or as ISO dates."""
    if times.dtype.kind != "M":
        return [f"{time:.15g}" for time in times.tolist()]
    if time_format:
        return [
            time.strftime(time_format.replace("%q", str((time.month + 2) // 3)))
            for time in times.astype("datetime64[us]").tolist()
        ]
    are_midnights = (times == times.astype("datetime64[D]")).all()
    texts = np.datetime_as_string(times, "D" if are_midnights else "s")
    return [text.replace("T", " ") for text in texts]
