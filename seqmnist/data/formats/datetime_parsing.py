"""Parsing dates and times with pandas, in the one format that fits a whole column."""

import contextlib
import re
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from seqmnist.data.formats.arrow import pa, pc
from seqmnist.data.formats.month_names import ENGLISH_ABBREVIATIONS, translate_month_names
from seqmnist.data.formats.string_array import StringArray
from seqmnist.errors import InputError

MONTH = (
    r"(jan(uary?)?|feb(ruary?)?|mar(ch)?|apr(il)?|may|jun[ei]?|jul[yi]?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|nov(ember)?|dec(ember)?)"
)
_MONTH = rf"{MONTH}\.?"
_CLOCK = r"\d\d?[:.]\d\d([:.]\d\d([.,:]\d+)?)?( ?[ap]m)?"
_ZONE = r" ?(?:Z|UTC|[A-Z]{2,3}T|(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)"
_ZONE_SUFFIX = re.compile(rf"(?<=[\dMSfp]){_ZONE}$")  # at the end of a time, or of its format
_ELAPSED_TIME = re.compile(r"\d{1,6}(:\d\d){1,2}(\.\d+)?")  # its hours may exceed 23
_DURATION = re.compile(r"\d+ days?,? \d\d?:\d\d:\d\d(\.\d+)?")
_DAY = (
    r"\d{1,4}([-/.])\d\d?\1\d{1,4}|\d{4}[-/]\d\d?|\d\d?[-/]\d{4}|\d{4}[- ]?q[1-4]|\d{8}(?=[ T])"
    rf"|(\d{{1,4}}[-/. ]+)?{_MONTH}[-/, ]+\d{{1,4}}(,? \d{{4}})?|\d{{4}}[- ]{_MONTH}"
    r"|\d{4}年\d\d?月(\d\d?日)?|q[1-4][- ]\d{4}|\d{4}m\d\d?|\d{4}-?w\d\d|\d+ days?(?=,? \d)"
    rf"|{_MONTH} +\d\d? \d\d:\d\d:\d\d( [+-]\d{{4}})? \d{{4}}"
)
_DATE = re.compile(
    rf"(?:[a-z]{{3,9}},? )?(?:{_DAY})([ T,_]+({_CLOCK}|\d\d)({_ZONE})?)?", re.IGNORECASE
)
_TIME_OF_DAY = re.compile(r"\d\d?(:\d\d([.,]\d+)?|([:.])\d\d\3\d\d([.,]\d+)?)( ?[ap]m)?", re.I)
_COMPACT_DATE = re.compile(
    r"(19|20)\d\d(0[1-9]|1[012])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-4])([0-5]\d){0,2})?"
)
_COMPACT_MONTH = re.compile(r"(19|20)\d\d(0[1-9]|1[012])")
_EXTRA_FORMATS = [  # that pandas does not guess
    *(
        f"{day}{clock}"
        for day in ("%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%m-%y", "%d-%b-%y", "%Y年%m月%d日")
        for clock in ("", " %H:%M", " %H:%M:%S", " %I:%M %p")
    ),
    *(f"{day} %H.%M.%S" for day in ("%d/%m/%Y", "%m/%d/%Y")),
    "%b-%y", "%b %Y", "%B %Y", "%m/%Y", "%Y年%m月", "%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%H.%M.%S",
    "%M:%S.%f", "%I:%M %p", "%I:%M:%S %p", "%YM%m", "%Ym%m", "%G-W%V-%u",
    "%a %b %d %H:%M:%S %Y", "%a %b %d %H:%M:%S %z %Y",
]  # fmt: skip
_QUARTER = re.compile(r"(?i)^(?=.*q(\d))(?=.*(\d{4}))[q\d -]{6,7}$")  # 2031Q4 or Q4 2031
_ISO_FORMAT = re.compile(r"%Y-%m-%d([ T]%H:%M(:%S(\.%f)?)?)?")  # Arrow parses these faster
_BATCH_SIZE = 10_000  # fields that pandas parses at once
_NUMBERED_NAME = re.compile(r"(set|gen|out|ago|mag|des)\W+\d\d?", re.I)  # also month names
type _ErrorFactory = Callable[[int, str], InputError]  # takes a row and a cause
Dates = tuple[np.ndarray, str]  # datetime64[us], and their format for strftime


def is_date(field: str) -> bool:
    if len(field) >= 60 or _NUMBERED_NAME.fullmatch(field):
        return False
    return _is_english_date(field) or bool(_DATE.fullmatch(translate_month_names(field)))


def _is_english_date(field: str) -> bool:
    return bool(_DATE.fullmatch(field) or _TIME_OF_DAY.fullmatch(field))


def are_compact_dates(fields: Sequence[str]) -> bool:
    """Return whether `fields` are like 203112, 20311230 or 2031123023. A few could be numbers."""
    uniques = set(fields)
    if len(uniques) > 12 and all(map(_COMPACT_MONTH.fullmatch, uniques)):
        return True
    has_one_length = len(set(map(len, uniques))) == 1
    return len(uniques) > 2 and has_one_length and all(map(_COMPACT_DATE.fullmatch, uniques))


def is_month(field: str) -> bool:
    return bool(re.fullmatch(_MONTH, field, re.IGNORECASE))


def parse_month_names(fields: Sequence[str]) -> np.ndarray:
    """Return each field's month number, from 1, or NaN if it is not a month name."""
    names = filter(is_month, set(fields))
    numbers = {name: ENGLISH_ABBREVIATIONS.index(name[:3].lower()) + 1 for name in names}
    return np.array([numbers.get(field, np.nan) for field in fields], float)


def is_time_of_day(field: str) -> bool:
    return bool(_TIME_OF_DAY.fullmatch(field))


def matches_format(fields: Sequence[str], date_format: str) -> bool:
    """Return whether most `fields` can be parsed with `date_format`."""
    return bool(
        np.isnat(_parse_with_format(StringArray.from_iterable(fields), date_format)).mean() < 0.5
    )


def parse_dates(
    fields: Sequence[str],
    preferred_format: str,
    exact: bool,
    make_error: _ErrorFactory,
    required_format: str = "",
) -> Dates:
    """Parse `fields` with `required_format`, or else with the one format that fits all of them.

    Of several that fit, `preferred_format` is used. Unless `exact`, formats that give the same
    order are equivalent. Dates with a time zone are converted to the latest date's zone, and
    durations to seconds.
    """
    import pandas as pd  # slow to import

    if not required_format and all(map(_DURATION.fullmatch, fields)):
        return pd.to_timedelta(list(fields)).total_seconds().to_numpy(), ""
    if all(map(_ELAPSED_TIME.fullmatch, fields)) and not required_format:
        parts = [list(map(float, field.split(":"))) for field in fields]
        if max(parts)[0] > 23:
            return np.array([np.polyval(coefficients, 60) for coefficients in parts]), ""
    texts = fields if isinstance(fields, StringArray) else StringArray.from_iterable(fields)
    if _QUARTER.search(fields[0]):
        texts = StringArray.from_iterable(_QUARTER.sub(_format_quarter_start, f) for f in fields)
        return _infer_format(texts, "%Y-%m-%d", exact, make_error)[0], "%YQ%q"
    date_format = required_format or preferred_format.replace("Q%q", "-%m-%d")
    if has_zone := ":" in fields[0] and _ZONE_SUFFIX.search(fields[0]):
        texts = StringArray.from_iterable(_ZONE_SUFFIX.sub("", field) for field in fields)
        date_format = re.sub(" ?%[zZ]$", "", _ZONE_SUFFIX.sub("", date_format))
    elif not required_format or np.isnat(_parse_with_format(texts, required_format)).any():
        texts = _normalize_spelling(texts)
    if required_format:
        times = _parse_with_format(texts, date_format)
        _require_dates(
            fields, times, make_error, f"does not match --date-format {required_format}."
        )
    else:
        times, date_format = _infer_format(texts, date_format, exact, make_error)
    if not has_zone:
        return times, date_format
    offsets = np.fromiter(map(_parse_utc_offset, fields), int).astype("timedelta64[m]")
    latest = int((times - offsets).argmax())
    date_format = (date_format or "%Y-%m-%d %H:%M:%S") + fields[latest][len(texts[latest]) :]
    if len(np.unique(times - times.astype("datetime64[D]"))) == 1:
        return times, date_format  # daily data keeps its local time in daylight saving time
    return times - offsets + offsets[latest], date_format


def _format_quarter_start(match: re.Match[str]) -> str:
    return f"{match[2]}-{3 * int(match[1]) - 2:02}-01"


def _parse_utc_offset(field: str) -> int:
    """Return the offset in minutes. A named zone, such as CET, is taken as the file's only one."""
    zone = _ZONE_SUFFIX.search(field)
    if not zone or not zone["sign"]:
        return 0
    minutes = 60 * int(zone["hours"]) + int(zone["minutes"] or 0)
    return minutes if zone["sign"] == "+" else -minutes


def _normalize_spelling(fields: StringArray) -> StringArray:
    """Rewrite the spellings of dates that pandas does not parse."""
    has_words = re.search(r"[^\W\d_]{3}", fields[0])
    if has_words and not all(_is_english_date(f) and "." not in f[:9] for f in fields):
        fields = StringArray.from_iterable(map(translate_month_names, fields))
    first_with_time = next((field for field in fields[:2] if ":" in field), "")
    if time := re.search(r" \d\d?((:\d\d)+)$", first_with_time):  # spreadsheets omit midnight
        midnight = " 00" + re.sub(r"\d", "0", time[1])
        if not pc.all(pc.match_substring(fields.array, ":")).as_py():
            fields = StringArray(
                pc.replace_substring_regex(fields.array, "^[^:]+$", rf"\0{midnight}")
            )
    replacements = {
        r"(?i)^(\d{4})-?w(\d\d)$": r"\1-W\2-1",  # a week becomes its Monday
        r"(\d:\d\d:\d\d):(\d+)$": r"\1.\2",  # a colon before the milliseconds
    }
    for pattern, replacement in replacements.items():
        if re.search(pattern, fields[0]):
            return StringArray.from_iterable(re.sub(pattern, replacement, f) for f in fields)
    return fields


def _require_dates(
    fields: Sequence[str], times: np.ndarray, make_error: _ErrorFactory, cause: str
) -> None:
    if np.isnat(times).any():
        row = int(np.isnat(times).argmax())
        raise make_error(row, f"{fields[row][:40]!r} {cause}")


def _infer_format(
    fields: StringArray, preferred_format: str, exact: bool, make_error: _ErrorFactory
) -> Dates:
    """Parse `fields` with each candidate format, and return the result that has no NaT."""
    results = {
        name: _parse_with_format(fields, name) for name in _list_formats(fields, preferred_format)
    }
    valid = {name: times for name, times in results.items() if not np.isnat(times).any()}
    if not valid:  # the precision may vary from row to row
        times = min(
            [*results.values(), _parse_with_format(fields, "ISO8601")],
            key=lambda t: np.isnat(t).sum(),
        )
        cause = "is not a date like the others in its column. See --date-format."
        _require_dates(fields, times, make_error, cause)
        return times, ""
    if preferred_format in valid or len(valid) == 1:
        date_format = next(iter(valid))
        return valid[date_format], date_format
    irregular_counts = {name: _count_irregular_steps(times) for name, times in valid.items()}
    best_format, *other_formats = sorted(valid, key=irregular_counts.__getitem__)
    times = valid[best_format]
    for other_format in other_formats:
        other = valid[other_format]
        is_equal = (
            times == other if exact else times.argsort(stable=True) == other.argsort(stable=True)
        )
        if not is_equal.all() and irregular_counts[other_format] == irregular_counts[best_format]:
            row = int((times != other).argmax())
            raise make_error(
                row,
                f"{fields[row]!r} could have the day first or the month. Give --date-format "
                f"'{best_format}' or --date-format '{other_format}'.",
            )
    return times, best_format


def _list_formats(fields: StringArray, preferred_format: str) -> list[str]:
    """Return `preferred_format`, if any, and the formats that fit the first or the last field."""
    from pandas.tseries.api import guess_datetime_format

    ends = [field.replace(" 24:00", " 00:00") for field in (fields[0], fields[-1])]
    if all(_COMPACT_MONTH.fullmatch(end) or _COMPACT_DATE.fullmatch(end) for end in ends):
        return ["%Y%m%d%H%M%S"[: len(ends[0]) - 2]]
    with warnings.catch_warnings(action="ignore"):
        guesses = [
            guess_datetime_format(e, dayfirst=first) for e in ends for first in (True, False)
        ]
    # No convention puts the day between the year and the month, or the month first with dots.
    formats = [guess for guess in guesses if guess and not re.match(r"%Y.?%d|%m\.%d", guess)]
    if not formats and not re.match(r"\d{4}-\d", ends[0]):
        sample = StringArray.from_iterable(ends)
        formats = [
            name for name in _EXTRA_FORMATS if not np.isnat(_parse_with_format(sample, name)).all()
        ]
    return list(dict.fromkeys(filter(None, [preferred_format, *formats])))


def _parse_with_format(fields: StringArray, date_format: str) -> np.ndarray:
    """Return `fields` as datetime64[us], with NaT where `date_format` does not fit."""
    import pandas as pd

    if _ISO_FORMAT.fullmatch(date_format) and len(fields) > _BATCH_SIZE:
        lengths = pc.min_max(pc.binary_length(fields.array)).as_py()
        if (
            lengths["min"] == lengths["max"]
            and not np.isnat(_parse_with_format(fields[:1], date_format))[0]
        ):
            with contextlib.suppress(pa.ArrowInvalid):  # pandas locates the invalid field
                return np.array(fields.array.cast(pa.timestamp("us")))
    # Hour 24 is the start of the next day.
    hour_24 = r"^(\d{8})24(0*)$" if date_format.startswith("%Y%m%d%H") else r"( )24(:00)"
    times = np.empty(len(fields), "datetime64[us]")
    for start in range(0, len(fields), _BATCH_SIZE):
        batch = fields.array.slice(start, _BATCH_SIZE)
        is_hour_24 = np.asarray(pc.match_substring_regex(batch, hour_24))
        if is_hour_24.any():
            batch = pc.replace_substring_regex(batch, hour_24, r"\100\2")
        try:
            parsed = pd.to_datetime(
                np.asarray(batch), format=date_format, errors="coerce", utc=True, cache=False
            )
        except (ValueError, re.PatternError) as error:
            raise InputError(f"--date-format {date_format} is invalid ({error}).") from error
        values = parsed.tz_localize(None).to_numpy("datetime64[us]")
        times[start : start + _BATCH_SIZE] = values + is_hour_24 * np.timedelta64(1, "D")
    if "%y" not in date_format:
        return times
    dates = pd.DatetimeIndex(times)
    years = np.unique(dates.year.dropna())
    if len(years) > 1 and np.diff(years).max() > 100 - np.ptp(years):
        # pandas reads 68 as 2068 and 69 as 1969. The century that keeps the years close is used.
        is_late = dates.year > years[np.diff(years).argmax()]
        dates = dates.where(~is_late, dates - pd.DateOffset(years=100))
    return dates.to_numpy("datetime64[us]")


def _count_irregular_steps(times: np.ndarray) -> int:
    """Count the steps that differ from the median. Swapping day and month makes many."""
    import pandas as pd

    steps = np.diff(pd.unique(times)).astype(float)
    median_step = np.median(steps) if len(steps) else 0
    return int((np.abs(steps - median_step) > 0.12 * abs(median_step)).sum())


def combine_date_parts(parts: dict[str, np.ndarray], days: np.ndarray | None) -> np.ndarray:
    """Return the times given by {unit: values}, offset from `days` if given. NaT if invalid."""
    import pandas as pd

    if days is None:
        month = parts.get("month", 3 * parts.get("quarter", 1) - 2)
        frame = pd.DataFrame({"year": parts["year"], "month": month, "day": parts.get("day", 1)})
        days = pd.to_datetime(frame, errors="coerce").to_numpy("datetime64[D]")
        if "week" in parts:  # the first week is the one that holds 4 January
            monday = np.busday_offset(
                days + np.timedelta64(3, "D"), 0, roll="backward", weekmask="Mon"
            )
            days = monday + (7 * (parts["week"] - 1)).astype("timedelta64[D]")
        if "day of the year" in parts:
            days = days + (parts["day of the year"] - 1).astype("timedelta64[D]")
    seconds = np.zeros(len(days))
    for unit, length in (("hour", 3600), ("minute", 60), ("second", 1)):
        seconds += length * parts.get(unit, 0)
    return days.astype("datetime64[us]") + (seconds * 1e6).astype("timedelta64[us]")
