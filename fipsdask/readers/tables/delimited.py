"""Split a text table into named columns of text, whatever lies above its header."""

import csv
import io
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from operator import itemgetter
from pathlib import Path

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.readers.tables.cells import Column
from fipsdask.readers.tables.encoding import read_text

SEPARATORS = ",;\t|"
SPACES = " "  # as a separator, any run of white space
MOST_TITLE_LINES = 200


@dataclass(frozen=True)
class Sheet:
    path: Path
    lines: list[str]
    start: int  # the header's place in `lines`
    separator: str
    header: list[str]

    def columns(self, names: Collection[str], comments: bool = False) -> dict[str, Column]:
        """Return the named columns, without empty rows, repeats of the header and, if asked, `#` comments."""
        if any(self.header.count(name) > 1 for name in names):
            raise InputError(
                f"{self.path}, line {self.start + 1}: the header {self.header} repeats a name. "
                "Give each column its own."
            )
        # One flat list of only the wanted cells, since a list per row is slow to collect and large.
        pick = itemgetter(0, *map(self.header.index, names))
        width = max(place for place, name in enumerate(self.header) if name) + 1
        heading = _split(self.lines[self.start], self.separator)
        numbers: list[int] = []
        cells: list[str] = []
        for line, row in self._rows(comments):
            first = row[0].strip(" \t\xa0\ufeff") if row else ""
            if (not first and not "".join(row).strip()) or (first == heading[0] and _stripped(row) == heading):
                continue
            if len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
                raise InputError(
                    f"{self.path}, line {line}: the cells {_stripped(row)} do not fit the header {self.header}. "
                    f"Give one for each column, and put quotes around any that holds {self.separator!r}. "
                    "If the file was cut short, copy it again."
                )
            numbers.append(line)
            cells.extend(pick(row))
        if not numbers:
            raise InputError(f"{self.path} has no rows below its header. Give it some, or leave the file out.")
        index = pd.Index(np.array(numbers))
        return {
            name: Column(self.path, name, pd.Series(_stripped(cells[place :: len(names) + 1]), index, dtype=object))
            for place, name in enumerate(names, 1)
        }

    def stacked(self) -> Sheet | None:
        """Return the table with a header of two rows, such as "co2" above "stdev", if the row above fits."""
        above = _split(self.lines[self.start - 1].lstrip("#"), self.separator) if self.start else []
        if len(above) != len(self.header):
            return None
        pairs = zip(above, self.header, strict=True)
        return replace(self, header=[f"{top} {name}" if top.strip("-") else name for top, name in pairs])

    def _rows(self, comments: bool) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and the cells of each row below the header."""
        above = self.start + 1
        body = self.lines[above:]
        if comments:
            body = ["" if line[0] == "#" and not line.startswith("#N/A") else line for line in body]
        if self.separator == SPACES:
            yield from enumerate(map(str.split, body), above + 1)
            return
        reader = csv.reader(body, delimiter=self.separator, skipinitialspace=True)
        done = 0
        try:
            for row in reader:
                if reader.line_num > done + 1:  # a stray quote would swallow the rows that follow it
                    list(csv.reader(body[done : reader.line_num], reader.dialect, strict=True))
                done = reader.line_num
                yield above + done, row
        except csv.Error as error:
            raise InputError(f"{self.path}, line {above + done + 1}: {error}. Look for an unclosed quote.") from None


def read_lines(path: Path) -> list[str]:
    return io.StringIO(read_text(path)).readlines()


def sheet(path: Path, lines: list[str], start: int, separator: str) -> Sheet:
    """Return the table whose header is `lines[start]`, which can be written as a comment."""
    return Sheet(path, lines, start, separator, _split(lines[start].lstrip("#"), separator))


def candidates(path: Path, lines: list[str], separators: str = SEPARATORS) -> Iterator[Sheet]:
    """Yield a table for each early line that is no comment and each separator, for the caller to know its header."""
    starts = (start for start, line in enumerate(lines) if line.strip() and not line.startswith("#"))
    for start in islice(starts, MOST_TITLE_LINES):
        for separator in separators:
            yield sheet(path, lines, start, separator)


def leading_comments(lines: list[str]) -> list[str]:
    """Return the comments and empty lines above the first other line."""
    return lines[: next((k for k, line in enumerate(lines) if line.strip() and line[0] != "#"), len(lines))]


def _split(line: str, separator: str) -> list[str]:
    if separator == SPACES:
        return line.split()
    return _stripped(next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True)))


def _stripped(cells: list[str]) -> list[str]:
    return list(map(str.strip, cells))
