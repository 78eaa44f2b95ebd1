"""The command line. Large modules load on first use, so that `--help` and a faulty run file answer at once."""

import gc
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

import fipsdask
from fipsdask.terminal import console
lazy from fipsdask.demo import folder, truth, world
lazy from fipsdask.pipeline.products.results import Results
lazy from fipsdask.pipeline.run import Run
lazy from fipsdask.pipeline.scenarios import prepare_all
lazy from fipsdask.runtime.clusters.local import warm_up
lazy from fipsdask.study.settings.json_schema import schema_text
lazy from fipsdask.study.settings.loading import load
lazy from fipsdask.terminal.status import show_status
lazy from fipsdask.terminal.summary import show_results

app = typer.Typer(
    help=fipsdask.__doc__,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

SCHEMA_FILE = "fipsdask.schema.json"
WORKERS_MODULES = [
    "fipsdask.posterior.calibration",  # which imports every solver, the stores and the draws
    "fipsdask.draws.summary",
    "fipsdask.report.page",
    "matplotlib.figure",
    "matplotlib.backends.backend_svg",
]

File = Annotated[Path, typer.Argument(metavar="FILE", help="A TOML run file.")]
Kind = Annotated[
    str | None, typer.Option("--cluster", metavar="KIND", help="Where to run: local, existing, slurm or pbs.")
]
Address = Annotated[
    str | None, typer.Option("--address", metavar="ADDRESS", help="A running scheduler, such as tls://node1:8786.")
]


def _show_version(asked: bool) -> None:
    if asked:
        console.say(f"fipsdask {fipsdask.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def init(file: Annotated[Path, typer.Argument(metavar="[FILE]", help="The file to write.")] = Path("run.toml")) -> None:
    """Write a commented run file, from footprints to national totals, and beside it a schema for editors."""
    with console.reporting():
        with file.open("x", encoding="utf-8") as written:
            written.write(f"#:schema ./{SCHEMA_FILE}\n")
            written.write((files("fipsdask.study.settings") / "template.toml").read_text(encoding="utf-8"))
        with suppress(FileExistsError), file.with_name(SCHEMA_FILE).open("x", encoding="utf-8") as written:
            written.write(schema_text())
        console.say(f"Wrote {file}. Put in your files, and check it with: fipsdask plan {file}")


@app.command()
def schema() -> None:
    """Print the JSON schema of run files, with which an editor completes, explains and checks their keys."""
    typer.echo(schema_text(), nl=False)


@app.command()
def plan(file: File, cluster: Kind = None, address: Address = None) -> None:
    """Check a run file, and show what solving it would take."""
    with console.reporting():
        settings = load(file, cluster, address)
        main, scenarios = prepare_all(settings)
        console.say(str(main.plan))
        for name, own in scenarios.items():
            console.say(f"Scenario {name}, by the {own.plan.method} method: {settings.scenarios[name].changes}.")


@app.command()
def run(
    file: File,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for another run on the same output to end.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Write the results even if they are up to date.")] = False,
    cluster: Kind = None,
    address: Address = None,
) -> None:
    """Solve a run file's problem and write the results, doing only what earlier runs have left to do."""
    with console.reporting():
        settings = load(file, cluster, address)
        if settings.cluster.kind == "local":
            _warm_up()
        with Run(settings, wait, force) as started:
            if started.is_current:
                console.say(f"Nothing has changed. The results in {settings.output} are up to date.")
                return
            results = _publish(started, file)
        show_results(started.job, results)


@app.command()
def status(file: File) -> None:
    """Show how far a run has come or how the last one ended, and whether the results are up to date."""
    with console.reporting():
        show_status(file)


@app.command()
def verify(store: Annotated[str, typer.Argument(metavar="STORE", help="A problem or a posterior.")]) -> None:
    """Check every chunk of a store against its checksum."""
    with console.reporting():
        console.say(f"All {fipsdask.verify(store):,} arrays of {store} are whole.")


@app.command()
def demo() -> None:
    """Write the files of an invented methane study in ./fipsdask-demo, and run it."""
    with console.reporting():
        _warm_up()
        console.say(world.DESCRIPTION)
        invented = world.simulate()
        file = folder.write(invented, Path("fipsdask-demo"))
        with Run(file, force=True) as started:
            results = _publish(started, file, invented)
        show_results(started.job, results)
        console.say(f"Next, edit {file} and run it with: fipsdask run {file}")


def _warm_up() -> None:
    warm_up([*WORKERS_MODULES, __name__])


def _publish(started: Run, file: Path, invented: world.World | None = None) -> Results:
    started.monitor.note(run_file=str(file.absolute()))
    console.say(f"{started.plan}\n")
    if started.settings.cluster.dashboard:
        standard = started.client.dashboard_link
        console.say(f"Dashboard: {started.monitor.figures().dashboard or standard}")
    with console.showing_progress(started.monitor):
        if invented is not None:
            started.ingest()
            started.job.truth.update(truth.true_totals(started.job, invented))
        started.publish()
    assert started.results is not None
    return started.results


def main() -> None:
    gc.set_threshold(100_000)  # imports make a million objects and no garbage
    try:
        app(prog_name="fipsdask")
    finally:
        gc.freeze()  # or the interpreter would search them all as it ends
