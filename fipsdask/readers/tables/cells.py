"""Turn a column of typed text into numbers, times or group names. What could be read in two ways is refused."""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unicodedata import normalize

import pandas as pd
import pyarrow as pa

from fipsdask.errors import InputError

NUMBER = r"(?i)[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|nan|inf|infinity)"
THOUSANDS = r"[+-]?[1-9]\d{0,2},\d{3}"
YEAR_LAST = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d{2})\b")
DATE_LENGTH = len("31/01/2024")
NO_VALUE = {"n/a", "#n/a", "nan", "null"}  # not "NA", which is Namibia and North America
BLANKS = {"", "-", "NA", "na", "NaN", "NaT", "None", *NO_VALUE, *map(str.upper, NO_VALUE)}


@dataclass(frozen=True)
class Column:
    path: Path
    name: str
    cells: pd.Series  # text, indexed by line number

    def numbers(self, blanks: Collection[str] = ("",)) -> pd.Series:
        """Return floats, and NaN for `blanks`. A comma is the decimal mark if some cell proves it."""
        with suppress(ValueError):  # plain numbers
            return _floats(self.cells)
        texts = self.cells.mask(self.cells.isin(blanks), "nan")
        with suppress(ValueError):  # and blanks
            return _floats(texts)
        has_comma = texts.str.contains(",")
        if texts[has_comma].str.fullmatch(THOUSANDS).all() or texts.str.contains(r"\.").any():
            self.refuse(has_comma, "could have a decimal comma or a thousands separator. Write it like 1234.5")
        texts = texts.str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-")
        self.refuse(~texts.str.fullmatch(NUMBER), "is not a number. Write it like 1234.5")
        return _floats(texts)

    def groups(self) -> pd.Series:
        """Return names, and NaN for empty cells."""
        spellings: dict[str, str] = {}

        def name(text: str) -> str | None:
            text = normalize("NFC", text)
            if text.casefold() in NO_VALUE:
                raise ValueError("could be a group or a missing value. Leave the cell empty for no group")
            if (first := spellings.setdefault(text.casefold(), text)) != text:
                raise ValueError(f"differs from {first!r} only in case. Spell each group in one way")
            return text or None

        return self._map(name)

    def labels(self, like: pd.Index) -> pd.Series:
        """Return labels of the type of `like`, the state's values of this level, and NaN for empty cells."""
        if like.dtype.kind in "fiu":
            return self.numbers()
        if isinstance(like, pd.DatetimeIndex):
            dated = replace(self, cells=self.year_first("Write dates like 2024-01-31"))
            return dated._map(lambda text: _time(text, like.tz) if text else pd.NaT)
        exact = {str(value): value for value in like}
        folded = {_folded(text): value for text, value in exact.items()}
        loose = folded if len(folded) == len(exact) else {}
        return self._map(lambda text: exact.get(text, loose.get(_folded(text), text or None)))

    def year_first(self, advice: str) -> pd.Series:
        """Return the cells with dates such as 31/01/2024 turned to 2024-01-31, if some cell proves their order."""
        heads = self.cells.str[:DATE_LENGTH]
        dates = {head: parts for head in heads.unique() if (parts := YEAR_LAST.match(head))}
        if not dates:
            return self.cells
        day_first = _is_day_first(dates.values())
        unclear = [
            head
            for head, parts in dates.items()
            if len(parts[3]) == 2 or (day_first is None and int(parts[1]) != int(parts[2]))
        ]
        self.refuse(heads.isin(unclear), f"could have its day, month and year in another order. {advice}")
        order = r"\3-\2-\1" if day_first else r"\3-\1-\2"
        turned = {head: YEAR_LAST.sub(order, head) if head in dates else head for head in heads.unique()}
        return heads.map(turned).astype("str") + self.cells.str[DATE_LENGTH:]

    def refuse(self, faulty: pd.Series, fault: str) -> None:
        """Raise for the first faulty cell, if there is one."""
        if faulty.any():
            raise self._error(faulty.idxmax(), fault)

    def _error(self, line: int, fault: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {self.cells[line]!r} in column {self.name!r} {fault}.")

    def _map(self, convert: Callable[[str], Any]) -> pd.Series:
        """Convert each distinct cell once."""
        codes, texts = self.cells.factorize()
        converted = []
        for text in texts:
            try:
                converted.append(convert(text))
            except ValueError as error:
                raise self._error((self.cells == text).idxmax(), str(error)) from None
        if converted == texts.tolist():
            return self.cells.rename(self.name)
        return pd.Series(pd.Series(converted).array.take(codes), self.cells.index, name=self.name)


def _floats(texts: pd.Series) -> pd.Series:
    return pd.Series(pa.chunked_array(texts).cast("float64").to_numpy(), texts.index, name=texts.name, copy=False)


def _folded(text: str) -> str:
    return normalize("NFC", text).casefold()


def _is_day_first(dates: Iterable[re.Match[str]]) -> bool | None:
    """Return the order that dates with a day above 12 prove, or None if they prove neither or both."""
    pairs = [(int(parts[1]), int(parts[2])) for parts in dates]
    orders = {first > second for first, second in pairs if max(first, second) > 12}
    return orders.pop() if len(orders) == 1 else None


def _time(text: str, zone: Any) -> pd.Timestamp:
    try:
        time = pd.Timestamp(text)
    except ValueError:
        raise ValueError("is not a time. Write it like 2024-01-31 or 2024-01-31 12:00") from None
    if time.tz is None:
        return time.tz_localize(zone)
    if zone is None and time.utcoffset():
        raise ValueError("has a time zone, but the state's times have none. Write it as the state does")
    return time.tz_convert(zone)
