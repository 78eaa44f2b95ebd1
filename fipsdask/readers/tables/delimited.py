"""Find a table's header, whatever lies above it, and parse the rows below into columns of text."""

import csv
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from io import StringIO
from itertools import islice, pairwise
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from fipsdask.errors import InputError
from fipsdask.model.names import match
from fipsdask.readers.paths import on_disk
from fipsdask.readers.tables.cells import Column
from fipsdask.readers.tables.encoding import read_lines

SEPARATORS = ",;\t|"
SPACES = " "  # as a separator, any run of white space
PADDING = ' \t\xa0\ufeff"'  # all that an empty cell can hold
MOST_TITLE_LINES = 200
AS_TEXT = {"header": None, "dtype": "str", "keep_default_na": False, "skipinitialspace": True}

type Finder = Callable[[str, set[str]], str | None]


@dataclass(frozen=True)
class TextFile:
    path: Path
    comments: list[str]  # the lines at the top, up to the last comment
    head: dict[int, str]  # the first lines that are neither comments nor empty, by their numbers
    top: dict[int, str]  # all lines down to those

    @classmethod
    def read(cls, path: Path) -> Self:
        top, head = dict[int, str](), dict[int, str]()
        for number, line in enumerate(read_lines(path), 1):
            top[number] = line
            if line.strip() and line[0] != "#":
                head[number] = line
            if len(head) == MOST_TITLE_LINES:
                break
        comments = "".join(islice(top.values(), min(head, default=len(top) + 1) - 1))
        return cls(path, comments.rstrip().split("\n"), head, top)

    def table(self, line: int, separator: str) -> TextTable:
        """Return the table whose header is on a line, where it can be written as a comment."""
        text = self.top.get(line, "").lstrip("#")[: csv.field_size_limit()]
        text = " ".join(text.split()) if separator == SPACES else text
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        return TextTable(self, line, separator, [cell.strip() for cell in cells])

    def search(
        self, names: Sequence[str], usual: Sequence[str] = (), separators: str = SEPARATORS, find: Finder = match
    ) -> TextTable | None:
        """Return the table whose header has most of some columns, or None if no line names any.

        The user asked for `names`, so they count before the `usual` ones in a tie. `find` looks up a name in a header.
        """
        last_words = {name: re.split(r"[\s_]", name.casefold())[-1] for name in (*names, *usual)}
        best, top_rank = None, (1, False, 0, False, 0)
        for line in (*self.head, len(self.comments)):
            text = self.top.get(line, "").casefold()
            likely = [name for name, word in last_words.items() if word in text]
            if (min(len(likely), 2), True, len(likely)) < top_rank[:3]:  # which rules out the rows of data quickly
                continue
            for table in self._ways(line, separators):
                found = {name: own for name in likely if (own := find(name, set(table.header)))}
                count, is_parted = len(set(found.values())), table.separator != SPACES and len(table.header) > 1
                # The words of a title can name columns too, so they give way to cells between separators.
                if (rank := (min(count, 2), is_parted, count, table.is_distinct, len(found.keys() & names))) > top_rank:
                    best, top_rank = table, rank
        return best

    def _ways(self, line: int, separators: str) -> Iterator[TextTable]:
        """Yield the ways to read a line as a header, alone or with the line above."""
        for separator in separators:
            table = self.table(line, separator)
            ways = [way for way in (table, table.stacked()) if way]
            yield from [way for way in ways if way.is_distinct] or ways


@dataclass(frozen=True)
class TextTable:
    file: TextFile
    line: int  # of the header
    separator: str
    header: list[str]
    has_remarks: bool = False  # whether rows can have further cells, which nothing names

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def is_distinct(self) -> bool:
        return len(set(self.header) - {""}) == len(self.header) - self.header.count("")

    def stacked(self) -> Self | None:
        """Return the table with a header of two rows, such as "co2" above "stdev", if the row above fits."""
        above = self.file.table(self.line - 1, self.separator).header
        if len(above) != len(self.header):
            return None
        pairs = zip(above, self.header, strict=True)
        return replace(self, header=[f"{top} {name}" if top.strip("-") else name for top, name in pairs])

    def columns(self, names: Collection[str], comments: bool = True) -> dict[str, Column]:
        """Return the named columns, without empty rows, repeats of the header and, unless told, `#` comments."""
        if any(self.header.count(name) > 1 for name in names):
            raise InputError(
                f"{self.path}, line {self.line}: the header {self.header} repeats a name. Give each column its own."
            )
        used = sorted({0, *map(self.header.index, names)})
        if (cells := self._regular(used)) is None:
            rows = self._rows(comments)
            found = pd.read_csv(StringIO("\n".join(rows.tolist())), sep=self.separator, usecols=used, **AS_TEXT)
            cells = {place: found[place].str.strip().set_axis(rows.index) for place in used}
        return {name: Column(self.path, name, cells[self.header.index(name)].rename(name)) for name in names}

    def _regular(self, used: list[int]) -> dict[int, pd.Series] | None:
        """Parse a table straight from its file, if it has no quotes and each line is a row like the header."""
        if self.separator == SPACES or not self.header[-1]:
            return None
        places = list(map(str, range(len(self.header))))
        wanted = {places[place]: pa.large_string() for place in used}
        with on_disk(self.path) as local, pa.OSFile(str(local)) as raw, suppress(ValueError):
            if any(b'"' in piece for piece in iter(lambda: raw.read(2**20), b"")):
                return None
            raw.seek(0)
            table = arrow_csv.read_csv(
                raw,
                arrow_csv.ReadOptions(column_names=places, skip_rows=self.line),
                arrow_csv.ParseOptions(delimiter=self.separator, quote_char=False, ignore_empty_lines=False),
                arrow_csv.ConvertOptions(column_types=wanted, include_columns=list(wanted)),
            )
            lines = pd.RangeIndex(len(table)) + self.line + 1
            cells = {place: _stripped(table[str(place)]).to_pandas().set_axis(lines) for place in used}
            first, heading = cells[0], self.file.table(self.line, self.separator).header[0]
            if len(first) and not (first.isin(["", heading]) | first.str.startswith(("#", "\ufeff"))).any():
                return cells
        return None

    def _rows(self, comments: bool) -> pd.Series:
        """Return the text of each row of data by its line, and refuse one that does not fit the header."""
        mark, lines = self.separator, islice(read_lines(self.path), self.line - 1, None)
        heading, *texts = (" ".join(line.split()) if mark == SPACES else line.rstrip("\n") for line in lines)
        rows = pd.Series(texts, pd.RangeIndex(len(texts)) + self.line + 1, "str")
        bare = rows = rows[~rows.str.startswith("#") | rows.str.startswith("#N/A")] if comments else rows
        if any('"' in text for text in texts):
            rows = self._joined(rows)
            bare = rows.str.replace(f'(^|[{mark}]) *"(?:[^"]|"")+"', r"\1x", regex=True)  # hides quoted separators
        is_data = ~rows.str.strip(PADDING + mark).isin(["", heading.lstrip("#").strip(PADDING + mark)])
        if not is_data.any():
            raise InputError(f"{self.path} has no rows below its header. Give it some, or leave the file out.")
        last = max(place for place, name in enumerate(self.header) if name)
        ends = (bare, bare.str.rstrip(PADDING + mark))  # since empty cells can follow the last name
        marks, inner = (pc.count_substring(pa.chunked_array(own), mark).to_numpy() for own in ends)
        if (is_ragged := is_data & ((marks < last) | ((inner > last) & (not self.has_remarks)))).any():
            raise InputError(
                f"{self.path}, line {is_ragged.idxmax()}: the cells {rows[is_ragged.idxmax()]!r} do not fit the header "
                f"{self.header}. Give one for each column, and put quotes around any that holds {self.separator!r}. "
                "If the file was cut short, copy it again."
            )
        return rows[is_data]

    def _joined(self, rows: pd.Series) -> pd.Series:
        """Put each row on one line, where a quoted cell runs over several."""
        if not rows.str.contains(f'(?:^|[{self.separator}]) *"(?:[^"]|"")*$').any():
            return rows
        lines, starts = rows.tolist(), [0]
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        try:
            starts.extend(reader.line_num for _ in reader)
        except csv.Error as error:
            line = rows.index[starts[-1]]
            raise InputError(f"{self.path}, line {line}: {error}. Look for an unclosed quote.") from None
        return pd.Series([" ".join(lines[start:end]) for start, end in pairwise(starts)], rows.index[starts[:-1]])


def _stripped(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Strip white space, unless all cells start and end with a printed ASCII character, which is quicker to see."""
    for chunk in cells.chunks:
        _, offsets, text = chunk.buffers()
        starts, letters = np.frombuffer(offsets, np.int64, len(chunk) + 1), np.frombuffer(text or b"", np.int8)
        if len(letters) and min(letters.take(at, mode="clip").min() for at in (starts, starts - 1)) <= ord(" "):
            return pc.utf8_trim_whitespace(cells)
    return cells
