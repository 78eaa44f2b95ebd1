"""Read a CSV table that says something of the state's labels: their groups, or their weights."""

import csv
import io
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fipsdask.errors import InputError
from fipsdask.model.names import match, suggestion
from fipsdask.readers.cells import Column
from fipsdask.readers.text import read_text

SEPARATORS = ",;\t|"


@dataclass(frozen=True)
class Table:
    path: Path
    index: pd.Index  # from the columns that are named after levels
    columns: Mapping[str, Column]  # the others

    @classmethod
    def read(cls, path: Path, levels: Mapping[str, pd.Index]) -> "Table":
        """Read a table, given the state's values of each level. Column names match in any letter case."""
        columns = _columns(path, levels)
        keys = {level: name for name in columns if (level := match(name, levels))}
        labels = pd.DataFrame({level: columns.pop(name).labels(levels[level]) for level, name in keys.items()})
        # Beside a block column, a level that the row's block lacks is empty.
        gaps = labels[["block"] if "block" in labels else list(labels)].isna().any(axis=1)
        for faulty, fault in ((gaps, "lacks a label"), (labels.duplicated(), "repeats an earlier row's labels")):
            if faulty.any():
                raise InputError(f"{path}, line {faulty.idxmax()}: the row {fault} in {list(keys)}. Fix or remove it.")
        return cls(path, labels.set_index(list(keys)).index, columns)

    def groups(self, name: str) -> pd.Series:
        return self._column(name).groups().set_axis(self.index).rename(name)

    def weights(self, name: str) -> pd.Series:
        return self._column(name).numbers().set_axis(self.index)

    def _column(self, name: str) -> Column:
        if (found := match(name, self.columns)) is None:
            raise InputError(f"{self.path} has no column {name!r} beside its labels. {suggestion(name, self.columns)}")
        return self.columns[found]


def _columns(path: Path, levels: Collection[str]) -> dict[str, Column]:
    lines = io.StringIO(read_text(path)).readlines()
    start, separator = _find_header(path, lines, levels)
    (_, header), *rows = _rows(path, lines, start, separator)
    named = {place: name for place, name in enumerate(header) if name}
    if len(set(named.values())) < len(named):
        raise InputError(f"{path}, line {start + 1}: the header {header} repeats a name. Give each column its own.")
    rows = [(line, cells) for line, cells in rows if cells != header]
    if not rows:
        raise InputError(f"{path} has no rows below its header. Give it one for each label.")
    for line, cells in rows:
        if len(cells) <= max(named) or any(cells[max(named) + 1 :]):
            raise InputError(
                f"{path}, line {line}: the cells {cells} do not fit the header {header}. "
                f"Give one for each column, and put quotes around any that holds {separator!r}."
            )
    numbers = [line for line, _ in rows]
    return {name: Column(path, name, pd.Series([row[k] for _, row in rows], numbers)) for k, name in named.items()}


def _find_header(path: Path, lines: list[str], levels: Collection[str]) -> tuple[int, str]:
    """Return the first line that names a level and some other column, and the separator under which it does."""
    for start, line in enumerate(lines):
        for separator in SEPARATORS:
            names = [cell.strip(' "\n') for cell in line.split(separator) if cell.strip()]
            if not line.startswith("#") and {match(name, levels) is None for name in names} == {True, False}:
                return start, separator
    raise InputError(
        f"{path} has no header that names a level of the state and a column of groups or weights, with commas, "
        f"semicolons or tabs between them. The levels are {list(levels)}."
    )


def _rows(path: Path, lines: list[str], start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row that is not empty."""
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield start + reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {start + reader.line_num}: {error}. Look for an unclosed quote.") from None
