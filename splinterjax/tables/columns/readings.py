"""Reading cells as numbers, dates or times. Each cell is judged alone, and none is an error."""

import enum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from splinterjax.tables.columns.column import DAY, Kind
from splinterjax.tables.files.spelling import MISSING, DecimalMark, matches, parse_numbers

_CLOCK = (
    r"(?P<hours>\d\d?):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt|(?P<zone_hours>[+-]\d\d):?(?P<zone_minutes>\d\d)?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DATE = r"(?P<date>\w{1,9}(?:[ ,./-]{1,2}\w{1,9}?){0,2}?)"
# Dates with nothing between their parts, such as 20240131 and 31jan2024.
DIGITS_DATE = r"^(19\d\d|20\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$"
_LETTERS_DATE = r"^(\d\d?)([a-z]{3})(\d+)$"
_YEARS = {"%Y": r"\d{4}", "%y": r"\d\d"}
_YEAR_2040, _CENTURY = 25_567 * DAY, 36_525 * DAY
_SIGNS = r"^(-?)\p{Sc}\pZ?|\pZ?[\p{Sc}%]$"
_NEGATIVE = r"^\((.+)\)$|^(.+)-$"
_LARGEST = 1e60


class Vote(enum.IntEnum):
    """What one cell looks like."""

    MISSING = 0
    TEXT = 1
    BOOLEAN = 2
    TIME = 3
    NUMBER = 4
    POINT_NUMBER = 5  # only a decimal point explains it
    COMMA_NUMBER = 6
    DOUBTFUL_NUMBER = 7  # such as 1,234
    DATE = 8
    MONTH = 9  # the first of a month
    DAY_FIRST_DATE = 10
    MONTH_FIRST_DATE = 11
    DOUBTFUL_DATE = 12  # such as 01/02/2024


class Reading(NamedTuple):
    """How all the cells of a column are turned into numbers."""

    kind: Kind
    decimal: DecimalMark = "point"
    day_first: bool = True


def _clock_seconds(parts: pa.StructArray) -> np.ndarray:
    """Seconds since midnight in UTC. A part that is absent counts as zero."""

    def number(name: str) -> np.ndarray:
        return np.nan_to_num(parse_numbers(pc.struct_field(parts, name), "point"))

    hours, half = number("hours"), pc.struct_field(parts, "half")
    hours = np.where(matches(half, "m"), hours % 12 + 12 * matches(half, "p"), hours)
    zone = number("zone_hours")
    zone += np.copysign(number("zone_minutes") / 60, zone)
    seconds = 3600 * (hours - zone) + 60 * number("minutes") + number("seconds")
    return np.where(np.asarray(parts.is_valid()) & (hours < 24), seconds, np.nan)


def _midnights(dates: pa.Array, day_first: bool) -> np.ndarray:
    """Seconds since 1970, for dates whose parts are joined by dashes."""
    layouts = {"%Y-%m-%d": r"\d{4}-\d+-\d+", "%Y-%m": r"\d{4}-\d\d", "%b-%Y": r"[a-z]+-\d{4}"}
    for year, digits in _YEARS.items():
        layouts[f"%d-%m-{year}" if day_first else f"%m-%d-{year}"] = rf"\d\d?-\d\d?-{digits}"
        layouts[f"%d-%b-{year}"] = rf"\d\d?-[a-z]+-{digits}"
        layouts[f"%b-%d-{year}"] = rf"[a-z]+-\d\d?-{digits}"
    seconds = np.full(len(dates), np.nan)
    for layout, pattern in layouts.items():
        fits = matches(dates, f"^{pattern}$")
        parsed = pc.strptime(dates.filter(fits), layout, "s", error_is_null=True)
        seconds[fits] = parsed.cast(pa.int64()).to_numpy(zero_copy_only=False)
        if "%y" in layout:  # 52 is far more often a year of birth than 2052
            seconds[fits & (seconds >= _YEAR_2040)] -= _CENTURY
    return seconds


def _dates(texts: pa.Array, day_first: bool) -> np.ndarray:
    parts = pc.extract_regex(pc.utf8_lower(texts), rf"^{_WEEKDAY}{_DATE}(?:(?:t|,? ){_CLOCK})?$")
    # Many moments share a day, which is parsed once.
    days = pc.struct_field(parts, "date").fill_null("").dictionary_encode()
    dashed = pc.replace_substring_regex(days.dictionary, "[ ,./]+", "-")
    for undivided in (DIGITS_DATE, _LETTERS_DATE):
        dashed = pc.replace_substring_regex(dashed, undivided, r"\1-\2-\3")
    return _midnights(dashed, day_first)[np.asarray(days.indices)] + _clock_seconds(parts)


def _times(texts: pa.Array) -> np.ndarray:
    return _clock_seconds(pc.extract_regex(pc.utf8_lower(texts), f"^{_CLOCK}$")) % DAY


def _durations(texts: pa.Array) -> np.ndarray:
    """Seconds, for durations as pandas writes them, such as 2 days 01:30:00."""
    parts = pc.extract_regex(texts, rf"^(?P<days>-?\d{{1,9}}) days \+?{_CLOCK}$")
    return DAY * parse_numbers(pc.struct_field(parts, "days")) + _clock_seconds(parts)


def _numbers(texts: pa.Array, decimal: DecimalMark) -> np.ndarray:
    """A currency's sign or a percent sign is dropped. Accountants write −5 as (5) or 5-."""
    values = parse_numbers(texts, decimal)
    signed = pc.replace_substring_regex(texts.filter(np.isnan(values)), _NEGATIVE, r"-\1\2")
    bare = pc.replace_substring_regex(signed, _SIGNS, r"\1")
    values[np.isnan(values)] = parse_numbers(bare, decimal)
    values[np.isnan(values)] = _durations(texts.filter(np.isnan(values)))
    return values


def _booleans(texts: pa.Array) -> np.ndarray:
    places = pc.index_in(pc.utf8_lower(texts), pa.array(["false", "true"]))
    return places.to_numpy(zero_copy_only=False).astype(float)


def _months(seconds: np.ndarray) -> np.ndarray:
    """Months since 1970."""
    months = np.nan_to_num(seconds).astype("M8[s]").astype("M8[M]").astype(float)
    return np.where(np.isnan(seconds), np.nan, months)


def read(texts: pa.Array, reading: Reading) -> np.ndarray:
    """Each cell's number, or NaN. Dates and times are in seconds, and months are counted."""
    if reading.kind == "number":
        return _numbers(texts, reading.decimal).clip(-_LARGEST, _LARGEST)
    if reading.kind == "boolean":
        return _booleans(texts)
    if reading.kind == "time":
        return _times(texts)
    seconds = _dates(texts, reading.day_first)
    return _months(seconds) if reading.kind == "month" else seconds


def _other_votes(texts: pa.Array) -> np.ndarray:
    """The votes of cells that are no numbers."""
    day_first, month_first = _dates(texts, True), _dates(texts, False)
    is_marker = np.asarray(pc.is_in(texts, pa.array(MISSING)))
    cases = {
        Vote.MISSING: is_marker | ~matches(texts, r"[\pL\pN]"),
        Vote.BOOLEAN: ~np.isnan(_booleans(texts)),
        Vote.TIME: ~np.isnan(_times(texts)),
        Vote.TEXT: np.isnan(day_first) & np.isnan(month_first),
        Vote.DAY_FIRST_DATE: np.isnan(month_first),
        Vote.MONTH_FIRST_DATE: np.isnan(day_first),
        Vote.DOUBTFUL_DATE: day_first != month_first,
        Vote.MONTH: _months(day_first - 1) != _months(day_first),
    }
    return np.select(list(cases.values()), list(cases), Vote.DATE)


def votes(texts: pa.Array) -> np.ndarray:
    """Each cell's `Vote`."""
    point, comma = _numbers(texts, "point"), _numbers(texts, "comma")
    cases = {
        Vote.TEXT: matches(texts, r"^0\d+$"),  # a code, whose zeros a number would lose
        Vote.POINT_NUMBER: np.isnan(comma),
        Vote.COMMA_NUMBER: np.isnan(point),
        Vote.DOUBTFUL_NUMBER: abs(point) > abs(comma),
    }
    found = np.select(list(cases.values()), list(cases), Vote.NUMBER)
    is_other = (np.isnan(point) & np.isnan(comma)) | matches(texts, DIGITS_DATE)
    found[is_other] = _other_votes(texts.filter(is_other))
    return found
