"""The tables and figures that a run reports."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fipsdask.api import Operator, Posterior, Space, quantiles
from fipsdask.config.schema import Draws
from fipsdask.model.space import BLOCK

# A spreadsheet runs a cell that starts like this, unless it is a plain number.
FORMULA = r"^(?![+-]?\d*\.?\d+(?:e[+-]?\d+)?$)(?=\s*[=+@-])"


@dataclass(frozen=True)
class Estimates:
    """An aggregate's figures, with a row for each label of `space`."""

    space: Space
    values: pd.DataFrame

    def labels(self) -> pd.DataFrame:
        """Return the labels as text, block first. A level that a block lacks is empty."""
        blocks = [
            index.to_frame(index=False).astype(str).assign(**{BLOCK: block})
            for block, index in self.space.blocks.items()
        ]
        return pd.concat(blocks, ignore_index=True)[self.space.index.names].fillna("")

    def to_csv(self, path: Path) -> None:
        """Write every digit. Text that a spreadsheet would take for a formula gets an apostrophe in front."""
        labels = self.labels().apply(_inert)
        labels.columns = _inert(labels.columns)
        pd.concat([labels, self.values], axis=1).to_csv(path, index=False)


def _inert(text: Any) -> Any:
    return text.astype(object).str.replace(FORMULA, "'", regex=True)


@dataclass(frozen=True)
class Results:
    tables: Mapping[str, Estimates]
    dofs: float
    reduced_chi2: float


def summarize(posterior: Posterior, aggregates: Mapping[str, Operator], draws: Draws | None) -> Results:
    """Compute every aggregate's table. Their quantiles all come from one generation of draws."""
    frames = [_moments(posterior, W) for W in aggregates.values()]
    if draws is not None:
        states = posterior.draws(draws.count, draws.seed)
        found = quantiles([W @ states for W in aggregates.values()], draws.quantiles)
        for frame, columns in zip(frames, found, strict=True):
            frame[[f"q{q}" for q in draws.quantiles]] = columns.to_numpy()
    tables = {name: Estimates(W.rows, frame) for (name, W), frame in zip(aggregates.items(), frames, strict=True)}
    return Results(tables, posterior.dofs, posterior.reduced_chi2)


def _moments(posterior: Posterior, W: Operator) -> pd.DataFrame:
    means = {"prior_mean": (W @ posterior.problem.prior).values, "posterior_mean": (W @ posterior.mean).values}
    return pd.DataFrame(means).join(posterior.uncertainty(W).reset_index(drop=True))
