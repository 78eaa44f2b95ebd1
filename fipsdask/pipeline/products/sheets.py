"""A table of results, as the files, the report and the terminal take it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from fipsdask.countries import Country
from fipsdask.linalg.arrays import cut
from fipsdask.model.space import BLOCK, Space
from fipsdask.report.rounding import rounded

# A spreadsheet runs a cell that starts like this, unless it is a plain number.
FORMULA = r"^(?![+-]?\d*\.?\d+(?:e[+-]?\d+)?$)(?=\s*[=+@-])"
SLAB_ROWS = 2**16
REGION_LEVELS = ("country", "region")


@dataclass(frozen=True)
class ResultTable:
    labels: pd.DataFrame  # text
    values: pd.DataFrame  # numbers, row by row with the labels
    caption: str = ""  # how to read it
    shown: Mapping[str, str] | None = None  # the columns to be read, if not all, and their names there
    units: str = ""
    known: Mapping[str, Country] = field(default_factory=dict)  # the countries among the labels

    @classmethod
    def of(cls, frame: pd.DataFrame, caption: str = "") -> ResultTable:
        """Label the rows by the frame's index."""
        return cls(as_text(frame.index).fillna(""), frame.reset_index(drop=True), caption)

    def head(self, count: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the labels and the rounded figures of the first rows, as text to be read."""
        labels, values = shortened(self.labels.head(count), self.known), self.values.head(count)
        if labels.shape[1] > 1 and BLOCK in labels and self.labels[BLOCK].nunique() == 1:
            labels = labels.drop(columns=BLOCK)
        if self.shown is not None:
            values = values[list(self.shown)].rename(columns=self.shown)
        return labels, pd.DataFrame([rounded(row) for row in values.to_dict("records")])

    def to_csv(self, path: Path) -> None:
        """Write every digit. Text that a spreadsheet would take for a formula gets an apostrophe in front."""
        for some in cut(len(self.values), SLAB_ROWS) or [slice(0, 0)]:
            labels = self.labels.iloc[some].apply(_inert)
            labels.columns = _inert(labels.columns)
            table = pd.concat([labels, self.values.iloc[some]], axis=1)
            for level in [level for level in REGION_LEVELS if level in labels and self.known][:1]:
                own = [self.known.get(name, Country(name, "")) for name in self.labels[level].iloc[some]]
                table[["name", "iso3"]] = pd.DataFrame(own, table.index, ["name", "iso3"]).apply(_inert)
            if self.units:
                table["units"] = _inert(pd.Series([self.units]))[0]
            table.to_csv(path, index=False, header=not some.start, mode="a" if some.start else "w")


def shortened(labels: pd.DataFrame, known: Mapping[str, Country]) -> pd.DataFrame:
    """Return the labels with countries by their short names."""
    names = {spelled: country.name for spelled, country in known.items()}
    return labels.assign(**{level: labels[level].replace(names) for level in REGION_LEVELS if level in labels})


def labels_of(space: Space) -> pd.DataFrame:
    """Return the labels as text, block first. A level that a block lacks is empty."""
    blocks = [as_text(index).assign(**{BLOCK: block}) for block, index in space.blocks.items()]
    return pd.concat(blocks, ignore_index=True)[space.index.names].fillna("")


def as_text(index: pd.Index) -> pd.DataFrame:
    frame = index.to_frame(index=False)
    return frame.astype(str).where(frame.notna())


def _inert(text: Any) -> Any:
    return text.astype(object).str.replace(FORMULA, "'", regex=True)
