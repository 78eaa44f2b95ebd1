"""The one grammar of lengths of time: "30min", "1h30min", "7D", "1 month" or "MS", "QS", "1 year" or "YS".

A fault is a ValueError that completes a sentence about the key, such as "must be at most 1,000 years".
"""

import re
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
lazy import pandas as pd

from fipsdask import limits

TERM = r"\s*(\d+(?:\.\d+)?)?\s*([A-Za-z]+)"
SECONDS = {1: "s sec second", 60: "min minute", 3600: "h hr hour", 86400: "d day", 604800: "w week"}
MONTHS = {1: "month", 3: "qs quarter", 12: "ys yr year"}
MONTH_SECONDS = 365.25 * 86400 / 12
MINUTE, HOUR, DAY = (np.timedelta64(seconds, "s") for seconds in (60, 3600, 86400))
STAMPS = {"start": 0.0, "middle": 0.5, "end": 1.0}  # how far into its interval a stamp lies
RULE = 'must be a length of time in quotes, such as "30min", "6h", "7D", "1 month" or "1 year"'


@dataclass(frozen=True)
class Months:
    """Months of the calendar, which differ in length."""

    count: int


def length(value: object) -> timedelta | Months:
    """Return the length of time that a text states, or that Python, NumPy or pandas holds."""
    seconds, months = _parts(value)
    if seconds + months * MONTH_SECONDS > 12 * limits.YEARS * MONTH_SECONDS:
        raise ValueError(f"must be at most {limits.YEARS:,} years")
    if months >= 1 and months.is_integer() and not seconds:
        return Months(int(months))
    if seconds >= 1e-3 and not months:
        return timedelta(seconds=seconds)
    raise ValueError(RULE)


def step(value: object) -> timedelta | Months:
    """Return a length into which time can be cut: whole seconds, or whole months."""
    found = length(value)
    if isinstance(found, timedelta) and found.microseconds:
        raise ValueError("must be a whole number of seconds")
    return found


def duration(value: object) -> timedelta:
    """Return a length that needs no calendar, so that a month is a twelfth of 365.25 days."""
    found = length(value)
    return timedelta(seconds=found.count * MONTH_SECONDS) if isinstance(found, Months) else found


def offset(length: timedelta | Months) -> pd.DateOffset:
    """Return the frequency by which pandas cuts time into such steps."""
    if isinstance(length, timedelta):
        return pd.offsets.Second(int(length.total_seconds())) if length.seconds else pd.offsets.Day(length.days)
    if length.count % 12 == 0:
        return pd.offsets.YearBegin(length.count // 12)
    if length.count % 3 == 0:
        return pd.offsets.QuarterBegin(length.count // 3, startingMonth=1)
    return pd.offsets.MonthBegin(length.count)


def _parts(value: object) -> tuple[float, float]:
    """Return the seconds and the months in a value. Both are zero if it is no length of time."""
    if isinstance(value, Months):
        return 0, value.count
    if isinstance(value, timedelta):
        return value.total_seconds(), 0
    if isinstance(value, np.timedelta64):
        unit, _ = np.datetime_data(value.dtype)
        if unit in ("M", "Y"):
            return 0, float(value / np.timedelta64(1, "M"))
        return 0 if unit == "generic" else float(value / np.timedelta64(1, "s")), 0
    text = getattr(value, "freqstr", value)  # of an offset of pandas
    if not isinstance(text, str) or not re.fullmatch(rf"(?>{TERM})+", text := text.strip().removesuffix("-JAN")):
        return 0, 0
    seconds, months = 0.0, 0.0
    for rank, (count, word) in enumerate(re.findall(TERM, text)):
        word = "month" if word == "MS" else word.lower()
        in_seconds, in_months = _size(word, SECONDS), _size(word, MONTHS)
        if not (in_seconds or in_months) or (rank and not count):
            return 0, 0
        seconds, months = seconds + float(count or 1) * in_seconds, months + float(count or 1) * in_months
    return seconds, months


def _size(word: str, sizes: dict[int, str]) -> int:
    spellings = {word, word.removesuffix("s")} if len(word) > 2 else {word}
    return next((size for size, names in sizes.items() if spellings & set(names.split())), 0)
