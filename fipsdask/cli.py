"""The command line. Each command imports what it needs, so that `--help` and a faulty run file answer at once."""

import signal
import sys
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fipsdask
from fipsdask.terminal import console

if TYPE_CHECKING:
    from fipsdask.config.schema import RunFile
    from fipsdask.pipeline.job import Job
    from fipsdask.pipeline.results import Results

app = typer.Typer(
    help=fipsdask.__doc__,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

File = Annotated[Path, typer.Argument(metavar="FILE", help="A TOML run file.")]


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
def run(file: File) -> None:
    """Solve a run file's problem on a local cluster, and write the results."""
    with console.reporting():
        settings = _load(file)
        _warm_up()
        from fipsdask.pipeline.job import prepare
        from fipsdask.terminal.summary import show_results

        show_results(*_solve(prepare(settings)))


@app.command()
def plan(file: File) -> None:
    """Check a run file, and show what solving it would take."""
    with console.reporting():
        settings = _load(file)
        from fipsdask.pipeline.job import prepare

        console.say(str(prepare(settings).plan))


@app.command()
def init(
    file: Annotated[Path, typer.Argument(metavar="[FILE]", help="The run file to write.")] = Path("run.toml"),
) -> None:
    """Write a commented run file, from footprints to national totals."""
    with console.reporting():
        with file.open("x", encoding="utf-8") as written:
            written.write((files("fipsdask.config") / "template.toml").read_text(encoding="utf-8"))
        console.say(f"Wrote {file}. Put in your files, and check it with: fipsdask plan {file}")


@app.command()
def demo() -> None:
    """Write a synthetic methane problem in ./fipsdask-demo, and run it."""
    with console.reporting():
        _warm_up()
        from fipsdask.demo import folder, methane
        from fipsdask.pipeline.job import prepare
        from fipsdask.terminal.summary import show_results

        console.say(methane.DESCRIPTION)
        world = methane.simulate()
        file = folder.write(world, Path("fipsdask-demo"))
        job = prepare(_load(file))
        truth = folder.truth_of(job, world)
        show_results(*_solve(job), truth)
        console.say(f"Next, edit {file} and run it with: fipsdask run {file}")


def _load(file: Path) -> "RunFile":
    from fipsdask.config.loading import load

    return load(file)


def _warm_up() -> None:
    from fipsdask.runtime.cluster import warm_up

    warm_up(["fipsdask.api", __name__])


def _solve(job: "Job") -> tuple["Job", "Results"]:
    from fipsdask.pipeline.stages import execute, ingest, running
    from fipsdask.runtime.progress import timing

    console.say(f"{job.plan}\n")
    with running(job) as client:
        if job.settings.cluster.dashboard:
            console.say(f"Dashboard: {client.dashboard_link}")
        with console.showing_progress(), timing():
            job = ingest(job)
            return job, execute(job)


def main() -> None:
    # A batch system ends a job with SIGTERM. Exiting by exception stops the workers and removes the scratch folder.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    app(prog_name="fipsdask")
