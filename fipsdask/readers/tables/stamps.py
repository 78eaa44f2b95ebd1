"""Turn the time columns of a table into UTC, a whole column at a time."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from zoneinfo import available_timezones

import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from fipsdask.errors import InputError
from fipsdask.readers.tables.cells import Column

PARTS = {"year": (1678, 2261), "month": (1, 12), "day": (1, 31), "hour": (0, 24), "minute": (0, 59), "second": (0, 60)}
YEARS = pd.to_datetime(["1678", "2262"])  # which nanoseconds can count
ZONE = r" ?(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)"
CLOCK = r"[T ,]+\d\d?(?::?\d\d(?::?\d\d(?:\.\d+)?)?)?(?: ?[AaPp][Mm])?"
DATE = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d{8}|\d\d?[- ][A-Za-z]{3,9}[- ]\d{4}|[A-Za-z]{3,9} \d\d?,? \d{4}"
# pandas alone would read "12:30" as today and "2014.5" as May.
WHOLE_TIME = rf"(?:{DATE})(?:{CLOCK}(?:{ZONE})?)?"
END_OF_DAY = r"(?<=[T ])24:00(?=(?::00)?(?:$|[^:\d]))"
TIME_OF_DAY = r"\d\d?:\d\d.*"
ANY_CLOCK = rf"{TIME_OF_DAY}|\d{{1,6}}|[012]?\d\.\d+"
CLOCK_NAME = re.compile(r"(?i)(?<![a-z])(?:hours?|hrs?|hh|hhmm|hhmmss|hod|time|clock|utc|gmt)(?![a-z])")
OFFSET = re.compile(r"(?i)(?<!/)(?:UTC|GMT)(?: ?([+\N{MINUS SIGN}-]) ?(\d\d?)(?::?(\d\d))?)?+(?![.,]?\d| ?[^\w\s)\]])")
LOCAL = re.compile(
    r"(?<![A-Za-z])(?:(?i:local|lt|lst|solar|utc|gmt)|[ECMP][SD]T|[CEW]ES?T|BST|[JIK]ST|NZ[SD]T)(?![A-Za-z])"
)
ADVICE = 'Write times like 2024-01-31 12:00, or give their form, like time_format = "%d/%m/%Y %H:%M"'


def times(columns: Sequence[Column], time_format: str | None, timezone: str | None, zones: Column | None) -> pd.Series:
    """Return naive UTC times. Without a format, three or more columns are the year, month, day, hour and so on.

    A stamp's zone is the first there is of its own, `timezone`, the one in its header, and its cell in `zones`.
    """
    first, *others = columns
    column = replace(first, name=" ".join(part.name for part in columns))
    if is_split := time_format is None and len(columns) >= 3:
        read = _from_parts(columns)
    else:
        clocks = [other.cells if time_format else _padded(other.cells) for other in others]
        column = replace(column, cells=first.cells.str.cat(clocks, sep=" ")) if others else column
        read = _formatted(column, time_format) if time_format else _unformatted(column)
        column.refuse(~read.between(*YEARS), f"is not a time. {ADVICE}")
        read = read.astype("datetime64[ns]")
    timezone = timezone or _offset(OFFSET.search(column.name))
    is_silent = zones is None and not LOCAL.search(column.name)
    if timezone == "UTC" or (timezone is None and is_silent) or "%z" in (time_format or "").lower():
        return read
    naive = read if is_split or time_format else read[~column.cells.str.contains(rf"{CLOCK}{ZONE}$")]
    said = zones.cells.loc[naive.index] if zones and not timezone else pd.Series("", naive.index)
    for text, own in naive.groupby(said):
        read.loc[own.index] = _utc(own, column, timezone or _zone(str(text), column, said.nunique() == 1))
    return read


def _padded(clocks: pd.Series) -> pd.Series:
    """Restore the zeros that a spreadsheet takes from 05, or from 0005 beside 1230."""
    widest = clocks.str.len().max() if len(clocks) and clocks.str.isdigit().all() else 0
    return clocks.str.zfill(widest + widest % 2)


def _offset(found: re.Match[str] | None) -> str | None:
    if found is None or not found[1]:
        return found and "UTC"
    return f"{'+' if found[1] == '+' else '-'}{int(found[2]):02}:{found[3] or '00'}"


def _zone(text: str, column: Column, is_alone: bool) -> str:
    """Return the zone that a cell states. An abbreviation such as CST stands for several."""
    if not text and is_alone and not LOCAL.search(column.name):
        return "UTC"
    spelled = re.sub(r"^(?:Z$|(?=[+-]\d\d:?\d\d$))", "UTC", text)
    if zone := _offset(OFFSET.fullmatch(spelled)) or ("/" in text and text in available_timezones() and text):
        return zone
    raise InputError(
        f'{column.path} has times in {text or column.name!r}. Give their zone, like timezone = "America/Denver" or, '
        'for a clock that stays on standard time, "-07:00" or "+00:00".'
    )


def are_dates(columns: Sequence[Column]) -> bool:
    """Return whether stamps lack a time of day, or all have midnight, as a spreadsheet writes dates."""
    if len(columns) != 1:
        return len(columns) == 3
    return bool(columns[0].cells.str.fullmatch(rf"(?:{DATE}|\d{{6}}|\d\d?[-/.]\d\d?[-/.]\d+)(?:[T ]0[0:]*)?").all())


def check_clocks(found: pd.Series, names: Sequence[str], others: Iterable[Column], keys: list[Any] | None) -> None:
    """Refuse bare dates beside a column that seems to hold their times of day.

    Where the user chose the dates, that column must also vary among rows that share a date and their `keys`.
    """
    for column in others:
        if not column.cells.str.fullmatch(ANY_CLOCK).all():
            continue
        if keys is not None:
            is_clock = column.cells.groupby([found, *keys]).nunique().max() > 1
        else:
            is_clock = column.cells.str.contains("[1-9]").any()
        if is_clock:
            raise InputError(
                f"{column.path} has dates in {list(names)} beside {column.name!r}. If that holds the time of day, "
                f"add it, like columns.time = {json.dumps([*names, column.name])}. If not, name the dates alone."
            )


def _from_parts(columns: Sequence[Column]) -> pd.Series:
    if len(columns) > len(PARTS):
        raise InputError(f"{columns[0].path}: time has {len(columns)} columns. Name at most {', '.join(PARTS)}.")
    parts = {}
    for (part, (least, most)), column in zip(PARTS.items(), columns, strict=False):
        numbers = parts[part] = column.numbers()
        faulty = ~numbers.between(least, most) | ((numbers % 1 > 0) & (part in ("year", "month", "day")))
        column.refuse(faulty, f"is no {part}. Name the time's columns in the order {', '.join(PARTS)}")
    read = pd.to_datetime(pd.DataFrame(parts), errors="coerce")
    columns[2].refuse(read.isna(), "is no day of its month. Correct the date")
    return read.astype("datetime64[ns]")


def _formatted(column: Column, time_format: str) -> pd.Series:
    try:
        read = pd.to_datetime(column.cells, format=time_format, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise InputError(f"The time_format {time_format!r} for {column.path} is faulty: {error}. {ADVICE}.") from None
    column.refuse(read.isna(), f"does not fit the time_format {time_format!r}. Correct one of them")
    if not re.search("%[yYGcx]", time_format):
        raise InputError(f"The time_format {time_format!r} for {column.path} has no year. Name the date's column too.")
    if re.search("%[mdHM]%[mdHMS]", time_format) and not re.search("%[fzZAB]", time_format):
        # Once a spreadsheet has made 430 of 000430, strptime reads 04:03:00.
        short = column.cells.str.split().str.join(" ").str.len() < len(pd.Timestamp(0).strftime(time_format).strip())
        column.refuse(short, f"is too short for the time_format {time_format!r}. Restore its leading zeros")
    return read.dt.tz_convert(None)


def _unformatted(column: Column) -> pd.Series:
    texts = column.cells
    for zone in (None, "UTC"):
        with suppress(ValueError):  # strict ISO 8601, which Arrow reads several times as fast
            strict = pa.chunked_array(texts).cast(pa.timestamp("ns", zone))
            return pd.Series(strict.to_numpy(), texts.index, copy=False)
    if not texts.str.fullmatch(WHOLE_TIME).all():
        texts = column.year_first(ADVICE)
        column.refuse(~texts.str.fullmatch(WHOLE_TIME), f"is not a date with its time. {ADVICE}")
    is_midnight = texts.str.contains("[T ]24:00")
    texts = texts.mask(is_midnight, texts[is_midnight].str.replace(END_OF_DAY, "00:00", regex=True))
    read = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
    # The general parser would take 2024-31-01 for a date.
    worded = texts[read.isna()].loc[lambda own: own.str.contains(r"[A-Za-z]{2}")]
    if len(worded):
        for form in (_usual_form(worded), "mixed"):  # the second is ten times as slow
            read = read.fillna(pd.to_datetime(worded[read.isna()], format=form, errors="coerce", utc=True))
    return read.dt.tz_convert(None) + pd.to_timedelta(is_midnight.astype(int), "D")


def _usual_form(texts: pd.Series) -> str:
    """Return the format of some texts. pandas can take an "AM" for a literal, and so midnight for noon."""
    for text in texts.iloc[:: max(len(texts) // 50, 1)]:
        form = guess_datetime_format(text) or ""
        if form and not re.search(r"[A-SU-Za-z]", re.sub("%.", "", form)) and not form.startswith("%Y-%d"):
            return form
    return "mixed"


def _utc(local: pd.Series, column: Column, timezone: str) -> pd.Series:
    zoned = local.dt.tz_localize(timezone, ambiguous="NaT", nonexistent="NaT")
    column.refuse(
        zoned.isna(),
        f"is a time that the clocks of {timezone} skip or repeat. Write times in UTC or with their offset, or, for a "
        'logger that stays on standard time, give its offset, like timezone = "+01:00"',
    )
    return zoned.dt.tz_convert(None)
