"""The results of a run, rounded for reading. The files hold every row and digit."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from rich import box
from rich.table import Table

from fipsdask.api import Vector
from fipsdask.model.labels import counted
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.results import Estimates, Results
from fipsdask.terminal.console import out, plain, say

MOST_ROWS = 20
UNLIMITED = 10_000  # columns of text: a table that is too wide is better wrapped by the terminal than cut short


def show_results(job: Job, results: Results, truth: Mapping[str, Vector] | None = None) -> None:
    for name, estimates in results.tables.items():
        say(f"\n{name}")
        table = _table(estimates, None if truth is None else truth[name])
        table.width = out.measure(table, options=out.options.update_width(UNLIMITED)).maximum
        out.print(table, crop=False, width=table.width)
        if (more := len(estimates.values) - MOST_ROWS) > 0:
            say(f"... and {counted(more, 'more row')} in {job.output.table(name).name}")
    used, missing = len(job.problem.obs), len(job.problem.left_out)
    files = [job.output.posterior.name, *(job.output.table(name).name for name in results.tables)]
    say(f"\nObservations: {used:,} used, {missing:,} left out as NaN")
    say(f"Degrees of freedom for signal (DOFS): {results.dofs:,.2f} of {len(job.problem.prior):,}")
    say(f"Reduced chi-squared: {results.reduced_chi2:.3f} (near 1 if the errors are as stated)")
    say(f"Wrote {', '.join(files)} in {job.output.folder}")


def _table(estimates: Estimates, truth: Vector | None) -> Table:
    labels, values = estimates.labels().head(MOST_ROWS), estimates.values.head(MOST_ROWS)
    if len(estimates.space.blocks) == 1:
        labels = labels.iloc[:, 1:]
    if truth is not None:
        values = values.assign(truth=truth.values[:MOST_ROWS])
    figures = pd.DataFrame([_figures(row) for _, row in values.iterrows()])
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in labels:
        table.add_column(plain(name), no_wrap=True)
    for name in figures:
        table.add_column(name, justify="right", no_wrap=True)
    for row in np.hstack([labels, figures]):
        table.add_row(*map(plain, row))
    return table


def _figures(row: pd.Series) -> dict[str, str]:
    form = _form(row.posterior_std)
    figures = {
        stage: f"{row[f'{stage}_mean']:{form}} ± {row[f'{stage}_std']:{form}}" for stage in ("prior", "posterior")
    }
    if "truth" in row:
        figures["truth"] = f"{row.truth:{form}}"
    figures["reduction"] = f"{row.reduction:.0%}" if np.isfinite(row.reduction) else "nan"
    return figures | {name: f"{value:{form}}" for name, value in row.filter(regex="^q").items()}


def _form(std: float) -> str:
    """Return the format that shows three decimals, or more if a std needs them for its first two digits."""
    if not 1e-6 < std < 1e6:
        return ".4g"
    return f".{max(3, 1 - int(np.floor(np.log10(std)))) if std < 100 else 0}f"
