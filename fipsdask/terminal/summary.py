"""The results of a run, rounded for reading. The files hold every row and digit."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from rich import box
from rich.table import Table

from fipsdask.model.labels import counted
from fipsdask.model.vector import Vector
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.products.results import Results
from fipsdask.pipeline.products.sheets import ResultTable
from fipsdask.terminal.console import out, plain, say

MOST_ROWS = 20
UNLIMITED = 10_000  # columns of text: a table that is too wide is better wrapped by the terminal than cut short


def show_results(job: Job, results: Results, truth: Mapping[str, Vector] | None = None) -> None:
    for name, sheet in results.tables.items():
        title = f"{name} ({sheet.units})" if sheet.units else name
        say(f"\n{title}: {sheet.caption}" if sheet.caption else f"\n{title}")
        table = _table(sheet, (truth or {}).get(name))
        table.width = out.measure(table, options=out.options.update_width(UNLIMITED)).maximum
        out.print(table, crop=False, width=table.width)
        if (more := len(sheet.values) - MOST_ROWS) > 0:
            say(f"... and {counted(more, 'more row')} in {job.output.table(name).name}")
    files = [job.output.posterior.name, *results.files]
    used, missing = len(job.problem.obs), len(job.problem.left_out)
    say(f"\nObservations: {used:,} used" + (f", {missing:,} left out as NaN" if missing else ""))
    for (what, reason), count in job.built.left_out.items():
        if count and not (count == missing and "NaN" in reason):
            say(f"Left out {count:,} of the {what}: {reason}")
    for note in job.built.notes:
        say(note)
    for name, figure in results.figures.items():
        say(f"{name}: {figure}")
    say(f"Wrote {', '.join(files)} in {job.output.folder}")


def _table(sheet: ResultTable, truth: Vector | None) -> Table:
    if truth is not None:
        values = sheet.values.copy()
        values.insert(values.columns.get_loc("reduction"), "truth", truth.values)
        sheet = replace(sheet, values=values)
    labels, figures = sheet.head(MOST_ROWS)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in labels:
        table.add_column(plain(name), no_wrap=True)
    for name in figures:
        table.add_column(name, justify="right", no_wrap=True)
    for row in np.hstack([labels, figures]):
        table.add_row(*map(plain, row))
    return table
