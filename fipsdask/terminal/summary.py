"""The results of a run, rounded for reading. The files hold every row and digit."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from rich import box
from rich.table import Table

from fipsdask.api import Vector
from fipsdask.model.labels import counted
from fipsdask.model.space import BLOCK
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.results import Results
from fipsdask.pipeline.sheets import Sheet
from fipsdask.solvers.protocol import Estimate
from fipsdask.terminal.console import out, plain, say
from fipsdask.terminal.figures import rounded

MOST_ROWS = 20
UNLIMITED = 10_000  # columns of text: a table that is too wide is better wrapped by the terminal than cut short


def show_results(job: Job, results: Results, truth: Mapping[str, Vector] | None = None) -> None:
    for name, sheet in results.tables.items():
        say(f"\n{name}: {sheet.caption}" if sheet.caption else f"\n{name}")
        table = _table(sheet, (truth or {}).get(name))
        table.width = out.measure(table, options=out.options.update_width(UNLIMITED)).maximum
        out.print(table, crop=False, width=table.width)
        if (more := len(sheet.values) - MOST_ROWS) > 0:
            say(f"... and {counted(more, 'more row')} in {job.output.table(name).name}")
    used, missing = len(job.problem.obs), len(job.problem.left_out)
    files = [job.output.posterior.name, *(job.output.table(name).name for name in results.tables)]
    say(f"\nObservations: {used:,} used, {missing:,} left out as NaN")
    say(f"Degrees of freedom for signal (DOFS): {_with_error(results.dofs)} of {len(job.problem.prior):,}")
    say(f"Reduced chi-squared: {results.reduced_chi2:.3f} (near 1 if the errors are as stated)")
    say(f"Log evidence: {_with_error(results.log_evidence)}")
    say(f"Wrote {', '.join(files)} in {job.output.folder}")


def _with_error(estimate: Estimate) -> str:
    return f"{estimate.value:,.2f}" + (f" ± {estimate.error:.2g} (Monte Carlo error)" if estimate.error else "")


def _table(sheet: Sheet, truth: Vector | None) -> Table:
    labels, values = sheet.labels.head(MOST_ROWS), sheet.values.head(MOST_ROWS)
    if labels.shape[1] > 1 and BLOCK in labels and sheet.labels[BLOCK].nunique() == 1:
        labels = labels.drop(columns=BLOCK)
    if sheet.shown is not None:
        values = values[list(sheet.shown)].rename(columns=sheet.shown)
    if truth is not None:
        values = values.copy()
        values.insert(values.columns.get_loc("reduction"), "truth", truth.values[:MOST_ROWS])
    figures = pd.DataFrame([rounded(row) for row in values.to_dict("records")])
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in labels:
        table.add_column(plain(name), no_wrap=True)
    for name in figures:
        table.add_column(name, justify="right", no_wrap=True)
    for row in np.hstack([labels, figures]):
        table.add_row(*map(plain, row))
    return table
