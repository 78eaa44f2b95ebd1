"""Turn the time columns of a table into UTC, a whole column at a time."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from fipsdask.errors import InputError
from fipsdask.readers.cells import Column

PARTS = {"year": (1678, 2261), "month": (1, 12), "day": (1, 31), "hour": (0, 24), "minute": (0, 59), "second": (0, 60)}
ZONE = r" ?(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)"
CLOCK = r"[T ,]+\d\d?(?::?\d\d(?::?\d\d(?:\.\d+)?)?)?(?: ?[AaPp][Mm])?"
DATE = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d{8}|\d\d?[- ][A-Za-z]{3,9}[- ]\d{4}|[A-Za-z]{3,9} \d\d?,? \d{4}"
# pandas alone would read "12:30" as today and "2014.5" as May.
WHOLE_TIME = rf"(?:{DATE})(?:{CLOCK}(?:{ZONE})?)?"
END_OF_DAY = r"(?<=[T ])24:00(?=(?::00)?(?:$|[^:\d]))"
TIME_OF_DAY = r"\d\d?:\d\d.*"
CLOCK_NAME = re.compile(r"(?i)(hours?|hrs?|hh|hhmm|hod|time|clock)(?![a-z])")
OFFSET = re.compile(r"(?i)(?:UTC|GMT) ?(?:([+-]) ?(\d\d?)(?::?(\d\d))?)?")
LOCAL = re.compile(r"(?<![A-Za-z])(?:(?i:local|lt|lst|solar)|[ECMP][SD]T|[CEW]ES?T|BST|[JIK]ST|NZ[SD]T)(?![A-Za-z])")
ADVICE = 'Write times like 2024-01-31 12:00, or give their form, like time_format = "%d/%m/%Y %H:%M"'


def zone_of(path: Path, names: Sequence[str], stated: Sequence[str | None], given: str) -> str:
    """Return the zone that is `given`, or in place of UTC the one that the times' header or a column states."""
    said = " ".join(filter(None, [*stated, *names]))
    if given != "UTC":
        return given
    if offset := OFFSET.search(said):
        return f"{offset[1]}{int(offset[2]):02}:{offset[3] or '00'}" if offset[1] else given
    if any(stated) or LOCAL.search(said):
        raise InputError(
            f'{path} has its times in {said!r}. Give their zone, like timezone = "America/Denver" or, for a clock '
            'that stays on standard time, "-07:00" or "+00:00".'
        )
    return given


def times(columns: Sequence[Column], time_format: str | None, timezone: str) -> pd.Series:
    """Return naive UTC times. Without a format, three or more columns are the year, month, day, hour and so on."""
    first, *others = columns
    if others and time_format is None and len(columns) >= 3:
        return _utc(_from_parts(columns), first, timezone)
    clocks = [other.cells if time_format else other.cells.str.zfill(2) for other in others]
    cells = first.cells.str.cat(clocks, sep=" ") if others else first.cells
    column = replace(first, name=" ".join(part.name for part in columns), cells=cells)
    read = _formatted(column, time_format) if time_format else _unformatted(column)
    column.refuse(~read.dt.year.between(*PARTS["year"]), f"is not a time. {ADVICE}")
    read = read.dt.tz_localize(None).astype("datetime64[ns]")
    if timezone == "UTC" or "%z" in (time_format or "").lower():
        return read
    naive = ~cells.str.contains(rf"{CLOCK}{ZONE}$") | bool(time_format)
    return read.mask(naive, _utc(read[naive], column, timezone))


def check_clocks(found: pd.Series, names: Sequence[str], others: Iterable[Column]) -> None:
    """Refuse bare dates beside a column that seems to hold their times of day."""
    for column in others:
        if (found - found.dt.normalize()).nunique() == 1 and column.cells.groupby(found).nunique().max() > 1:
            raise InputError(
                f"{column.path} has dates in {list(names)}, and {column.name!r} varies within them. If it holds the "
                f"time of day, add it, like columns.time = {json.dumps([*names, column.name])}."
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
    return read


def _unformatted(column: Column) -> pd.Series:
    texts = column.cells
    if not texts.str.fullmatch(WHOLE_TIME).all():
        texts = column.year_first(ADVICE)
        column.refuse(~texts.str.fullmatch(WHOLE_TIME), f"is not a date with its time. {ADVICE}")
    is_midnight = texts.str.contains(" 24:00", regex=False) | texts.str.contains("T24:00", regex=False)
    texts = texts.mask(is_midnight, texts[is_midnight].str.replace(END_OF_DAY, "00:00", regex=True))
    read = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
    # The general parser would take 2024-31-01 for a date.
    worded = texts[read.isna()].loc[lambda own: own.str.contains(r"[A-Za-z]{2}")]
    if len(worded):
        for form in (_usual_form(worded), "mixed"):  # the second is ten times as slow
            read = read.fillna(pd.to_datetime(worded[read.isna()], format=form, errors="coerce", utc=True))
    return read + pd.to_timedelta(is_midnight.astype(int), "D")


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
