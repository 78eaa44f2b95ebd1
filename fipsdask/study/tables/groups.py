"""Read a CSV table that says something of the state's labels: their groups, or their weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fipsdask.errors import InputError
from fipsdask.model.names import match, suggestion
from fipsdask.readers.tables.cells import Column
from fipsdask.readers.tables.delimited import TextFile


@dataclass(frozen=True)
class Table:
    path: Path
    index: pd.Index  # from the columns that are named after levels
    columns: Mapping[str, Column]  # the others

    @classmethod
    def read(cls, path: Path, levels: Mapping[str, pd.Index]) -> Table:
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
    if table := TextFile.read(path).search(list(levels)):
        names = [name for name in table.header if name]
        if not all(match(name, levels) for name in names):
            return table.columns(names, comments=False)  # a label can start with "#"
    raise InputError(
        f"{path} has no header that names a level of the state and a column of groups or weights, with commas, "
        f"semicolons or tabs between them. The levels are {list(levels)}."
    )
