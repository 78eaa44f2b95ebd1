"""A Prefect flow that keeps the results of a run file up to date. docs/schedules.md describes it.

python flow.py run.toml                       # run once
python flow.py run.toml --cron "17 * * * *"   # serve a schedule, until stopped
"""

import argparse
import logging
import re
from pathlib import Path

import fipsdask as fd

try:
    from prefect import flow, task
    from prefect.artifacts import create_table_artifact
    from prefect.cache_policies import NO_CACHE
except ModuleNotFoundError:
    raise SystemExit("This flow needs Prefect. In fipsdask's folder, run: pip install '.[prefect]'") from None

MOST_ROWS = 1000  # of a table in an artifact


def may_pass(task, task_run, state) -> bool:
    """Return whether an error may go away by itself. Bad input stays bad."""
    return not isinstance(state.result(raise_on_failure=False), fd.InputError)


# A Run holds a lock and a cluster, so Prefect cannot hash it. It knows by itself what is left to do.
stage = task(retries=2, retry_delay_seconds=[10, 60], retry_condition_fn=may_pass, cache_policy=NO_CACHE)


@stage
def ingest(run: fd.Run) -> None:
    run.ingest()


@stage
def solve(run: fd.Run) -> None:
    run.solve()


@stage
def publish(run: fd.Run) -> None:
    run.publish()


@stage
def show_totals(run: fd.Run) -> None:
    """Make an artifact of each table of totals. Its cells are shown as text, which Markdown's would not be."""
    settings = run.settings
    for name, table in run.tables().items():
        if name in {"total", *settings.totals, *settings.aggregates}:
            create_table_artifact(
                table.head(MOST_ROWS).to_dict("records"),
                key=slug(f"{settings.output.name} {name}"),
                description=f"{min(len(table), MOST_ROWS):,} of the {len(table):,} rows of `{name}.csv`",
            )


def slug(text: str) -> str:
    """Return text in the letters that Prefect allows in a key."""
    return re.sub("[^a-z0-9]+", "-", text.lower())


@flow
def inversion(file: str) -> None:
    logging.getLogger("distributed").setLevel(logging.WARNING)  # or Prefect shows every connection that Dask makes
    with fd.Run(file, wait=True) as run:
        ingest(run)
        solve(run)
        publish(run)
        show_totals(run)


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a run file as a Prefect flow, once or on a schedule.")
    parser.add_argument("file", type=Path, help="a TOML run file")
    parser.add_argument("--name", help="of the deployment; by default the run file's folder and name")
    schedule = parser.add_mutually_exclusive_group()
    schedule.add_argument("--cron", help='when to run, in UTC, such as "17 * * * *"')
    schedule.add_argument("--every", type=float, metavar="SECONDS", help="the time between runs")
    given = parser.parse_args()
    if not (file := given.file.resolve()).is_file():
        parser.error(f"There is no run file {file}.")
    if given.cron is None and given.every is None:
        inversion(str(file))
    else:
        name = given.name or slug(f"{file.parent.name} {file.stem}")
        inversion.serve(name, cron=given.cron, interval=given.every, parameters={"file": str(file)}, limit=1)


# Dask's workers import this file again, and must not start a flow of their own.
if __name__ == "__main__":
    main()
