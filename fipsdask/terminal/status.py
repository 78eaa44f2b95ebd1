"""What `fipsdask status` says. The large libraries load only to check the inputs, after the rest has been said."""

import time
from pathlib import Path

from fipsdask.monitor import journal
from fipsdask.monitor.figures import Figures
from fipsdask.study.settings.output import OWN, output_of
from fipsdask.terminal.console import moment, say
lazy from fipsdask.pipeline import record
lazy from fipsdask.pipeline.bucket import output_for
lazy from fipsdask.study.settings.loading import load

LATE_SECONDS = 30


def show_status(file: Path) -> None:
    own = output_of(file) / OWN
    figures = journal.read(own)
    say(f"No run on {own.parent} is on record." if figures is None else describe(figures))
    if figures is not None and figures.state == "running":
        return
    if figures is not None and figures.report and (own.parent / Path(figures.report).name).exists():
        say(f"Its report is {figures.report}")
    if (report := own / journal.REPORT).exists():
        say(f"Dask's performance report is {report}.")
    say(_freshness(file))


def _freshness(file: Path) -> str:
    settings = load(file)
    output = output_for(settings)
    last, results = record.Record.read(output.own / record.FILE), output.results()
    if not results:
        return "There are no results."
    if not last.results or last.inputs != record.of_inputs(settings):
        return "The results are out of date: the run file, its inputs or fipsdask changed after they were written."
    if last.results != record.of_results(results):
        return "The results are out of date: some were edited or removed after they were written."
    return "The results are up to date."


def describe(figures: Figures) -> str:
    when, took = moment(figures.updated), figures.facts["elapsed"]
    if figures.state == "running":
        facts = figures.facts | ({"dashboard": figures.dashboard} if figures.dashboard else {})
        late = f" These figures are of {when}." if time.time() - figures.updated > LATE_SECONDS else ""
        first = f"Running since {moment(figures.started)}, as process {figures.process} on {figures.host}.{late}"
        return "\n".join([first, *(f"{name:<15}{value}" for name, value in facts.items())])
    if figures.state == "finished":
        return f"The last run finished at {when}, " + (f"after {took}." if figures.plan else "with nothing to do.")
    how = "failed" if figures.state == "failed" else "was killed"
    return f"The last run {how} at {when}, after {took}, in the stage '{figures.stage}'.\n{figures.reason}".strip()
