"""The results of a run, rounded for reading. The files hold every row and digit."""

import numpy as np
from rich import box
from rich.table import Table

from fipsdask.model.labels import counted
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.products.overview import Overview
from fipsdask.pipeline.products.results import Results
from fipsdask.pipeline.products.sheets import ResultTable
from fipsdask.report.verdict import Level
from fipsdask.terminal.console import out, plain, say

MOST_ROWS = 20
STYLES = {Level.GOOD: "bold green", Level.DOUBTFUL: "bold yellow", Level.BAD: "bold red"}
UNLIMITED = 10_000  # columns of text: a table that is too wide is better wrapped by the terminal than cut short


def show_results(job: Job, results: Results) -> None:
    summary = results.overview
    _open(summary)
    for name, sheet in summary.tables.items():
        if name == "validation" and job.built.held_out is not None:
            continue  # whose scores follow
        title = f"{name} ({sheet.units})" if sheet.units else name
        say(f"\n{title}: {sheet.caption}" if sheet.caption else f"\n{title}")
        table = _table(sheet)
        table.width = out.measure(table, options=out.options.update_width(UNLIMITED)).maximum
        out.print(table, crop=False, width=table.width)
        if (more := len(sheet.values) - MOST_ROWS) > 0:
            say(f"... and {counted(more, 'more row')} in {job.output.table(name).name}")
    used = summary.facts[0]
    say(f"\n{used.name}: {used.value}, {used.notes[0]}")
    for what, reason, count in summary.left_out:
        say(f"Left out {count:,} of the {what}: {reason}")
    for note in job.built.notes:
        say(note)
    for name, figure in summary.figures.items():
        say(f"{name}: {figure}")
    files = dict.fromkeys("".join(name.partition("/")[:2]) for name in results.files)  # a folder for all that it holds
    say(f"Wrote {', '.join([job.output.posterior.name, *files])} in {job.output.folder}")
    if summary.verdict.level > Level.GOOD:  # since long tables scroll it away
        out.print(plain(f"{summary.verdict.title}. The reasons are above.", STYLES[summary.verdict.level]))


def _open(summary: Overview) -> None:
    out.print(plain(f"\n{summary.verdict.title}", STYLES[summary.verdict.level]))
    for finding in summary.verdict.findings:
        say(f"- {finding.text}" + (finding.advice and f"\n  Try: {finding.advice}"))
    if summary.totals:
        say(f"\n{summary.subject}".rstrip())
    for total in summary.totals:
        say(f"{total.name}: {total.value}; {'; '.join(total.notes)}")


def _table(sheet: ResultTable) -> Table:
    labels, figures = sheet.head(MOST_ROWS)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in labels:
        table.add_column(plain(name), no_wrap=True)
    for name in figures:
        table.add_column(name, justify="right", no_wrap=True)
    for row in np.hstack([labels, figures]):
        table.add_row(*map(plain, row))
    return table
